"""Handwritten digits with Keras: onward run examples/digits_keras.py

It needs scikit-learn, which ships the data.
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import onward

run = onward.start()

images, labels = load_digits(return_X_y=True)
samples = list(zip((images / 16).astype("float32"), labels, strict=True))
train = run.loader(samples[:1500], batch_size=64, shuffle=True)
val = run.loader(samples[1500:], batch_size=256, training=False)

layers = keras.layers
model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(10)]
)
optimizer = keras.optimizers.Adam(run.config.get("lr", 3e-3))
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
run.track(model=model, optimizer=optimizer)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def score(batch):
    x, y = batch
    logits = model(x)
    return cross_entropy(y, logits), {"accuracy": (logits.numpy().argmax(1) == y).mean()}


for epoch in run.epochs(run.config.get("epochs", 10)):
    for x, y in train:
        run.log(loss=step(x, y))
    print(f"epoch {epoch}: accuracy {run.evaluate(score, val).metrics['accuracy']:.3f}")
