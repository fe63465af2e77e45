"""A shuffle of which any stretch can be computed alone, the same in every version of NumPy."""

import itertools
from collections.abc import Iterator
from typing import cast

import numpy
from numpy.typing import NDArray

Words = NDArray[numpy.uint64]

# Up to this many, sorting by a hash is quick. Beyond, a cipher gives each place on its own.
_LARGEST_SORTED = 1 << 12
_ROUNDS = 6
_FIRST_STRETCH, _STRETCH = 1 << 12, 1 << 15  # places that are worked out at once


def shuffled(count: int, seed: int, start: int, stop: int) -> list[int]:
    """Places `start` to `stop` of the permutation of `range(count)` that the seed picks."""
    keys = _mix(numpy.arange(_ROUNDS, dtype=numpy.uint64) + _mix(_words([seed])))
    if count <= _LARGEST_SORTED:
        hashes = _mix(numpy.arange(count, dtype=numpy.uint64) + keys[0])
        return cast(list[int], numpy.argsort(hashes, kind="stable")[start:stop].tolist())
    half = ((count - 1).bit_length() + 1) // 2
    values = _encipher(numpy.arange(start, min(stop, count), dtype=numpy.uint64), keys, half)
    # The cipher permutes a power of four. Going on from values past the end keeps it one-to-one.
    while (beyond := values >= count).any():
        values[beyond] = _encipher(values[beyond], keys, half)
    return cast(list[int], values.tolist())


def shuffled_from(count: int, seed: int, first: int) -> Iterator[int]:
    """The same permutation from one place to its end, never more than a stretch of it in memory."""
    # A short stretch first, so that a resume is quick; then long ones, which cost less a place.
    starts = itertools.chain([first], range(first + _FIRST_STRETCH, count, _STRETCH), [count])
    stretches = (shuffled(count, seed, *ends) for ends in itertools.pairwise(starts))
    return itertools.chain.from_iterable(stretches)


def _words(values: list[int]) -> Words:
    return numpy.array(values, dtype=numpy.uint64)


def _encipher(values: Words, keys: Words, half: int) -> Words:
    """A Feistel network on numbers of twice `half` bits."""
    shift, mask = _words([half, (1 << half) - 1])
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mix(right + key) & mask)
    joined: Words = (left << shift) | right
    return joined


def _mix(values: Words) -> Words:
    """The finaliser of SplitMix64."""
    for shift, factor in _words([30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB]).reshape(2, 2):
        values = (values ^ (values >> shift)) * factor
    return values ^ (values >> numpy.uint64(31))
