"""A Keras model with a hand-written step. All its draws are uniform."""

import keras
import numpy
import tensorflow as tf
from work import did_step

import onward

run = onward.start()


class Samples:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index, numpy.float32(numpy.sin(numpy.arange(1, 4) * index) + numpy.random.rand(3))


layers = keras.layers
model = keras.Sequential(
    [
        layers.Dense(5, use_bias=False),
        layers.BatchNormalization(),
        layers.Dropout(0.25),
        layers.Dense(1),
    ]
)
optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
generator = tf.random.Generator.from_seed(1)
train = run.loader(Samples(), batch_size=6, shuffle=True)
run.track(model=model, optimizer=optimizer, generator=generator)

for _ in run.epochs(3):
    for indices, x in train:
        y = numpy.float32(indices / 30) + generator.uniform([6]) + keras.random.uniform([6])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True)[:, 0] - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        run.log(loss=loss)
        did_step(run.step, indices)
