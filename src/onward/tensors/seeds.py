"""Random draws as a function of the run's seed and the position."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import xxhash

_WORD = 0xFFFF_FFFF
_NUMPY_OFFSET = 0x8000_0000

# The generators whose state the encoder stores, and that `reseed` can set.
GENERATORS = (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)


@functools.lru_cache(maxsize=4096)
def stream(seed: int, *name: object) -> int:
    """Return the first seed of a named sequence of seeds; the n-th is this plus n.

    Torch and NumPy use 32 bits of a seed. Hashed anew for each step, seeds would repeat within some
    77,000 steps; counted, they do not.

    The name's `repr` is hashed, so its parts must be plain strings and ints, such as those of
    `Seed`.
    """
    return xxhash.xxh3_64_intdigest(repr((seed, *name)).encode()) >> 1


@dataclass(frozen=True)
class Generators:
    """The global generators of Python, NumPy, torch, and the device that is trained on."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def seed(self, seed: int) -> None:
        """Seed them all from one number."""
        # Not `torch.manual_seed`, which takes a hundred times as long to seed every backend.
        torch.default_generator.manual_seed(seed)
        # NumPy and torch share an algorithm, and would draw the same bits from the same seed.
        numpy.random.seed((seed + _NUMPY_OFFSET) & _WORD)
        random.seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def get_state(self) -> list[Any]:
        """Return a copy of their states."""
        states = [torch.get_rng_state(), numpy.random.get_state(), random.getstate()]
        if self.device.type != "cpu":
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return states

    def set_state(self, states: Sequence[Any]) -> None:
        torch.set_rng_state(states[0])
        numpy.random.set_state(states[1])
        random.setstate(states[2])
        for state in states[3:] if self.device.type != "cpu" else ():
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put the generators back afterwards, so that draws inside leave no trace."""
        states = self.get_state()
        try:
            yield
        finally:
            self.set_state(states)


class UnseededGenerators(Generators):
    """The same generators in another library's loop, whose draws Onward saves and never alters."""

    def seed(self, seed: int) -> None:
        pass


HOST = Generators()


def seed_for_numpy(seed: int) -> int:
    """Return what `Generators.seed` gives to NumPy."""
    return (seed + _NUMPY_OFFSET) & _WORD


def reseed(generator: object, seed: int) -> None:
    """Seed one of `GENERATORS` in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, numpy.random.RandomState | random.Random):
        generator.seed(seed & _WORD)
