"""TensorFlow and Keras runs."""
