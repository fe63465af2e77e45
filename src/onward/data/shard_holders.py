"""Where a shard loads and stays, and how a thread of this process does that."""

import gc
import random
import threading
from collections.abc import Callable, Generator
from typing import Any, Protocol

import numpy
import torch

from onward.data.batch import Batch, Lane
from onward.data.shard import Part, Plan, Shard
from onward.data.shard_waiting import wait_for_load
from onward.frameworks.seeds import HOST


class Holder(Protocol):
    """It begins to load when it is made."""

    plan: Plan
    is_closed: bool

    def length(self) -> int:
        """Wait for the shard. This is called once, and first."""

    def next(self) -> Batch | Part | None: ...

    def samples_of(self, lane: Lane) -> list[Any]: ...

    def close(self) -> None:
        """Let the shard go. Its memory is free before another loads in its place."""


class ThreadHolder:
    def __init__(self, plan: Plan, ahead: bool, alive: Callable[[], None]) -> None:
        """Unless `ahead`, the shard loads when it is needed, under its own seed."""
        self.plan, self.is_closed, self._alive = plan, False, alive
        self.drew = False  # whether loading was seen to use the global generators
        self._shard: Shard | None = None
        self._items: Generator[Batch | Part, None, None] | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._load, args=[ahead], name="onward-shard", daemon=True
        )
        if ahead:
            self._thread.start()

    def _load(self, ahead: bool) -> None:
        try:
            self._shard = Shard(self.plan) if ahead else Shard.seeded(self.plan)
        except BaseException as error:
            self._error = error

    def _has_loaded(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def length(self) -> int:
        if self._thread.ident is None:
            HOST.seed(self.plan.seed)
            undisturbed = _next_draws()
            self._thread.start()
            wait_for_load(self._has_loaded, self._alive)
            self.drew = _next_draws() != undisturbed
        else:
            wait_for_load(self._has_loaded, self._alive)
        if self._error:
            raise self._error
        assert self._shard
        self._items = self._shard.read({})
        return self._shard.length

    def next(self) -> Batch | Part | None:
        assert self._items
        return next(self._items, None)

    def samples_of(self, lane: Lane) -> list[Any]:
        assert self._shard
        return self._shard.samples_of(lane)

    def close(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            wait_for_load(self._has_loaded, self._alive)
        samples = self._shard and self._shard.weak_samples()
        self._shard = self._items = None
        if samples and samples() is not None:  # It refers to itself.
            gc.collect()
        self.is_closed = True


def _next_draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64).item(), numpy.random.random(), random.random()
