"""The state inside iterators: the count of an `enumerate`, the place in a `range`, and their kin.

Python cannot set such a count. It is done here through `ctypes`, after `is_supported` has tried it.
"""

import copy
import ctypes
import functools
import gc
import io
import itertools
import operator
import sys
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from onward.introspect.bytecode import flow_of
from onward.introspect.frames import OUR_FOLDER, is_own, is_own_file, live_names, read_locals
from onward.introspect.stack import WORD, can_read_stacks, iterators_of

# The words after the object's header that hold its counts.
_COUNTS: dict[type, tuple[int, ...]] = {enumerate: (0,), itertools.islice: (1, 4)}
_RANGE: type = type(iter(range(0)))
_EMPTY: tuple[Any, ...] = ([], (), "", {}, {}.values(), {}.items())
_SEQUENCES: set[type] = {type(iter(each)) for each in _EMPTY}
_SEQUENCES |= {_RANGE, type(reversed([]))}
# These hold nothing between two items but other iterators.
_WRAPPERS = {zip, map, filter, itertools.chain, itertools.starmap, itertools.zip_longest}
_WRAPPERS |= {itertools.takewhile, itertools.filterfalse, itertools.repeat}
_PLAIN = (bool, int, float, str, type(None))

Counts = list[list[Any]]  # for each iterator that counts: its type's name, and how far it is


@functools.cache
def is_supported() -> bool:
    """Tell whether this Python's frames and iterators are laid out as this package expects."""
    if not can_read_stacks():
        return False
    counter, window = enumerate("ab", 1234), itertools.islice("abcdefgh", 3, None, 2)
    next(window)
    return [_words(counter), _words(window)] == [[1234], [5, 4]]


def _word(iterator: Any, number: int) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(iterator) + object.__basicsize__ + number * WORD)


def _words(iterator: Any) -> list[int]:
    return [_word(iterator, number).value for number in _COUNTS[type(iterator)]]


def is_iterator(value: object) -> bool:
    """Tell whether a value is used up by reading it. A file that is written to is not."""
    if isinstance(value, io.IOBase):
        return not value.closed and not value.writable() and value is not sys.stdin
    return hasattr(type(value), "__next__")


def remaining_items(iterator: Any) -> list[Any] | None:
    """Return what an iterator over a list or the like has left, without using it up."""
    is_sequence = type(iterator) in _SEQUENCES and type(iterator) is not _RANGE
    return list(copy.copy(iterator)) if is_sequence else None


class Chain:
    """An iterator and all that it draws from.

    `counting` has the members whose state can be read and set. `obstacle` is the first member with
    any other state, in words, if there is one. Onward's own iterators need nothing, and neither
    does a running generator, whose frame is on the stack like any other.
    """

    def __init__(self, iterator: Any, is_replayed: bool) -> None:
        """With `is_replayed`, a resumed script will have begun this iteration again by itself."""
        self.counting: list[Any] = []
        self.obstacle: str | None = None
        self._is_replayed = is_replayed
        self._running = 0
        self._seen: set[int] = set()
        self._visit(iterator)

    def counts(self) -> Counts:
        return [[type(each).__name__, _position(each)] for each in self.counting]

    def set_counts(self, counts: Counts) -> None:
        """Move each member to where `counts` has it, if that is of the same kinds of members."""
        if [name for name, _ in counts] == [type(each).__name__ for each in self.counting]:
            for each, (_, position) in zip(self.counting, counts, strict=True):
                _move(each, position)

    def _visit(self, iterator: Any) -> None:
        kind = type(iterator)
        if id(iterator) in self._seen or kind.__module__.startswith("onward."):
            return
        self._seen.add(id(iterator))
        if kind is GeneratorType:
            self._visit_generator(iterator)
        elif kind in _SEQUENCES or kind is itertools.count:
            self.counting.append(iterator)
        elif kind is zip:
            self._visit_zip(iterator)
        elif kind in _COUNTS or kind in _WRAPPERS:
            if kind in _COUNTS:
                self.counting.append(iterator)
            for source in _sources(iterator):
                self._visit(source)
        elif not _is_own_class(kind):  # The attributes of the script's own are saved like any.
            self._blame(_name_of(kind))

    def _visit_zip(self, iterator: Any) -> None:
        """A zip that waits for a later member has taken this turn's item from the earlier ones."""
        before = len(self.counting)
        for source in _sources(iterator):
            counting, running = len(self.counting), self._running
            self._visit(source)
            if self._running > running and counting > before:
                self._blame("zip with the loader after another member")

    def _visit_generator(self, generator: Any) -> None:
        frame = generator.gi_frame
        self._running += generator.gi_running
        if not generator.gi_suspended or frame.f_code.co_filename.startswith(OUR_FOLDER):
            return
        before = len(self.counting)
        for source in [*iterators_of(frame), generator.gi_yieldfrom]:
            if source is not None:
                self._visit(source)
        counts = len(self.counting) > before and not self._is_replayed
        if counts or self._has_variables(frame):
            self._blame(f"the generator {generator.__name__}")

    def _has_variables(self, frame: FrameType) -> bool:
        """Tell whether a suspended generator remembers anything in its variables."""
        code = frame.f_code
        if not is_own(frame) and code.co_name == "__iter__" and "tqdm" in code.co_filename:
            return False  # It remembers only what it has drawn.
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in read_locals(frame, live_names(frame)).items():
            if is_iterator(value):
                self._visit(value)
                continue
            is_given = name in arguments or name in code.co_freevars
            if name in flow_of(code).assigned_in_loops or (not is_given and _may_change(value)):
                return True
        return False

    def _blame(self, what: str) -> None:
        self.obstacle = self.obstacle or what


def _may_change(value: object) -> bool:
    is_ours = type(value).__module__.startswith("onward.")
    return not (isinstance(value, _PLAIN) or is_ours or callable(value))


def _sources(wrapper: Any) -> Iterator[Any]:
    for member in gc.get_referents(wrapper):
        yield from filter(is_iterator, member if type(member) is tuple else [member])


def _is_own_class(kind: type) -> bool:
    code = getattr(getattr(kind, "__next__", None), "__code__", None)
    return code is not None and is_own_file(code.co_filename)


def _name_of(kind: type) -> str:
    if "DataLoaderIter" in kind.__name__:
        return "an iterator of a plain DataLoader"
    return "an open file" if issubclass(kind, io.IOBase) else f"{kind.__module__}.{kind.__name__}"


def _position(iterator: Any) -> Any:
    kind = type(iterator)
    if kind in _COUNTS:
        return _words(iterator)
    if kind is itertools.count:
        return repr(iterator)
    if kind is _RANGE:  # by value, so that it holds for a range with another end too
        return next(copy.copy(iterator), None)
    return operator.length_hint(iterator)


def _move(iterator: Any, position: Any) -> None:
    kind = type(iterator)
    if kind in _COUNTS:
        for number, value in zip(_COUNTS[kind], position, strict=True):
            _word(iterator, number).value = value
    elif kind is itertools.count or kind is _RANGE:
        for _ in range(_distance(iterator, position)):
            next(iterator)
    else:
        for _ in range(operator.length_hint(iterator) - position):
            next(iterator)


def _distance(iterator: Any, position: Any) -> int:
    """Count the items between a `range` or a `count` and a later position."""
    if not isinstance(iterator, itertools.count):
        ahead = (n for n, value in enumerate(copy.copy(iterator)) if value == position)
        return operator.length_hint(iterator) if position is None else next(ahead, 0)
    (now, *step), (then, *_) = (text[6:-1].split(",") for text in (repr(iterator), position))
    return round((float(then) - float(now)) / (float(step[0]) if step else 1))
