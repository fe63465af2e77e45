"""`onward.Actor`: a network together with the way to a loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


class Actor:
    """Called with a batch, it returns the loss and a dict of named numbers.

    As it stands it takes `(inputs, targets)`. Override `__call__` for anything else.
    """

    def __init__(self, net: nn.Module, objective: Any = None) -> None:
        self.net, self.objective = net, objective

    def __call__(self, batch: Any, /) -> Any:
        inputs, targets = batch
        return self.objective(self.net(inputs), targets), {}

    def to(self, device: torch.device | str) -> None:
        for module in modules_of(self).values():
            module.to(device)

    def train(self, mode: bool = True) -> None:
        self.net.train(mode)

    def eval(self) -> None:
        self.train(False)


def modules_of(actor: object) -> dict[str, nn.Module]:
    """The modules among an actor's attributes, also those in a dict such as a set of losses."""
    found = {}
    for name, value in vars(actor).items():
        inner = value.items() if isinstance(value, Mapping) else ()
        for key, item in [(name, value), *((f"{name}_{key}", item) for key, item in inner)]:
            if isinstance(item, nn.Module):
                found[key] = item
    return found
