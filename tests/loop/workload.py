"""A small workload in which every source of randomness shows in the weights."""

import hashlib
import random

import numpy
import torch
import torch.nn.functional as F
from torch import nn


class Noisy(torch.utils.data.Dataset):
    """Draws from torch, NumPy and `random`. Each sample carries its index."""

    def __init__(self, size=20):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.randn(6) + float(numpy.random.normal()) + random.random()
        return index % 3 + 0.3 * noise, index % 3, index


def network(width=12):
    return nn.Sequential(
        nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 3)
    )


def loss_of(model):
    def loss_fn(batch):
        x, y, _ = batch
        logits = model(x)
        return F.cross_entropy(logits, y), {"accuracy": (logits.argmax(1) == y).float().mean()}

    return loss_fn


def digest(value):
    """Changes with any bit of nested state."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().view(-1)
        parts = [value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()]
    elif isinstance(value, dict):
        parts = [(key, digest(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [digest(item) for item in value]
    else:
        parts = [value]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def outcome(folder):
    """The last checkpoint of a run, and its metrics."""
    import onward

    loaded = onward.load(folder)
    return {
        "place": (loaded.step, loaded.epoch),
        **{name: digest(state) for name, state in loaded.items()},
        "run.state": digest(loaded.state),
        "metrics": (folder / "metrics.jsonl").read_text(),
    }
