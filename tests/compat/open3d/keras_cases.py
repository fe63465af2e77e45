"""Tests that import TensorFlow. test_example.py runs them in a child process."""

import keras
import numpy as np
from keras import layers

import onward
from onward.compat.open3d.worker import run_pipeline
from onward.config.tree import Config
from onward.debug.fingerprints import fingerprints
from onward.worker.start import end_current_run

X = np.float32([[n / 8, 1, -n / 4] for n in range(8)])


@onward.register("dataset")
class Clouds:
    def __init__(self):
        self.clouds = [{"point": X[:n], "label": np.arange(n) % 2} for n in (3, 5, 8)]

    def get_split(self, name):
        return self.clouds


@onward.register("model", framework="tf")
class Pointwise(keras.Model):
    def __init__(self, num_classes):
        super().__init__()
        self.dense = layers.Dense(num_classes)

    def call(self, inputs):
        return self.dense(inputs["point"])


def test_a_pipeline_goes_on_by_itself_or_from_ckpt_path(start):
    def launch(name, epochs, **model):
        run = start(dir=name, framework="tf")
        optimizer = {"lr": 0.1, "eps": 1e-6, "betas": [0.8, 0.9]}
        run.config = Config(
            dataset={"name": "Clouds"},
            model={"name": "Pointwise", "num_classes": 2, "grad_clip_norm": 1, **model},
            pipeline={"name": "SemanticSegmentation", "max_epoch": epochs}
            | {"optimizer": optimizer, "scheduler_gamma": 0.5},
        )
        run_pipeline(run, "tf", "train")
        end_current_run()
        return onward.load(name)

    calm = launch("calm", 2)
    launch("run", 1)
    taken_up = launch("other", 2, ckpt_path="run")
    assert fingerprints(launch("run", 2), "") == fingerprints(calm, "")
    assert taken_up["optimizer"]["variables"][0] == 2  # its count of steps
    found = {key: taken_up["optimizer"][key] for key in ("learning_rate", "epsilon", "beta_1")}
    assert found == {"learning_rate": 0.025, "epsilon": 1e-6, "beta_1": 0.8}
