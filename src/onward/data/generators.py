"""The random generators that a data set or a collate function holds, and their seeds.

There are two kinds. *Numbered* ones sit in plain attributes and short lists, and their seeds follow
from the order in which they are found. That order is released, so the search for them never
changes. All others are *named*: their seeds follow from their paths. As those include globals and
whatever else the training loop may draw from too, each is put back as it was after a read.
"""

import contextlib
import os
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from onward.data.reach import Reach
from onward.format import Seed
from onward.tensors.seeds import GENERATORS, reseed, stream

# Numbered generators are looked for this deep, and in lists up to this length.
_DEEPEST, _LONGEST = 6, 64


class HeldGenerators:
    """Finds the generators within reach of a data set or a function, and seeds them for a lane.

    `found` lists them all, as of the last `search`. A search is due in a new process, after
    `forget`, and once `has_lost_one`.
    """

    def __init__(
        self, name: str, root: object, reader: object = None, with_named: bool = True
    ) -> None:
        """With a `reader`, the root is a function that follows that data set's reads.

        It then draws on from the reader's numbered generators, and has none of its own.
        """
        self._name, self._root, self._reader = name, root, reader
        self._with_named = with_named
        self.found: list[Any] = []
        self.searched_in: int | None = None  # a process; `worker_init_fn` may add a generator
        self._numbered: list[Any] = []
        self._named: dict[str, Any] = {}
        self._references: list[int] = []

    def forget(self) -> None:
        """Have the next read search again, as the script may have added or replaced some."""
        self.searched_in = None

    def search(self) -> None:
        self._find()
        self.searched_in = os.getpid()
        self._references = list(map(sys.getrefcount, self.found))

    def _find(self) -> None:
        numbered = numbered_generators(self._root if self._reader is None else self._reader)
        self._numbered = numbered if self._reader is None else []
        if self._with_named:
            self._named = named_generators(Reach({self._name: self._root}), numbered)
        self.found = [*self._numbered, *self._named.values()]

    def has_lost_one(self) -> bool:
        """Tell whether one may have been replaced since the search, at far less than its cost."""
        return list(map(sys.getrefcount, self.found)) != self._references

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed them all, and put the named ones back afterwards."""
        if self.has_lost_one():
            self.search()
        for number, generator in enumerate(self._numbered):
            reseed(generator, seed + 0x4000_0000 + (number << 24))
        with preserved(self._named.values()):
            seed_by_path(self._named, seed)
            yield


def numbered_generators(owner: object) -> list[Any]:
    """Find the generators in an object's attributes, also in the transforms that it wraps."""
    return list({id(found): found for found in _numbered(owner, _DEEPEST, set())}.values())


def _numbered(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, GENERATORS):
        yield value
    elif depth and id(value) not in seen and type(value).__name__ not in ("module", "type"):
        seen.add(id(value))
        is_sequence = type(value) in (list, tuple, deque)
        items = value if is_sequence else getattr(value, "__dict__", {}).values()
        for item in items if len(items) <= _LONGEST else ():
            yield from _numbered(item, depth - 1, seen)


def named_generators(reach: Reach, apart_from: Iterable[Any] = ()) -> dict[str, Any]:
    """Return the generators by path, without the global ones, which have seeds of their own."""
    functions: list[Any] = [random.seed, numpy.random.rand]
    others = [*apart_from, torch.default_generator, *(f.__self__ for f in functions)]
    left_out = set(map(id, others))
    return {
        path: generator
        for path, generator in reach.generators().items()
        if id(generator) not in left_out and not isinstance(generator, random.SystemRandom)
    }


def seed_by_path(generators: Mapping[str, Any], seed: int) -> None:
    for path, generator in generators.items():
        reseed(generator, stream(0, Seed.HELD_GENERATOR, path) + seed)


@contextlib.contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    """Put the generators back afterwards, so that draws inside leave no trace."""
    states = [(generator, state_of(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def state_of(generator: Any) -> Any:
    """Return a generator's state, as plain values and arrays."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
