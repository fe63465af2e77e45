"""The data, network and loss that the torch scripts share.

All draws are uniform, as only those are the same on every kind of processor.
"""

import random

import numpy
import torch
from torch import nn


def noise():
    return (torch.rand(()).item() + numpy.random.rand() + random.random()) / 3


def sample(index):
    return index, torch.sin(torch.arange(1, 4) * index) + noise() / 4


class Samples:
    def __init__(self, count=30):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index)


def network():
    return nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))


def optimizer_and_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.9)


def loss_of(model, batch):
    indices, x = batch
    return (model(x).squeeze(1) - indices / 30 - noise()).square().mean()


def prepare(run):
    """Track a model, and return it with a function that trains it on one batch."""
    model = run.prepare(network())
    optimizer, scheduler = optimizer_and_scheduler(model)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)

    def update(batch, loss=loss_of):
        result = run.update(optimizer, lambda piece: loss(model, piece), batch)
        scheduler.step()
        return result

    return model, update
