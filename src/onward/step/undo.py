"""Takes back what a trial call of the script's loss function has done to the script's objects."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from onward.data.generators import named_generators, preserved
from onward.data.reach import ABSENT, Reach
from onward.state.identity import refill
from onward.tensors import torch_private

_CONTAINERS = (list, dict, set, deque)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_LARGEST_ARRAY = 1 << 24  # bytes; a larger one is data, and memory is short


class Operations(torch_private.DispatchMode):
    """Sees each of torch's operations, and copies a known tensor just before one writes to it.

    Copying every weight beforehand would take the memory that has just run out.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses_half = False  # whether any result was in half precision
        self._storages = set(map(_storage_of, tensors))
        self._overwritten: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(
        self, operation: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in filter(_is_plain, torch_private.written_by(operation, args, kwargs or {})):
            view = (tensor.data_ptr(), tensor.shape, tensor.stride())
            if _storage_of(tensor) in self._storages and view not in self._overwritten:
                self._overwritten[view] = tensor, tensor.detach().to("cpu", copy=True)
        result = operation(*args, **(kwargs or {}))
        self.uses_half |= getattr(result, "dtype", None) in _HALF_TYPES
        return result

    def put_back(self) -> None:
        for tensor, before in reversed(self._overwritten.values()):
            if tensor.shape == before.shape:
                tensor.data.copy_(before)


@contextlib.contextmanager
def undone(reach: Reach) -> Iterator[Operations]:
    """Put back afterwards the variables, containers, tensors and generators within reach."""
    objects = reach.objects.values()
    bindings = [(place, place.get()) for place in reach.places.values()]
    # An instance's table of attributes counts as a container, so that new ones go again.
    tables = {
        id(place.holder): place.holder
        for path, place in reach.places.items()
        if path not in reach.variables and isinstance(place.holder, dict)
    }
    containers = [*tables.values(), *(o for o in objects if issubclass(type(o), _CONTAINERS))]
    contents = [(c, dict(c) if isinstance(c, dict) else list(c)) for c in containers]
    arrays = [(a, a.copy()) for a in objects if _is_small_array(a)]
    tensors = [(tensor, tensor.data) for tensor in filter(_is_plain, objects)]
    # A loss function may run a backward pass of its own, as for an adversarial example.
    gradients = [(tensor, tensor.grad) for tensor, _ in tensors if tensor.is_leaf]
    known = [tensor for tensor, _ in tensors] + [g for _, g in gradients if _is_plain(g)]
    operations = Operations(known)
    try:
        with preserved(named_generators(reach).values()), operations:
            yield operations
    finally:
        operations.put_back()
        for tensor, data in tensors:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        for tensor, gradient in gradients:
            tensor.grad = gradient
        for array, values in arrays:
            array[...] = values
        for container, members in contents:
            _refill_if_changed(container, members)
        for place, value in bindings:
            if value is not ABSENT and place.get() is not value:
                place.set(value)


def _refill_if_changed(container: Any, members: Any) -> None:
    def identities(collection: Any) -> list[int]:
        return list(map(id, collection.values() if isinstance(collection, Mapping) else collection))

    if identities(container) != identities(members):
        refill(container, members)


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.is_nested


def _is_small_array(value: Any) -> bool:
    return type(value) is numpy.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
