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

from onward.tensors.torch_private import is_in_bad_fork

_WORD = 0xFFFF_FFFF
_NUMPY_OFFSET = 0x8000_0000
# Not `torch.manual_seed`, which takes a hundred times as long to seed every backend.
_seed_torch = torch.default_generator.manual_seed
_seed_numpy, _seed_python = numpy.random.seed, random.seed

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


@dataclass
class Generators:
    """The global generators of Python, NumPy, torch, and of every device of the run's type.

    A model may lie on several GPUs. Seeding or reading a GPU's generator takes none of its memory.
    """

    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def seed(self, seed: int) -> None:
        """Seed them all from one number."""
        _seed_torch(seed)
        # NumPy and torch share an algorithm, and would draw the same bits from the same seed.
        _seed_numpy((seed + _NUMPY_OFFSET) & _WORD)
        _seed_python(seed)
        if self.device.type != "cpu" and self._can_use_devices():
            module = torch.get_device_module(self.device)
            generators = getattr(module, "default_generators", ())  # none until it has started
            for generator in generators:
                generator.manual_seed(seed)
            if not generators:
                getattr(module, "manual_seed_all", module.manual_seed)(seed)

    def get_state(self) -> list[Any]:
        """Return a copy of their states. Of the devices, the run's own comes first."""
        states = [torch.get_rng_state(), numpy.random.get_state(), random.getstate()]
        return states + [torch.get_device_module(d).get_rng_state(d) for d in self._devices()]

    def set_state(self, states: Sequence[Any]) -> None:
        torch.set_rng_state(states[0])
        numpy.random.set_state(states[1])
        random.setstate(states[2])
        for device, state in zip(self._devices(), states[3:], strict=False):
            torch.get_device_module(device).set_rng_state(state, device)

    def _can_use_devices(self) -> bool:
        return True

    def _devices(self) -> list[torch.device]:
        kind, first = self.device.type, self.device.index or 0
        if kind == "cpu" or not self._can_use_devices():
            return []
        count = torch.get_device_module(kind).device_count()
        return [torch.device(kind, (first + number) % count) for number in range(count)]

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


class _ReadingGenerators(Generators):
    """The generators that a data set may draw from. A loader worker has only the host's."""

    def _can_use_devices(self) -> bool:
        return not is_in_bad_fork()


HOST = Generators()
READING = _ReadingGenerators()  # Each attempt gives it its device.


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
