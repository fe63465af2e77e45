"""A Keras script that meets the faults in $FAULTS, as victim.py does."""

import contextlib
import json
import os
import signal
import time

import keras
import numpy as np
import tensorflow as tf

import onward

FAULTS = json.loads(os.environ.get("FAULTS", "{}"))
exec(FAULTS.get("import", ""))

run = onward.start()
marks = run.dir.with_name(run.dir.name + "-marks")
marks.mkdir(exist_ok=True)


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def hang():
    time.sleep(3600)


def point(name):
    if statement := FAULTS.get(name):
        with contextlib.suppress(FileExistsError):
            (marks / name).touch(exist_ok=False)
            exec(statement, globals())


class Data:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return np.float32(index / 32 + np.random.rand(4)), np.float32([index % 2])


layers = keras.layers
model = keras.Sequential(
    [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
)
optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
noise = tf.random.Generator.from_seed(1)
train = run.loader(Data(), batch_size=8, shuffle=True, num_workers=run.config.get("workers", 0))
run.track(model=model, optimizer=optimizer, noise=noise)


@tf.function
def step(x, y):
    x += noise.normal(x.shape) + keras.random.normal(x.shape)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


for epoch in run.epochs(4):
    point(f"top {epoch}")
    for x, y in train:
        run.log(loss=step(x * (np.nan if run.step == 2 else 1), y))
        point(f"step {run.step}")
