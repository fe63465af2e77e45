"""Notices that the script has seeded a generator, by looking at it afterwards."""

import numpy
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import DistributedSampler

from onward.format import GeneratorLibrary
from onward.tensors import twister
from onward.tensors.seeds import seed_for_numpy

Seeds = dict[str, int]  # by what was given each

# Onward's seeds, and the one that torch begins with, are all but certain to be larger.
_HAND_PICKED = 1 << 42
# How far back to look for a seed, in blocks of 624 random words. A block takes some 20 µs.
_NEAR, _FAR = 1 << 7, 1 << 13
_UNSEEDED_GENERATOR = torch.Generator().initial_seed()


class SeedWatch:
    """Tells the script's seeds for the global generators from those that Onward has set.

    Nothing is patched, and nothing happens between two calls, so watching costs a step nothing.
    """

    def __init__(self) -> None:
        first = torch.initial_seed()
        self._ours = first if first >= _HAND_PICKED else None
        self._is_marked = False  # whether only the script can have removed NumPy's mark
        self._reach = _NEAR

    def begin(self, thorough: bool) -> None:
        """Note that Onward has just seeded the generators.

        With `thorough`, a seed is found even after millions of draws, as in making a data set.
        """
        self._ours = torch.initial_seed()
        self._reach, self._is_marked = _FAR if thorough else _NEAR, thorough
        if thorough:
            _mark_numpy()

    def expect_reading(self) -> None:
        """Note that Onward will seed the generators to read data, and put them back afterwards."""
        self._is_marked = False

    def look(self) -> Seeds:
        """Return the seeds that the generators now run on, but for those that are Onward's."""
        from_torch = torch.initial_seed()
        # A script that has seeded torch is told from others already, whatever else it has seeded.
        reach = _NEAR if from_torch < _HAND_PICKED else self._reach
        from_python = twister.python_seed(None, reach)
        is_numpy_seeded = getattr(get_bit_generator(), "seed_seq", None) is None
        from_numpy = twister.numpy_seed(None, reach if is_numpy_seeded else 2)

        # Onward may have seeded them again since `begin`, and then all three in its own way.
        ours = {self._ours}
        for seed in (from_torch, from_python):
            if seed is not None and seed_for_numpy(seed) == from_numpy:
                ours.add(seed)
        if from_torch == from_python and from_torch >= _HAND_PICKED:
            ours.add(from_torch)
        found: Seeds = {}
        if from_torch not in ours:
            found[GeneratorLibrary.TORCH] = from_torch
        if from_python is not None and from_python not in ours:
            found[GeneratorLibrary.PYTHON] = from_python
        if is_numpy_seeded and from_numpy is not None:
            if all(seed is None or seed_for_numpy(seed) != from_numpy for seed in ours):
                found[GeneratorLibrary.NUMPY] = from_numpy
        elif is_numpy_seeded and self._is_marked and not found:
            # The seed lies too far back, or was a list. The state follows from it just as well.
            state = get_bit_generator().state["state"]
            found[GeneratorLibrary.NUMPY] = int(state["key"][1])
        if is_numpy_seeded and self._reach == _FAR:
            _mark_numpy()
        return found


WATCH = SeedWatch()  # There is one, as the generators are global.


def _mark_numpy() -> None:
    """Give NumPy's generator a `seed_seq` without changing its draws. Seeding takes that away."""
    if isinstance(get_bit_generator(), numpy.random.MT19937):
        state = numpy.random.get_state()
        set_bit_generator(numpy.random.MT19937(0))
        numpy.random.set_state(state)


def seed_of(holder: object) -> int | None:
    """Return the seed of a generator or a `DistributedSampler`, unless it is the default one."""
    seed: object = None
    if isinstance(holder, DistributedSampler):
        seed = getattr(holder, "seed", 0) or None
    elif isinstance(holder, torch.Generator) and holder is not torch.default_generator:
        seed = holder.initial_seed()
    elif isinstance(holder, numpy.random.Generator):
        seed = getattr(holder.bit_generator.seed_seq, "entropy", None)
    if not isinstance(seed, int | numpy.integer) or seed == _UNSEEDED_GENERATOR:
        return None
    return int(seed) if seed < 1 << 64 else None  # NumPy begins with 128 random bits.


def is_hand_picked(seed: int) -> bool:
    """Tell whether a seed is too small to be one that Onward has given to a generator."""
    return seed < _HAND_PICKED
