"""The data and the model that every tool trains. Each source of randomness shows in the weights."""

import hashlib
import random

import numpy
import torch
from torch import nn

CLASSES = 4


class Images(torch.utils.data.Dataset):
    """Fixed images, augmented with draws from torch, NumPy and `random`. Each carries its index."""

    def __init__(self, count: int) -> None:
        self._images = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, int]:
        label = index % CLASSES
        image = self._images[index] + label
        if random.random() < 0.5:
            image = image.flip(-1)
        return image * numpy.random.uniform(0.8, 1.2) + 0.1 * torch.randn(3, 8, 8), label, index


def network(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 8 * 8, width),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(width, CLASSES),
    )


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def digest(model: nn.Module) -> str:
    """Changes with any bit of the weights or the buffers."""
    tensors = model.state_dict().values()
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest()[:16]
