"""Works out from a Mersenne Twister's state which seed it was last given.

Torch's generator remembers its seed. Those of `random` and `numpy.random` do not, and their `seed`
functions cannot be watched: a script may have imported or called them before Onward is there, and
Numba fails on a replaced one. But both are the Mersenne Twister, whose state is 624 words that are
renewed ("twisted") as a block once they are used up. A twist can be undone, and a block that comes
straight from a seed has a pattern that gives the seed away.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy
from numpy.typing import NDArray

Block = NDArray[numpy.uint32]

_WORD, _HIGH_BIT, _LOW_BITS = 0xFFFF_FFFF, 0x8000_0000, 0x7FFF_FFFF
# The algorithm's constants: those of the twist, and those of its two ways of seeding.
_SIZE, _AHEAD, _MATRIX = 624, 397, 0x9908_B0DF
_WORD_FACTOR, _KEY_FACTOR, _MIX_FACTOR = 1812433253, 1664525, 1566083941
_BEFORE_KEY: list[int] = (
    numpy.random.RandomState(19650218).get_state(False)["state"]["key"].tolist()
)


def python_seed(generator: random.Random | None, most_blocks: int) -> int | None:
    """Return the seed of this generator, or of the global one, if it is a number below 2**64.

    None if it has had no such seed within the last `most_blocks` blocks of draws.
    """
    words = (generator or random).getstate()[1][:_SIZE]
    return _search(numpy.array(words, numpy.uint32), _seed_of_key, most_blocks)


def numpy_seed(generator: numpy.random.RandomState | None, most_blocks: int) -> int | None:
    """Return the same for a `RandomState`, or for the global generator of `numpy.random`."""
    state: Any = (generator or numpy.random).get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    return _search(state["state"]["key"], _seed_of_word, most_blocks)


def _search(block: Block, recognise: Callable[[Block], int | None], most: int) -> int | None:
    for _ in range(most):
        if (seed := recognise(block)) is not None:
            return seed
        block = _before_twist(block)
    return None


def _before_twist(block: Block) -> Block:
    """Return the block that was twisted into this one."""
    split = _SIZE - _AHEAD
    # The twist joins the high bit of each word to the low bits of the next, and adds a word from
    # further ahead. For the later words, that one has been renewed already.
    joined, before = numpy.empty_like(block), numpy.empty_like(block)
    joined[split:] = _unshift(block[split:] ^ block[:_AHEAD])
    before[_AHEAD:] = joined[_AHEAD:] & _HIGH_BIT | joined[_AHEAD - 1 : -1] & _LOW_BITS
    joined[:split] = _unshift(block[:split] ^ before[_AHEAD:])
    before[1:] = joined[1:] & _HIGH_BIT | joined[:-1] & _LOW_BITS
    last_joined = _unshift(int(before[-1] ^ before[_AHEAD - 1]))  # of the twist before this one
    before[0] = int(joined[0]) & _HIGH_BIT | last_joined & _LOW_BITS
    return before


def _unshift(words: Any) -> Any:
    was_odd = words >> 31
    return (words ^ was_odd * _MATRIX) << 1 | was_odd


def _spread(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _WORD


def _seed_of_word(block: Block) -> int | None:
    """Recognise NumPy's seeding, in which each word follows from the one before."""
    words: list[int] = block[:4].tolist()
    if any(words[i] != _spread(words[i - 1], _WORD_FACTOR) + i & _WORD for i in (2, 3)):
        return None
    spread = (words[1] - 1) * pow(_WORD_FACTOR, -1, 1 << 32) & _WORD
    return spread ^ spread >> 30


def _seed_of_key(block: Block) -> int | None:
    """Recognise Python's seeding, which adds the seed's words in turn and then mixes the block."""
    words: list[int] = block[:9].tolist()
    unmixed = {i: (words[i] + i & _WORD) ^ _spread(words[i - 1], _MIX_FACTOR) for i in range(4, 9)}
    added = [
        unmixed[i] - (_BEFORE_KEY[i] ^ _spread(unmixed[i - 1], _KEY_FACTOR)) & _WORD
        for i in range(5, 9)
    ]
    if added[:2] != added[2:]:
        return None
    low, high = added[:2]  # Each has had its place in the seed added to it.
    return low if low == high else low | (high - 1 & _WORD) << 32
