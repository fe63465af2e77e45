"""Preserves the identity of the script's objects through a restore.

A script may hold a list from `run.state` in a variable, or a tracked object's tensor in an
optimizer. A restore has to fill those very objects. But where the script has put another object at
a path since, the old one may be a constant, and must be left alone. So a snapshot lists the paths
that still lead to the object which they led to at the point where a restore would happen.
"""

import collections
import enum
import itertools
import numbers
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy
import torch

from onward.state.decode import copy_generator
from onward.state.encode import SCALARS, attributes
from onward.state.objects import is_plain_object
from onward.tensors.seeds import GENERATORS

ObjectsByPath = dict[str, Any]  # objects by their paths

# Beyond these, a value is bulk data that nobody refers to by name.
_DEEPEST, _WIDEST = 4, 1000
_OPAQUE = (torch.Tensor, enum.Enum, os.PathLike, numbers.Number, *GENERATORS)


def _is_record(value: object) -> bool:
    """Tell whether the value's attributes are what is stored of it."""
    is_stateful = hasattr(type(value), "state_dict")
    return not is_stateful and not isinstance(value, _OPAQUE) and is_plain_object(value)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    items: Any = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif _is_record(value):
        items = attributes(value).items()
    return ((k, v) for k, v in itertools.islice(items, _WIDEST) if type(v) not in SCALARS)


def objects_by_path(
    value: Any, left_out: Collection[int], path: str = "", depth: int = 0
) -> ObjectsByPath:
    """Return the objects within a value, by their paths.

    Below the top level, objects whose `id` is in `left_out` are not looked into.
    """
    found = {}
    for key, child in _children(value) if depth <= _DEEPEST else ():
        found[f"{path}/{key!r}"] = child
        if not depth or id(child) not in left_out:
            found |= objects_by_path(child, left_out, f"{path}/{key!r}", depth + 1)
    return found


def unchanged(before: ObjectsByPath, now: ObjectsByPath) -> list[str]:
    """List the paths that lead to the same object as before."""
    return [path for path, value in now.items() if before.get(path) is value]


def preserve_identity(
    value: Any, before: Mapping[str, Any], paths: Collection[str], path: str = ""
) -> None:
    """Move what a restore has put at these paths into the objects that were there before."""
    for key, new in list(_children(value)):
        inner = f"{path}/{key!r}"
        if inner not in paths:
            continue
        preserve_identity(new, before, paths, inner)
        old = before.get(inner)
        if old is new or type(old) is not type(new) or not _fill(old, new):
            continue
        if isinstance(value, dict | list):
            value[key] = old
        elif not isinstance(value, tuple):
            object.__setattr__(value, key, old)


def _fill(old: Any, new: Any) -> bool:
    """Copy the contents of `new` into `old`, and tell whether that was possible."""
    if isinstance(old, torch.Tensor | numpy.ndarray):
        is_dense = getattr(old, "layout", torch.strided) == torch.strided
        if not is_dense or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        target = old.detach() if isinstance(old, torch.Tensor) else old
        try:
            target[...] = new
        except (RuntimeError, ValueError):  # It is read-only or expanded, and so has not changed.
            return False
    elif isinstance(old, GENERATORS):
        copy_generator(new, old)
    elif isinstance(old, dict | set | list | collections.deque):
        old.clear()
        if isinstance(old, dict):
            for key, item in new.items():
                old[key] = item
        elif isinstance(old, set):
            old.update(new)
        else:
            old.extend(new)
    elif _is_record(old):
        for name, item in attributes(new).items():
            object.__setattr__(old, name, item)
    else:
        return isinstance(old, tuple)  # Its members have been filled.
    return True
