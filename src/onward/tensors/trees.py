"""Batches and outputs: tensors nested in whatever containers the script likes."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy
import torch
import xxhash

from onward.tensors.torch_private import is_like_cuda, sparse_count, version_of

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_SEQUENCES = (list, tuple)
_ARRAYS = (torch.Tensor, numpy.ndarray)
_ONLY_TENSORS = frozenset({torch.Tensor})
_DEEPEST = 12


def map_tree(change: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Copy nested mappings, lists, tuples and dataclasses, with `change` applied to each leaf.

    A value that is neither a leaf nor one of these containers is kept as it is.
    """
    if is_leaf(value):
        return change(value)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_tree(change, item, is_leaf)
        return result
    if isinstance(value, _SEQUENCES):
        return _like(value, [map_tree(change, item, is_leaf) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(record, name, map_tree(change, getattr(value, name), is_leaf))
        return record
    return value


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Copy the containers, with `change` applied to each tensor in them."""
    return map_tree(change, value, torch.is_tensor)


def _like(sequence: Sequence[Any], items: list[Any]) -> Any:
    kind: Any = type(sequence)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch to the device that is trained on. For the CPU, return it as it is."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        # A blocking copy waits for the device. From pageable memory CUDA has read it all on return.
        return batch.to(device, non_blocking=is_like_cuda(device))
    if callable(getattr(batch, "to", None)):  # graphs, packed sequences, tokenizer output
        moved = batch.to(device)
        return batch if moved is None else moved
    if type(batch) is dict:
        return {key: to_device(item, device) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return _like(batch, [to_device(item, device) for item in batch])
    return map_tensors(lambda tensor: to_device(tensor, device), batch)


def leaves(value: Any, depth: int = 0) -> list[Any]:
    """List the tensors, arrays and other values at the ends of the containers."""
    if isinstance(value, _ARRAYS) or type(value) in _SCALARS:
        return [value]
    if depth == _DEEPEST:
        return []
    if isinstance(value, _SEQUENCES):
        items: Any = value
    elif isinstance(value, Mapping):
        items = value.values()
    # Graphs have this, and attributes that refer back to them. It is looked for on the class, as
    # some objects' `__getattr__` never returns once they have been pickled.
    elif callable(getattr(type(value), "to_dict", None)):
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
    """Estimate the bytes that the leaves take."""
    return sum(map(_leaf_size, leaves(value)))


def _leaf_size(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return (
            leaf.nbytes
            if leaf.layout == torch.strided
            else sparse_count(leaf) * leaf.element_size()
        )
    if isinstance(leaf, numpy.ndarray):
        return leaf.nbytes
    return len(leaf) if isinstance(leaf, str | bytes) else 8


def is_stacked(batch: Any, samples: int) -> bool:
    """Tell whether the largest tensor has a row per sample, and not samples laid end to end."""
    largest = max(leaves(batch), key=_leaf_size, default=None)
    shape = getattr(largest, "shape", ())
    return len(shape) > 1 and samples in shape[:2]


class Fingerprint:
    """Tells whether a batch is still the one that the loader made, even if packed anew.

    It is if it holds the very same tensors and arrays, and none has been written to since.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        # The leaves are held, so that no other object takes the identity of one.
        self._leaves, self._marks = _leaves_and_marks(batch)

    def matches(self, batch: Any) -> bool:
        if batch is not self._batch and _outline(batch) != _outline(self._batch):
            return False
        return _leaves_and_marks(batch)[1] == self._marks


def _leaves_and_marks(batch: Any) -> tuple[list[Any], list[object]]:
    # The usual batch is a list of tensors, and takes no Python call for each.
    if type(batch) in _SEQUENCES and _ONLY_TENSORS.issuperset(map(type, batch)):
        try:
            return [*batch], [*map(id, batch), *map(version_of, batch)]
        except RuntimeError:  # An inference tensor has no version.
            pass
    found = leaves(batch)
    return found, list(map(_mark, found))


def _mark(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return id(leaf), 0 if leaf.is_inference() else version_of(leaf)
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
    """Join the outputs of several pieces, as if they came from one.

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
    """Tell whether this is one real number, also as a tensor or an array."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    if isinstance(value, numpy.ndarray):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | numpy.bool_)
