"""Batches and outputs: tensors nested in whatever containers the script likes."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy
import torch
import xxhash

from onward.tensors import torch_private

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST = 12


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The same containers around changed tensors."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_tensors(change, item)
        return result
    if isinstance(value, list | tuple):
        return _like(value, [map_tensors(change, item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(record, name, map_tensors(change, getattr(value, name)))
        return record
    return value


def _like(sequence: Sequence[Any], items: list[Any]) -> Any:
    kind: Any = type(sequence)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=batch.is_pinned())
    if callable(getattr(batch, "to", None)):  # graphs, packed sequences, tokenizer output
        moved = batch.to(device)
        return batch if moved is None else moved
    if type(batch) is dict:
        return {key: to_device(item, device) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return _like(batch, [to_device(item, device) for item in batch])
    return map_tensors(lambda tensor: to_device(tensor, device), batch)


def leaves(value: Any, depth: int = 0) -> list[Any]:
    """The tensors, arrays and other values at the ends of the containers."""
    if isinstance(value, torch.Tensor | numpy.ndarray) or type(value) in _SCALARS:
        return [value]
    if depth == _DEEPEST:
        return []
    if isinstance(value, list | tuple):
        items: Any = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif callable(getattr(value, "to_dict", None)):  # graphs, whose attributes refer back to them
        items = value.to_dict().values()
    elif hasattr(value, "__dict__") and not callable(value):
        items = vars(value).values()
    else:
        return [value]
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        else:
            found += leaves(item, depth + 1)
    return found


def byte_size(value: Any) -> int:
    return sum(map(_leaf_size, leaves(value)))


def _leaf_size(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return (
            leaf.nbytes
            if leaf.layout == torch.strided
            else torch_private.sparse_count(leaf) * leaf.element_size()
        )
    if isinstance(leaf, numpy.ndarray):
        return leaf.nbytes
    return len(leaf) if isinstance(leaf, str | bytes) else 8


def is_stacked(batch: Any, samples: int) -> bool:
    """Whether the largest tensor has a row per sample, as against samples laid end to end."""
    largest = max(leaves(batch), key=_leaf_size, default=None)
    shape = getattr(largest, "shape", ())
    return len(shape) > 1 and samples in shape[:2]


class Fingerprint:
    """Tells whether a batch is still the one that the loader made, even if packed anew."""

    def __init__(self, batch: Any) -> None:
        self._leaves = leaves(batch)  # Held, so that no other object takes the same identity.
        self._marks = list(map(_mark, self._leaves))
        self._batch = batch

    def matches(self, batch: Any) -> bool:
        if batch is not self._batch and _outline(batch) != _outline(self._batch):
            return False
        return list(map(_mark, leaves(batch))) == self._marks


def _mark(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return id(leaf), 0 if leaf.is_inference() else torch_private.version_of(leaf)
    if isinstance(leaf, numpy.ndarray) and not leaf.dtype.hasobject:
        return id(leaf), xxhash.xxh3_64_intdigest(leaf.tobytes())
    return repr(leaf) if type(leaf) in _SCALARS else id(leaf)


def _outline(value: Any) -> object:
    if type(value) in (list, tuple):
        return [_outline(item) for item in value]
    if type(value) is dict:
        return {key: _outline(item) for key, item in value.items()}
    return type(value)


def concatenate(parts: list[Any]) -> Any:
    """The outputs of several pieces as if they came from one.

    Tensors that differ beyond their first dimension, as padded ones do, become a list of rows.
    """
    first = parts[0]
    if isinstance(first, torch.Tensor | numpy.ndarray):
        library: Any = torch if isinstance(first, torch.Tensor) else numpy
        # `squeeze` leaves a batch of one sample with no dimension at all.
        parts = [library.atleast_1d(part) for part in parts]
        if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
            return library.concatenate(parts)
        return [row for part in parts for row in part]
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: concatenate([part[key] for part in parts if key in part]) for key in keys}
    if isinstance(first, tuple):
        return _like(first, [concatenate(list(column)) for column in zip(*parts, strict=True)])
    if isinstance(first, list):
        return [item for part in parts for item in part]
    return None if first is None else parts


def reorder(outputs: Any, order: Sequence[int]) -> Any:
    """Put whatever has one entry per sample into another order."""
    if isinstance(outputs, Mapping):
        return {key: reorder(item, order) for key, item in outputs.items()}
    if isinstance(outputs, tuple):
        return _like(outputs, [reorder(item, order) for item in outputs])
    if outputs is None or len(outputs) != len(order):
        return outputs
    return [outputs[i] for i in order] if isinstance(outputs, list) else outputs[list(order)]


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    if isinstance(value, numpy.ndarray):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | numpy.bool_)
