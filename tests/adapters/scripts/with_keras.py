"""Trains a small network with Keras's `fit`, as `options.json` says."""

import json
import os
import random
from pathlib import Path

import hooks
import keras
import numpy
import tensorflow as tf
from hooks import OPTIONS

if OPTIONS.get("seeded", True):
    keras.utils.set_random_seed(5)
x = numpy.random.randn(11, 4).astype("float32")
y = numpy.random.randn(11, 1).astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, log, **options):
        super().__init__(**options)
        self.log, self.order, self.noise = log, numpy.arange(11), numpy.random.default_rng(1)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        hooks.note(self.log, index)
        chosen = self.order[index * 3 : index * 3 + 3]
        if OPTIONS.get("augments"):
            return x[chosen] + numpy.random.rand() + random.random() + self.noise.random(), y[
                chosen
            ]
        return x[chosen], y[chosen]

    def on_epoch_end(self):
        numpy.random.shuffle(self.order)


class Noise(keras.layers.Layer):
    def call(self, inputs):
        draw = tf.random.normal if OPTIONS.get("kernel_noise") else keras.random.normal
        return inputs + 0.1 * draw(tf.shape(inputs))


class Watcher(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.epochs, self.seen = 0, 0, []

    def on_epoch_begin(self, epoch, logs=None):
        self.seen.append(random.random())

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        self.seen.append([batch, logs["loss"]])
        hooks.event(f"batch {self.batches}")

    def on_test_batch_end(self, batch, logs=None):
        hooks.event(f"validation {self.batches}")

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        hooks.event(f"epoch {self.epochs}")


def data():
    kind, rows = OPTIONS.get("data"), tf.data.Dataset.from_tensor_slices((x, y))
    if kind is None:
        return {"x": x, "y": y, "batch_size": 3, "validation_data": (x[:4], y[:4])}
    if kind == "indexed":
        return {"x": Batches("reads", **OPTIONS.get("loader", {})), "validation_data": Batches("v")}
    pipelines = {
        "shuffled": lambda: rows.shuffle(5).filter(lambda x, y: True).batch(3).prefetch(2),
        "endless": lambda: rows.shuffle(5).repeat().batch(3),
        "drawing": lambda: rows.map(lambda x, y: (x + tf.random.normal([4]), y)).batch(3),
    }
    return {"x": pipelines[kind](), "shuffle": False, "validation_data": rows.shuffle(9).batch(3)}


def compile_model(rate):
    optimizer = keras.optimizers.Adam(rate)
    model.compile(optimizer, "mse", metrics=["mae"], **OPTIONS.get("compile", {}))


# Its first step builds it.
layers = [keras.layers.Dense(6, "tanh"), keras.layers.Dropout(0.3), Noise(), keras.layers.Dense(1)]
model = hooks.attach(keras.Sequential(layers))
watcher = Watcher()
callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=99),
    keras.callbacks.EarlyStopping(min_delta=99, patience=2, restore_best_weights=True),
    keras.callbacks.ModelCheckpoint("epoch{epoch}.weights.h5", "val_loss", 0, True, True),
    keras.callbacks.CSVLogger("table.csv", append=OPTIONS.get("fine_tunes", False)),
    watcher,
]
given = {"epochs": 2, "verbose": 0, "callbacks": callbacks, **data(), **OPTIONS.get("fit", {})}
compile_model(0.05)
histories = [model.fit(**given).history]
if OPTIONS.get("fine_tunes"):
    layers[0].trainable = False
    compile_model(0.01)
    histories.append(model.fit(**given | {"initial_epoch": 2, "epochs": 4}).history)
hooks.event("after")
report = {
    "weights": hooks.digest(model.get_weights()),
    "histories": histories,
    "seen": watcher.seen,
    "files": sorted(name for name in os.listdir() if name.endswith(".h5")),
    "table": Path("table.csv").read_text(),
    "draws": [random.random(), numpy.random.rand()],
}
Path("report.json").write_text(json.dumps(report, default=float))
