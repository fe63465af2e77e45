import collections
import enum
import itertools
import numbers
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy
import torch

from onward.format import NodeKey
from onward.state.decode import Decoder, copy_generator
from onward.state.encode import SCALARS, Encoder, attributes, label
from onward.state.objects import has_state_dict, is_plain_object
from onward.tensors.seeds import GENERATORS
from onward.tensors.writing import write_into

ObjectsByPath = dict[str, Any]  # objects by their paths

_LEAVES = frozenset({torch.Tensor, torch.nn.Parameter, numpy.ndarray})
_OPAQUE = (torch.Tensor, enum.Enum, os.PathLike, numbers.Number, *GENERATORS)


def _is_record(value: object) -> bool:
    """Tell whether the value's attributes are what is stored of it."""
    return not isinstance(value, _OPAQUE) and is_plain_object(value) and not has_state_dict(value)


def _children(value: Any, widest: int | None = None) -> Iterator[tuple[int, Any, Any]]:
    """Yield the number, the key and the value of each member that is no scalar."""
    items: Any = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple | collections.deque):
        items = () if widest is None and SCALARS.issuperset(map(type, value)) else enumerate(value)
    elif isinstance(value, torch.optim.Optimizer) and has_state_dict(value):
        # Loading replaces a rate that is a tensor, but a captured graph goes on reading the old.
        groups = enumerate(vars(value).get("param_groups", ()))
        items = [(n, g) for n, g in groups if any(map(torch.is_tensor, g.values()))]
    elif _is_record(value):
        items = attributes(value).items()
    numbered = enumerate(itertools.islice(items, widest))
    return ((number, k, v) for number, (k, v) in numbered if type(v) not in SCALARS)


def objects_by_path(
    roots: Mapping[str, Any], left_out: Collection[int], widest: int | None = None
) -> ObjectsByPath:
    """Return the objects within the roots by their paths, of each container the first `widest`.

    Below the roots, objects whose `id` is in `left_out` are not looked into.
    """
    found: ObjectsByPath = {}
    _visit(roots, "", found, set(), left_out, widest)
    return found


def _visit(
    value: Any,
    path: str,
    found: ObjectsByPath,
    entered: set[int],
    left_out: Collection[int],
    widest: int | None,
) -> None:
    # As a closure it would refer to itself, and hold all that it finds until the next collection.
    for number, key, child in _children(value, widest):
        inner = f"{path}/{label(key, number)!r}"
        found[inner] = child
        if type(child) in _LEAVES or id(child) in entered:
            continue
        if not path or id(child) not in left_out:
            entered.add(id(child))
            _visit(child, inner, found, entered, left_out, widest)


def unchanged(before: ObjectsByPath, now: ObjectsByPath) -> list[str]:
    """List the paths that lead to the same object as before."""
    return [path for path, value in before.items() if now.get(path) is value]


def at_paths(objects: ObjectsByPath, paths: Collection[str]) -> ObjectsByPath:
    """Return the objects at those of the paths that lead to one."""
    return {path: objects[path] for path in paths if path in objects}


def stored_names(objects: ObjectsByPath, encoder: Encoder) -> dict[str, str]:
    """Return the names under which the tensors among these objects are stored, by their paths."""
    tensors = {path: value for path, value in objects.items() if type(value) is torch.Tensor}
    return {path: name for path, tensor in tensors.items() if (name := encoder.name_of(tensor))}


def fill_tensors(objects: ObjectsByPath, names: Mapping[str, str], decoder: Decoder) -> None:
    """Fill live tensors before anything is decoded, so that all that refers to one shares it.

    That includes the script's variables, which `preserve_identity` does not reach.
    """
    for path, name in names.items():
        live = objects.get(path)
        if type(live) is torch.Tensor and write_into(live, decoder.view({NodeKey.VALUE: name})):
            decoder.tensors[name] = live


def preserve_identity(now: ObjectsByPath, *before: ObjectsByPath) -> None:
    """Move what a restore has put at some paths into the objects that were there before.

    Where several of `before` have a path, the first counts. Every reference within the state to a
    restored copy then leads to the script's own object, at whatever path it is.
    """
    live = {id(old) for objects in before for old in objects.values()}
    originals: dict[int, Any] = {}  # by the `id` of the copy
    filled: set[int] = set()
    for path, old in itertools.chain.from_iterable(objects.items() for objects in before):
        new = now.get(path)
        if id(new) in live or id(new) in originals or id(old) in filled:
            continue
        if type(old) is type(new) and _fill(old, new):
            originals[id(new)] = old
            filled.add(id(old))
    if originals:
        holders = {id(value): value for value in now.values() if type(value) not in _LEAVES}
        for holder in holders.values():
            _redirect(originals.get(id(holder), holder), originals)


def _redirect(holder: Any, originals: Mapping[int, Any]) -> None:
    """Replace the copies among the members of a container or record by their originals."""
    for _, key, child in [] if isinstance(holder, tuple) else list(_children(holder)):
        if (original := _original(child, originals)) is child:
            continue
        if isinstance(holder, dict | list | collections.deque):
            holder[key] = original
        else:
            object.__setattr__(holder, key, original)


def _original(value: Any, originals: Mapping[int, Any]) -> Any:
    if not isinstance(value, tuple):
        return originals.get(id(value), value)
    members = [_original(member, originals) for member in value]
    is_same = all(new is old for new, old in zip(members, value, strict=True))
    return value if is_same else tuple.__new__(type(value), members)


def refill(container: Any, items: Any) -> None:
    """Replace the items of a dict, set, list or deque, through its own class's methods."""
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _fill(old: Any, new: Any) -> bool:
    """Copy the contents of `new` into `old`, and tell whether that was possible."""
    if isinstance(old, torch.Tensor):
        return write_into(old, new)
    if isinstance(old, numpy.ndarray):
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.flags.writeable:
            return False
        old[...] = new
    elif isinstance(old, GENERATORS):
        copy_generator(new, old)
    elif isinstance(old, dict | set | list | collections.deque):
        refill(old, new)
    elif _is_record(old):
        for name, item in attributes(new).items():
            object.__setattr__(old, name, item)
    else:
        return False
    return True
