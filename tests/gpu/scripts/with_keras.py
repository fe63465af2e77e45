"""An unchanged script for Keras's `fit`, on whichever device TensorFlow finds."""

import keras
import numpy
import tensorflow as tf
from trial import EPOCHS, STEPS, die_if_due, report


class Fault(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        die_if_due(int(self.model.optimizer.iterations))


keras.utils.set_random_seed(0)
x, y = (numpy.random.randn(8 * STEPS, width).astype("float32") for width in (64, 1))
layers = keras.layers.Dense(256, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((64,)), *layers])
model.compile("adam", "mse")
model.fit(x, y, 8, EPOCHS, verbose=0, callbacks=[Fault()])
report(model.get_weights(), on_gpu=bool(tf.config.list_physical_devices("GPU")))
