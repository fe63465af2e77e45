"""The data set and the model of a pipeline."""

import numpy
import torch
from torch import nn
from work import did_step


class Scans:
    def __init__(self, count):
        self.count = count

    def get_split(self, name):
        return [self.scan(index) for index in range(self.count if name == "train" else 2)]

    def scan(self, index):
        point = numpy.sin(numpy.arange(3 * (5 + index)) * (index + 1.0)).reshape(-1, 3)
        return {"point": point, "label": point.argmax(1)}


class Net(nn.Module):
    def __init__(self, num_classes, seed):
        super().__init__()
        self.generator = seed
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, num_classes))
        self.register_buffer("steps", torch.tensor(0))

    def transform(self, sample, attributes):
        return {**sample, "point": sample["point"] + numpy.random.rand(3) / 4}

    def forward(self, inputs):
        if not self.training:
            return self.layers(inputs["point"])
        did_step(int(self.steps), inputs["lengths"])  # Each scan has a length of its own.
        self.steps += 1
        return self.layers(inputs["point"] + self.generator.random() / 4)
