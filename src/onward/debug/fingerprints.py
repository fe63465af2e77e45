"""Makes short texts that differ whenever two states do, for tracked objects and other variables."""

import contextlib
import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy
import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler

from onward.debug.orders import HASHED, Variable
from onward.introspect.frames import is_own_file
from onward.state.encode import SCALARS, Encoder, attributes
from onward.state.objects import state_of
from onward.tensors.modules import is_lazy
from onward.tensors.seeds import GENERATORS

_LONGEST_TEXT = 60
# Beyond these sizes an untracked value is taken for data, which is not worth hashing each step.
_MOST_ITEMS, _MOST_BYTES = 2000, 1 << 24


def fingerprints(state: Any, path: str) -> dict[str, str]:
    """Return a fingerprint for each part, by its path, so that a difference can be named."""
    if isinstance(state, Mapping):
        parts = list(state.items())
    elif isinstance(state, list | tuple) and any(isinstance(item, Mapping) for item in state):
        parts = list(enumerate(state))
    else:
        return {path: fingerprint(state)}
    return {
        inner: found
        for key, part in parts
        for inner, found in fingerprints(part, f"{path}/{key}").items()
    }


def fingerprint(value: Any) -> str:
    """Return a small value as text, or else a hash of what a snapshot would store of it."""
    if type(value) in SCALARS and len(text := repr(value)) <= _LONGEST_TEXT:
        return text
    if is_lazy(value):
        return "uninitialized"
    if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.is_meta:
        return repr(value.item())
    if isinstance(value, set | frozenset):  # A restored one may have another order.
        value = sorted(map(fingerprint, value))
    encoder = Encoder()
    digest = xxhash.xxh3_64(json.dumps([encoder.encode(value, ""), encoder.shared]).encode())
    for tensor in encoder.tensors.values():
        flat = tensor.detach().cpu().contiguous().view(-1)
        digest.update(repr((tensor.dtype, tensor.shape)).encode())
        digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return HASHED + digest.hexdigest()


def untracked(frames: Sequence[FrameType], tracked: Collection[int]) -> dict[str, Variable]:
    """Return these frames' variables that could hold state, but for the `id`s in `tracked`."""
    found = {}
    for name, value in _variables(frames, tracked):
        # This is a guess about arbitrary objects, and must not break the script that it looks at.
        with contextlib.suppress(Exception):
            if name not in found and (kind := _kind(value)):
                state = state_of(value, tracked) if hasattr(value, "state_dict") else value
                found[name] = Variable(kind, type(value).__name__, _whole(state))
    return found


def _whole(state: Any) -> str:
    parts = fingerprints(state, "")
    return parts.get("") or HASHED + xxhash.xxh3_64_hexdigest(repr(sorted(parts.items())).encode())


def _variables(frames: Sequence[FrameType], tracked: Collection[int]) -> Iterator[tuple[str, Any]]:
    for frame in frames:
        for name, value in {**frame.f_globals, **frame.f_locals}.items():
            if id(value) in tracked or name.startswith("_"):
                continue
            yield name, value
            module = sys.modules.get(type(value).__module__)
            if is_own_file(getattr(module, "__file__", None) or "<"):
                for key, item in attributes(value).items():
                    if id(item) not in tracked and not key.startswith("_"):
                        yield f"{name}.{key}", item


def _kind(value: Any) -> str | None:
    if isinstance(value, torch.optim.Optimizer | LRScheduler):
        return "optimization"
    if callable(getattr(type(value), "state_dict", None)):
        return "stateful"
    if type(value) is int:
        return "counter"
    if isinstance(value, GENERATORS):
        return "value"
    items: Collection[Any] = [value]
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        items = value.values() if isinstance(value, dict) else value
    return "value" if all(map(_is_numeric, items)) and _size(items) <= _MOST_BYTES else None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | torch.Tensor | numpy.ndarray | numpy.number)


def _size(items: Collection[Any]) -> int:
    return sum(getattr(item, "nbytes", 0) for item in items)
