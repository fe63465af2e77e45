"""A group whose ranks have yet to meet, so that each can still be forked."""

from collections.abc import Callable
from typing import TypeVar

import torch

from onward.tensors.distributed.group import Group

T = TypeVar("T")


class DeferredGroup(Group):
    """Knows its rank and size at once, and passes all else on to the group that `connect` makes.

    `before_use` is called if something needs the other ranks earlier, and must lead to `connect`.
    """

    def __init__(self, rank: int, size: int, before_use: Callable[[], None]) -> None:
        self.rank, self.size, self._before_use = rank, size, before_use
        self._group: Group | None = None

    def connect(self, make: Callable[[], Group]) -> None:
        """Meet the other ranks, unless that has been done."""
        self._group = self._group or make()

    def _connected(self) -> Group:
        if not self._group:
            self._before_use()
        assert self._group
        return self._group

    def exchange(self, value: T, tag: str) -> list[T]:
        return self._connected().exchange(value, tag)

    def broadcast(self, tensors: list[torch.Tensor], source: int) -> None:
        self._connected().broadcast(tensors, source)

    def gather(self, data: torch.Tensor, width: int) -> torch.Tensor:
        return self._connected().gather(data, width)

    def close(self) -> None:
        if self._group:
            self._group.close()
