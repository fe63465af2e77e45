"""The network of network.py, in Keras."""

import keras
import numpy as np
from keras import layers, ops
from scipy.spatial import KDTree

import onward


@onward.register("model", framework="tf")
class LocalPointNet(keras.Model):
    """It sees the shape around a point, and never where that is or how high."""

    def __init__(self, num_classes, neighbours=16, stride=3, width=32):
        super().__init__()
        self.neighbours, self.stride = neighbours, stride
        self.encode = keras.Sequential([layers.Dense(width, "relu"), layers.Dense(width, "relu")])
        self.decide = keras.Sequential([layers.Dense(width, "relu"), layers.Dense(num_classes)])

    def transform(self, cloud, attributes):
        """Called for each crop as it is loaded. Every third neighbour sees further for less."""
        points = cloud["point"]
        ranks = np.minimum(self.stride * np.arange(1, self.neighbours + 1), len(points))
        _, nearest = KDTree(points).query(points, k=ranks)
        return {**cloud, "offsets": points[nearest] - points[:, None]}

    def call(self, inputs):
        features = self.encode(inputs["offsets"])
        return self.decide(ops.concatenate([ops.max(features, 1), ops.mean(features, 1)], axis=1))
