"""The state that a sampler or a stream keeps in plain attributes, without saying so."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from onward.tensors.seeds import GENERATORS
from onward.tensors.trees import map_tree

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, deque)
_PLAIN = (*_SCALARS, *_SEQUENCES, dict, set, numpy.generic, numpy.ndarray, torch.Tensor)
# Generators are looked for this deep, and in lists up to this length, such as one of transforms.
_DEEPEST, _LONGEST = 6, 64


class Attributes:
    """Tells which attributes of an object differ from their first values, and sets them back."""

    def __init__(self, owner: object, is_data: Callable[[Any], bool]) -> None:
        """Note the first values. `is_data` picks those that hold samples and are not copied."""
        self._owner, self._is_data = owner, is_data
        self._first_names = set(getattr(owner, "__dict__", ()))
        self._first = {name: _copied(value) for name, value in self._present().items()}

    def _present(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in getattr(self._owner, "__dict__", {}).items()
            if isinstance(value, _PLAIN) and not self._is_data(value)
        }

    def changed(self) -> dict[str, Any]:
        """Return copies of the attributes that are new, or differ from their first values."""
        return {
            name: _copied(value)
            for name, value in self._present().items()
            if name not in self._first or not _equal(value, self._first[name])
        }

    def set(self, changed: Mapping[str, Any]) -> None:
        """Give the object these values, and every other attribute its first one."""
        first, now = self._first, self.changed()
        for name in now.keys() - changed.keys() - self._first_names:
            delattr(self._owner, name)
        for name, value in ({n: first[n] for n in now if n in first} | dict(changed)).items():
            vars(self._owner)[name] = _copied(value)


def holds_more_than(most: int, value: Any) -> bool:
    """Tell whether the nested containers and arrays have more than `most` elements."""
    waiting = [value]
    while waiting and most >= 0:
        item = waiting.pop()
        if isinstance(item, torch.Tensor | numpy.ndarray):
            most -= math.prod(item.shape)
        elif isinstance(item, (*_SEQUENCES, dict, set)):
            most -= len(item)
            if most >= 0:
                waiting += item.values() if isinstance(item, dict) else item
    return most < 0


def own_generators(owner: object) -> list[Any]:
    """Find an object's random generators, also in the transforms or data sets that it wraps."""
    return list({id(found): found for found in _generators(owner, _DEEPEST, set())}.values())


def _generators(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, GENERATORS):
        yield value
    elif depth and id(value) not in seen and type(value).__name__ not in ("module", "type"):
        seen.add(id(value))
        items = value if type(value) in _SEQUENCES else getattr(value, "__dict__", {}).values()
        for item in items if len(items) <= _LONGEST else ():
            yield from _generators(item, depth - 1, seen)


def _copied(value: Any) -> Any:
    """Copy containers and arrays. Any other object within them stays the same object."""
    return map_tree(_copied_leaf, value, _is_copied_whole)


def _is_copied_whole(value: Any) -> bool:
    if type(value) in (list, tuple):
        return _SCALARS.issuperset(map(type, value))  # A list of indices may be very long.
    return not isinstance(value, dict)


def _copied_leaf(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, numpy.memmap):  # data, which may be larger than memory
        return value
    if isinstance(value, numpy.ndarray | set) or type(value) is list:
        return value.copy()
    if type(value) is deque:
        return deque(_copied(list(value)), value.maxlen)
    return value


def _equal(value: Any, other: Any) -> bool:
    if value is other or type(value) is not type(other):
        return value is other
    if isinstance(value, torch.Tensor):
        return value.dtype == other.dtype and torch.equal(value, other)
    if isinstance(value, numpy.ndarray):
        return numpy.array_equal(value, other, equal_nan=value.dtype.kind == "f")
    if isinstance(value, dict):
        return list(value) == list(other) and all(map(_equal, value.values(), other.values()))
    if type(value) in _SEQUENCES and not _SCALARS.issuperset(map(type, value)):
        return len(value) == len(other) and all(map(_equal, value, other))
    return (value == other) is True or (isinstance(value, numpy.generic) and bool(value == other))
