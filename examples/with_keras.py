"""Classifies handwritten digits with Keras's `fit`. Onward is not named.

Run it with `onward run examples/with_keras.py`. It needs `pip install 'onward[tf]' scikit-learn`.
"""

import keras
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
model = keras.Sequential(
    [
        keras.Input((64,)),
        layers.Dense(128, "relu"),
        layers.Dropout(0.2),
        layers.Dense(10, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    keras.callbacks.ReduceLROnPlateau(patience=2),
    keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
]
history = model.fit(
    images / 16, labels, epochs=30, validation_split=0.2, callbacks=callbacks, verbose=2
)
print(f"best accuracy: {max(history.history['val_accuracy']):.3f}")
