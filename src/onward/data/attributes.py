"""The state that a sampler or a stream keeps in plain attributes, without saying so."""

import math
import pathlib
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from onward.data.reach import ABSENT, Place, Reach
from onward.format import NestedState
from onward.tensors.trees import map_tree

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, deque)
_PLAIN = (*_SCALARS, *_SEQUENCES, dict, set, numpy.generic, numpy.ndarray, torch.Tensor)
_MOST_ELEMENTS = 50_000  # More than this are a stream's data, and not its state.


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


class NestedValues:
    """The plain values that a stream reaches beyond its own attributes, such as a stage's counter.

    A replay needs them as they were before the pass: call `begin_pass` then, and on a resume
    `rewind` before the replay and `keep_others` after it.
    """

    def __init__(self, stream: object) -> None:
        self._stream = stream
        self._first = self._before_pass = _copied(_values(self._places()))
        self._rewound: dict[str, Place] = {}

    def _places(self) -> dict[str, Place]:
        own = getattr(self._stream, "__dict__", None)
        return {path: p for path, p in _places(self._stream).items() if p.holder is not own}

    def begin_pass(self) -> None:
        self._before_pass = _copied(_values(self._places()))

    def rewind(self) -> dict[str, Any]:
        """Go back to the values from before the pass, and return those that this has replaced."""
        places = self._places()
        replaced: dict[str, Any] = _copied(differing(_values(places), self._before_pass))
        for path in replaced:
            place = places[path]
            if path in self._before_pass:
                _assign(place, self._before_pass[path])
            elif isinstance(place.holder, dict):
                del place.holder[place.name]
        self._rewound = places
        return replaced

    def keep_others(self, replaced: Mapping[str, Any]) -> None:
        """Bring back what the replay has not changed again, and so the script had changed."""
        for path, value in replaced.items():
            if _equal(self._rewound[path].get(), self._before_pass.get(path, ABSENT)):
                _assign(self._rewound[path], value)

    def state_dict(self) -> dict[str, Any]:
        places, before = self._places(), self._before_pass
        now = _values(places)
        in_pass, since_first = differing(now, before), differing(now, self._first)
        # Globals are the script's variables, which are restored with those.
        own = (
            since_first.keys() & _places(self._stream, with_globals=False).keys()
            if since_first
            else ()
        )
        return {
            NestedState.NOW: {path: _copied(now[path]) for path in sorted(own)},
            NestedState.BEFORE_PASS: {path: before[path] for path in in_pass if path in before},
            NestedState.NEW_IN_PASS: [path for path in in_pass if path not in before],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        places = self._places()
        for path, value in state.get(NestedState.NOW, {}).items():
            if path in places:
                _assign(places[path], value)
        self._before_pass = _copied(_values(places)) | state.get(NestedState.BEFORE_PASS, {})
        for path in state.get(NestedState.NEW_IN_PASS, ()):
            self._before_pass.pop(path, None)


class SetByScript:
    """The plain values that the script has set in a stream between its passes.

    They are told from what reading changes by when they change, as only these are to be restored
    beside a stream's own `state_dict`.
    """

    def __init__(self, stream: object) -> None:
        self._stream = stream
        self._set: dict[str, Any] = {}
        self._left: dict[str, Any] | None = None  # None while a pass is open
        self._code: dict[str, object] = {}
        self.end_pass()

    def begin_pass(self) -> str | None:
        """Note the changes. Return the path of a function or transform that is new, if any."""
        self._note()
        was_closed, self._left = self._left is not None, None
        if not was_closed:
            return None
        changed = self._find_code().items() ^ self._code.items()
        return min((path for path, _ in changed), key=lambda path: (len(path), path), default=None)

    def end_pass(self) -> None:
        self._left = _copied(_values(_places(self._stream, with_globals=False)))
        self._code = self._find_code()

    def _find_code(self) -> dict[str, object]:
        return {
            path: value.__code__ if type(value) is types.FunctionType else type(value)
            for path, value in Reach({"dataset": self._stream}).objects.items()
            if callable(value) and path.startswith("dataset")
        }

    def _note(self) -> None:
        if self._left is not None:
            now = _values(_places(self._stream, with_globals=False))
            changed = _copied(differing(now, self._left))
            self._set |= changed
            self._left |= changed

    def state_dict(self) -> dict[str, Any]:
        self._note()
        return dict(self._set)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._set, places = dict(state), _places(self._stream)
        for path in self._set.keys() & places.keys():
            _assign(places[path], self._set[path])


def _places(stream: object, with_globals: bool = True) -> dict[str, Place]:
    """List where a stream's values are bound, apart from the weights of any module in it."""
    reach = Reach({"dataset": stream})
    modules = [part for part in reach.objects.values() if issubclass(type(part), nn.Module)]
    of_modules = {id(vars(part)) for part in modules}
    return {
        path: place
        for path, place in reach.places.items()
        if not (id(place.holder) in of_modules and isinstance(place.get(), dict))
        and (with_globals or not (path in reach.variables and isinstance(place.holder, dict)))
    }


def _values(places: Mapping[str, Place]) -> dict[str, Any]:
    return {path: value for path, place in places.items() if is_plain(value := place.get())}


def differing(values: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that `others` lacks, or has otherwise."""
    return {
        key: value for key, value in values.items() if not _equal(value, others.get(key, ABSENT))
    }


def _assign(place: Place, value: Any) -> None:
    """Give a place a copy of the value: within the container that is there, which may be shared."""
    present, value = place.get(), _copied(value)
    if _equal(present, value):
        return
    if type(present) is not type(value) or type(value) not in (list, dict):
        place.set(value)
    elif isinstance(present, list):
        present[:] = value
    else:
        present.clear()
        present.update(value)


def is_plain(value: Any) -> bool:
    """Tell whether this is a small value made only of numbers, text, paths and arrays."""
    return type(value) in _SCALARS or (not is_data(value) and _has_plain_leaves(value, depth=6))


def _has_plain_leaves(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in (*_SEQUENCES, set, dict):
        members = [*value, *value.values()] if kind is dict else value
        return _SCALARS.issuperset(map(type, members)) or (
            depth > 0 and all(_has_plain_leaves(member, depth - 1) for member in members)
        )
    if kind is torch.Tensor:
        return value.layout == torch.strided and not value.requires_grad
    if kind is numpy.ndarray:
        return not value.dtype.hasobject
    return kind in _SCALARS or issubclass(kind, numpy.number | pathlib.PurePath)


def is_data(value: Any) -> bool:
    """Tell whether a stream's value is too large to be copied as its state."""
    return holds_more_than(_MOST_ELEMENTS, value)


def holds_more_than(most: int, value: Any) -> bool:
    """Tell whether the nested containers and arrays have more than `most` elements."""
    waiting = [value]
    while waiting and most >= 0:
        item = waiting.pop()
        if isinstance(item, torch.Tensor | numpy.ndarray):
            most -= math.prod(item.shape)
        elif isinstance(item, (*_SEQUENCES, dict, set)):
            most -= len(item)
            members = item.values() if isinstance(item, dict) else item
            if most >= 0 and not _SCALARS.issuperset(map(type, members)):
                waiting += members
    return most < 0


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
