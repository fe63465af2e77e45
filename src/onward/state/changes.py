"""Finds what has changed in a graph of objects since a loop began.

A resumed script builds the same objects again on its way to the loop. So they need not be stored:
it is enough to name each by the path that leads to it, and to store what differs since.
"""

import collections
import functools
import marshal
import operator
import re
import time
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from onward.introspect.iterators import is_iterator
from onward.introspect.reading import assigned_by_reading
from onward.state import elsewhere, mapped, members
from onward.state.encode import SCALARS
from onward.state.members import Kind, kind_of
from onward.tensors.modules import unwrap
from onward.tensors.seeds import GENERATORS
from onward.tensors.torch_private import version_of

# A container with more members than this is bulk data, of which only some are looked into. The
# second figure holds once there are `_MANY` objects in all.
_WIDE, _NARROW, _MANY, _SAMPLED = 1000, 64, 50_000, 32
_MOST_HASHED = 100_000  # members of bulk data
_MOST_COPIED = 5000
_END_OF_NAME = re.compile(r"[./[]|$")  # in a path
_ALWAYS_WALKED = (torch.nn.Parameter, torch.nn.Module, *GENERATORS)
# An array over `_LARGE` bytes has an outline that is compared first. Where reading all of those
# takes longer than `_QUICK` seconds, it is done in a small share of the time, and over `_HUGE`
# bytes never.
_LARGE, _HUGE, _QUICK, _SHARE = 16 << 20, 2 << 30, 0.03, 0.002


@dataclass(slots=True, eq=False)
class Entry:
    """One object, as it was when the baseline was made."""

    value: Any
    path: str
    kind: Kind
    type: type
    attributes: dict[str, Any] | None = None
    items: dict[Any, Any] | list[Any] | None = None
    digest: object = None
    outline: object = None
    bulk: "Entry | None" = None  # the bulk container in which it is one of the few looked into
    is_bulk: bool = False
    is_settled: bool = False  # It has changed in a way that is not worth looking for again.


# Shallow copies of some entries' attributes and items, as they were at one moment.
Copies = dict[Entry, tuple[dict[str, Any], Any]]


class Baseline:
    """Remembers every object that can be reached from some roots, to tell later what has changed.

    Of containers and objects it keeps shallow copies, and of arrays digests. It does not look for
    new objects: each is reached from something that has changed.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        stored: Mapping[str, object] | None = None,
        ignored: Collection[int] = (),
        without: Mapping[int, Collection[object]] | None = None,
        folder: Path = Path(),
    ) -> None:
        """Walk the roots, in order, so that the same script gives each object the same path.

        The data in `stored` is saved by someone else, and only gets paths. Objects whose `id` is in
        `ignored` are not looked into, nor the attributes or keys that `without` lists for an `id`.
        `folder` is the run's. A mapped file in there is named by its place within it.
        """
        self.by_id: dict[int, Entry] = {}
        self.by_path: dict[str, Entry] = {}
        self.by_storage: dict[int, Entry] = {}
        self.iterators: list[Entry] = []
        self.mapped: list[Entry] = []  # arrays that are too large to be read from their files
        self.elsewhere: dict[Entry, str] = {}  # what each is; see `held_elsewhere`
        self.made_at, self.folder = time.time(), folder
        self._ignored, self._without = ignored, without or {}
        self._objects: list[Entry] = []
        self._empty: list[Entry] = []  # Most are a module's tables of hooks, and stay empty.
        self._arrays: list[Entry] = []
        self._data_sets: set[str] = set()
        self._read_large_at = 0.0
        for is_watched, group in ((False, stored or {}), (True, roots)):
            for path, root in group.items():
                self._walk(root, path, is_watched)
        self._empty_values = [entry.value for entry in self._empty]

    def changed(self) -> list[Entry]:
        """Return the entries whose objects are no longer as they were."""
        found = [*self.changed_objects(), *self._changed_arrays()]
        for entry in found:
            if entry.bulk:  # So others like it will have changed too.
                entry.bulk.is_settled = True
        bulk = {entry.bulk for entry in found if entry.bulk} - set(found)
        return found + sorted(bulk, key=lambda entry: entry.path)

    def changed_paths(self) -> list[str]:
        """Name what has changed, down to the attribute or key."""
        paths = []
        for entry in self.changed():
            names = differing(entry.attributes or {}, self.attributes_of(entry))
            paths += [join(entry.path, name) for name in names] or [entry.path]
        return paths

    def changed_objects(self) -> Iterator[Entry]:
        """Yield the changed containers and objects, which unlike arrays can be `reset`."""
        if any(self._empty_values):
            yield from (entry for entry in self._empty if entry.value)
        for entry in self._objects:
            if entry.is_settled or type(entry.value) is not entry.type or self._differs(entry):
                yield entry

    def copies(self) -> Copies:
        """Copy the members of the objects, bulk data aside, quickly enough for each epoch."""
        filled = [entry for entry in self._empty if entry.value] if any(self._empty_values) else []
        return {
            entry: (self.attributes_of(entry), self.items_of(entry))
            for entry in (*self._objects[:_MOST_COPIED], *filled)
            if entry.items is None or len(entry.value) <= _WIDE
        }

    def changed_since(self, copies: Copies) -> Copies:
        """Return those of some `copies` whose objects have changed since."""
        were_empty = [entry for entry in self._empty if entry.value and entry not in copies]
        before: Copies = {
            entry: ({}, entry.items) for entry in were_empty if len(entry.value) <= _WIDE
        }
        return before | {
            entry: (attributes, items)
            for entry, (attributes, items) in copies.items()
            if not is_same(attributes, self.attributes_of(entry))
            or (items is not None and not is_same(items, self.items_of(entry)))
        }

    def is_in_data_set(self, path: str) -> bool:
        """Tell whether a path leads to a data set of the script's own class, or into one."""
        if not self._data_sets:
            return False
        ends = (found.start() for found in _END_OF_NAME.finditer(path))
        return any(path[:end] in self._data_sets for end in ends)

    @functools.cached_property
    def read_into(self) -> frozenset[str]:
        """The attributes that those data sets, and their parts, assign as they are read."""
        kinds = {entry.type for entry in self._objects if self.is_in_data_set(entry.path)}
        bases = {base for kind in kinds for base in kind.__mro__}
        return assigned_by_reading(frozenset(filter(members.is_looked_into, bases)))

    def attributes_of(self, entry: Entry) -> dict[str, Any]:
        """Return the attributes that are watched, as they are now."""
        if entry.attributes is None:
            return {}
        return self._watched(entry.value, members.attributes_of(entry.value))

    def items_of(self, entry: Entry) -> Any:
        """Return the items that are watched, as they are now."""
        if entry.items is None:
            return None
        items = members.items_of(entry.value)
        return self._watched(entry.value, items) if isinstance(items, dict) else items

    def _watched(self, owner: object, found: dict[Any, Any]) -> dict[Any, Any]:
        for key in self._without.get(id(owner), ()):
            found.pop(key, None)
        return found

    def _differs(self, entry: Entry) -> bool:
        if entry.attributes is not None and not is_same(
            entry.attributes, self.attributes_of(entry)
        ):
            return True
        if entry.items is not None and not is_same(entry.items, self.items_of(entry)):
            return True
        return entry.is_bulk and _bulk_digest(entry.items) != entry.digest

    def _changed_arrays(self) -> Iterator[Entry]:
        reads_large, spent = time.monotonic() >= self._read_large_at, 0.0
        for entry in self._arrays:
            if entry.is_settled:
                pass
            elif entry.outline is None:
                entry.is_settled = members.digest(entry.value) != entry.digest
            elif members.outline(entry.value) != entry.outline:
                entry.is_settled = True
            elif reads_large and entry.digest is not None:
                began = time.monotonic()
                entry.is_settled = members.digest(entry.value) != entry.digest
                spent += time.monotonic() - began
            if entry.is_settled:
                yield entry
        if spent > _QUICK:
            self._read_large_at = time.monotonic() + spent / _SHARE

    def _walk(self, root: object, path: str, is_watched: bool) -> None:
        waiting: collections.deque[tuple[Any, str, bool, Entry | None]] = collections.deque()
        waiting.append((root, path, is_watched, None))
        while waiting:
            value, path, is_watched, bulk = waiting.popleft()
            kind = kind_of(value)
            if kind is Kind.VALUE or id(value) in self.by_id:
                continue
            while path in self.by_path:
                path += "'"
            entry = Entry(value, path, kind, type(value), bulk=bulk)
            self.by_id[id(value)] = self.by_path[path] = entry
            # Whoever stores an object's `state_dict` does not store the rest of it.
            is_watched = is_watched or hasattr(type(value), "state_dict")
            inner = self._enter(entry, is_watched)
            bulk = bulk or (entry if entry.is_bulk else None)
            waiting += [(member, name, is_watched, bulk) for name, member in inner]

    def _enter(self, entry: Entry, is_watched: bool) -> list[tuple[str, Any]]:
        """Note what an object is like, and return its members with their paths."""
        value, path = entry.value, entry.path
        if isinstance(value, torch.Tensor) and members.size_of(value) > 0:
            self.by_storage.setdefault(value.untyped_storage().data_ptr(), entry)
        is_wrapper = isinstance(value, torch.nn.Module) and unwrap(value) is not value
        if id(value) in self._ignored:
            return []
        if (memory := elsewhere.shared_bytes(value)) is not None:
            return [(f"{path}.value", memory)]
        if is_watched and (what := elsewhere.held_elsewhere(value)):
            self.elsewhere[entry] = what
        if entry.kind is Kind.FIXED or is_wrapper:
            return [(path + name, item) for name, item in members.references_of(value).items()]
        if entry.kind is Kind.ITERATOR and is_iterator(value):
            self.iterators.append(entry)
        elif entry.kind is Kind.ARRAY and is_watched:
            self._enter_array(entry)
        elif entry.kind is Kind.OBJECT and members.is_looked_into(value):
            return self._enter_object(entry, is_watched)
        return []

    def _enter_array(self, entry: Entry) -> None:
        size = members.size_of(entry.value)
        if size >= 0:
            entry.digest = members.digest(entry.value) if size <= _HUGE else None
            entry.outline = members.outline(entry.value) if size > _LARGE else None
            self._arrays.append(entry)
        elif mapped.place_of(entry.value):
            self.mapped.append(entry)

    def _enter_object(self, entry: Entry, is_watched: bool) -> list[tuple[str, Any]]:
        value, path = entry.value, entry.path
        entry.items = members.items_of(value)
        if isinstance(entry.items, dict):
            self._watched(value, entry.items)
        if entry.items is None or hasattr(value, "__dict__"):
            entry.attributes = self._watched(value, members.attributes_of(value))
        is_plain_container = entry.type.__module__ in ("builtins", "collections")
        if is_watched and is_plain_container and entry.items is not None and not value:
            self._empty.append(entry)
            return []
        if is_watched:
            self._objects.append(entry)
        if not is_plain_container and _is_data_set(entry.type) and not entry.bulk:
            self._data_sets.add(path)
        if isinstance(value, types.ModuleType):
            path = value.__name__
        inner = [(join(path, name), item) for name, item in (entry.attributes or {}).items()]
        inner += self._members_of_container(entry)
        classes = value.__mro__[1:] if isinstance(value, type) else [entry.type]
        return inner + [(kind.__qualname__, kind) for kind in classes if not is_plain_container]

    def _members_of_container(self, entry: Entry) -> list[tuple[str, Any]]:
        items = entry.items
        if not items or isinstance(entry.value, set):  # A set's order gives no lasting paths.
            return []
        values = list(items.values()) if isinstance(items, dict) else items
        if SCALARS.issuperset(map(type, values)):
            return []
        chosen = range(len(values))
        is_wide = len(values) > (_WIDE if len(self.by_id) < _MANY else _NARROW)
        if is_wide and not isinstance(values[0], _ALWAYS_WALKED) and not _is_trained(values[0]):
            chosen, entry.is_bulk = chosen[:: len(values) // _SAMPLED], True
            entry.digest = _bulk_digest(items)
        keys = list(items) if isinstance(items, dict) else range(len(values))
        return [(_item_path(entry.path, keys[index], index), values[index]) for index in chosen]


def join(path: str, attribute: str) -> str:
    """Return an attribute's path. A closure's variable is named like its cell."""
    return path if attribute == members.CELL_CONTENTS else f"{path}.{attribute}"


def is_within(path: str, name: str) -> bool:
    """Tell whether a path leads to the object of this name, or into it."""
    return path == name or (path.startswith(name) and path[len(name)] in "./[")


def _item_path(path: str, key: object, index: int) -> str:
    return f"{path}[{key!r}]" if type(key) in SCALARS else f"{path}[#{index}]"


def _is_data_set(kind: type) -> bool:
    reader = next((base for base in kind.__mro__ if "__getitem__" in vars(base)), None)
    return reader is not None and members.is_looked_into(reader)


def _is_trained(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _bulk_digest(items: Any) -> object:
    """Return what can be told quickly of changes within the members of bulk data."""
    values = list(items.values()) if isinstance(items, dict) else items
    if len(values) > _MOST_HASHED:
        return None
    try:
        if isinstance(values[0], torch.Tensor):
            return sum(map(version_of, values))
        return xxhash.xxh3_64_intdigest(marshal.dumps(values, 2))
    except (ValueError, AttributeError, RuntimeError):  # They are not all plain data.
        return None


def is_same_value(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


def is_same(old: Any, new: Any) -> bool:
    """Tell whether two shallow copies hold the same members, in the same order."""
    if len(old) != len(new):
        return False
    if isinstance(old, dict):
        old, new = [*old, *old.values()], [*new, *new.values()]
    return all(map(operator.is_, old, new)) or all(map(is_same_value, old, new))


def differing(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[Any]:
    """List the keys that were added, removed or given another value."""
    changed = [key for key in new if key not in old or not is_same_value(old[key], new[key])]
    return changed + [key for key in old if key not in new]
