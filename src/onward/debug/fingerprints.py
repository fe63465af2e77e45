"""Makes short texts that differ whenever two states do, for tracked objects and other variables."""

import collections
import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy
import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler

from onward.debug.orders import HASHED, Variable
from onward.introspect.frames import read_locals
from onward.introspect.iterators import Chain, is_iterator
from onward.state.encode import SCALARS, Encoder, attributes
from onward.state.members import is_own_module
from onward.state.objects import state_of
from onward.tensors.modules import is_lazy
from onward.tensors.seeds import GENERATORS

_LONGEST_TEXT = 60
# Beyond these sizes an untracked value is taken for data, which is not worth hashing each step.
_MOST_ITEMS, _MOST_BYTES = 2000, 1 << 24
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_PLAIN = (int, float, str, type(None), torch.Tensor, numpy.ndarray, numpy.number)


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


def untracked(
    frames: Sequence[FrameType], tracked: Collection[int], live: Collection[str] = ()
) -> dict[str, Variable]:
    """Return these frames' variables that could hold state, but for the `id`s in `tracked`.

    `live` names those that can be read again, with or without the name of their function.
    """
    live = {name.rpartition(".")[2] for name in live}
    found: dict[str, Variable] = {}
    for name, value in _variables(frames).items():
        if id(value) in tracked or name.startswith("_"):
            continue
        found |= _describe({name: value}, tracked, name in live)
        if is_own_module(type(value).__module__):
            # A data set may have been read ahead, by more batches in one launch than in another.
            is_live = name in live and not isinstance(value, torch.utils.data.Dataset)
            found |= _describe(_public_attributes(name, value), tracked, is_live)
    return found


def extra_attributes(objects: Mapping[str, Any], tracked: Collection[int]) -> dict[str, Variable]:
    """Return what tracked modules hold outside their `state_dict`.

    Of a library's, only tensors and lists count, such as a metric's sums. The rest are settings.
    """
    parts: dict[str, object] = {}
    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            parts |= dict(value.named_modules(prefix=name))
    plain = {
        path: item
        for name, part in parts.items()
        for path, item in _public_attributes(name, part).items()
        if isinstance(item, torch.Tensor | list)
        or (isinstance(item, _PLAIN) and is_own_module(type(part).__module__))
    }
    return _describe(plain, tracked, is_live=True)


def unsaved_iterators(live: Mapping[str, Any], loops: Sequence[tuple[str, Any]]) -> dict[str, str]:
    """Say which iterators have state of their own, in variables and in `for` statements."""
    chains = {name: Chain(v, is_replayed=False) for name, v in live.items() if is_iterator(v)}
    chains |= {f"the loop at {at}": Chain(iterator, is_replayed=True) for at, iterator in loops}
    return {
        name: chain.obstacle or type(chain.counting[0]).__name__
        for name, chain in chains.items()
        if chain.obstacle or chain.counting
    }


def _describe(
    values: Mapping[str, Any], tracked: Collection[int], is_live: bool
) -> dict[str, Variable]:
    found = {}
    for name, value in values.items():
        # This is a guess about arbitrary objects, and must not break the script that it looks at.
        with contextlib.suppress(Exception):
            if id(value) not in tracked and (kind := _kind(value)):
                state = state_of(value, tracked) if hasattr(value, "state_dict") else value
                found[name] = Variable(kind, type(value).__name__, _whole(state), is_live)
    return found


def _whole(state: Any) -> str:
    parts = fingerprints(state, "")
    return parts.get("") or HASHED + xxhash.xxh3_64_hexdigest(repr(sorted(parts.items())).encode())


def _variables(frames: Sequence[FrameType]) -> dict[str, Any]:
    """Return the frames' variables. Of two with one name, the inner one counts."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        found = {**frame.f_globals, **found}
        if frame.f_locals is not frame.f_globals:
            found |= read_locals(frame, list(frame.f_locals))
    return found


def _public_attributes(name: str, value: object) -> dict[str, Any]:
    return {f"{name}.{key}": item for key, item in attributes(value).items() if key[0] != "_"}


def _kind(value: Any) -> str | None:
    if isinstance(value, torch.optim.Optimizer | LRScheduler):
        return "optimization"
    if callable(getattr(type(value), "state_dict", None)):
        return "stateful"
    if type(value) is int:
        return "counter"
    if isinstance(value, GENERATORS):
        return "value"
    return "value" if not isinstance(value, str | None) and _is_small_data(value) else None


def _is_small_data(value: Any) -> bool:
    """Tell whether a value is made of a modest amount of numbers, texts and arrays."""
    items, size = [value], 0
    for item in items:  # The list grows on the way.
        if isinstance(item, _CONTAINERS) and len(items) + len(item) <= _MOST_ITEMS:
            items += item.values() if isinstance(item, dict) else item
        elif isinstance(item, _PLAIN):
            size += getattr(item, "nbytes", 0)
        else:
            return False
    return size <= _MOST_BYTES
