"""Which samples make up each batch of a pass, as a function of the pass's seed.

The shuffle is our own: it is the same in every version of NumPy and torch, and any block of it can
be computed alone, so that a resume does not work through what came before.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch.utils import data

from onward.data.attributes import Attributes
from onward.data.batch import PassSpec
from onward.format import SamplerState
from onward.tensors.seeds import GENERATORS, READING, reseed

Words = NDArray[numpy.uint64]

# Up to this many, sorting by a hash is quick. Beyond, a cipher gives each entry on its own.
_LARGEST_SORTED = 1 << 12
_ROUNDS = 6
_FIRST_BLOCK, _BLOCK = 1 << 12, 1 << 15  # entries that are worked out at once

_ENDLESS_BLOCK = 4096  # an endless sampler's items that are worked out at once
_MOST_INNER = 256  # A longer list holds indices, not samplers.
_LONGEST_LISTED = 10_000_000  # Beyond this, a sampler is taken to be endless.
_DRAWS_FROM_ALL = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


class Order:
    """Cuts a data set's own order, or a shuffle of it, into batches. It has no state."""

    def __init__(self, dataset: Sized, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        self._dataset = dataset
        self._batch_size, self._shuffle, self._drop_last = batch_size, shuffle, drop_last

    def batch_count(self) -> int | None:
        return self._batches_in(len(self._dataset))

    def batches(self, pass_spec: PassSpec) -> Iterator[list[Any]]:
        """Return the keys of each batch, from the first that is not done yet."""
        count, first = len(self._dataset), pass_spec.samples_done
        indices: Iterable[int] = range(first, count)
        if self._shuffle and not pass_spec.each_once:
            indices = shuffled_from(count, pass_spec.order_seed, first)
        return self._group(indices, pass_spec)

    def _batches_in(self, samples: int) -> int:
        return samples // self._batch_size if self._drop_last else -(-samples // self._batch_size)

    def _group(self, indices: Iterable[Any], pass_spec: PassSpec) -> Iterator[list[Any]]:
        rest = iter(indices)
        while batch := list(itertools.islice(rest, self._batch_size)):
            if len(batch) == self._batch_size or pass_spec.each_once or not self._drop_last:
                yield batch

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class SamplerOrder(Order):
    """Takes the order from the script's sampler or batch sampler, run under the pass's seed.

    A sampler may also keep state from pass to pass, such as a counter or a list that it shuffles in
    place. So the attributes that differ from their first values are part of the snapshot.
    """

    def __init__(self, dataset: Sized, sampler: Any, batch_size: int | None, drop_last: bool):
        """Take a sampler, or a batch sampler if `batch_size` is None."""
        super().__init__(dataset, batch_size or 1, False, drop_last)
        self._sampler, self._yields_batches = sampler, batch_size is None
        self._parts = _with_inner_samplers(sampler)
        self._attributes = [
            Attributes(part, lambda value: value is dataset) for part in self._parts
        ]
        self._before_pass = self._changed()

    def batch_count(self) -> int | None:
        try:
            return self._batches_in(len(self._sampler))
        except (TypeError, NotImplementedError):
            return None

    def batches(self, pass_spec: PassSpec) -> Iterator[list[Any]]:
        if pass_spec.each_once:
            return self._each_once(pass_spec)
        items = self._items_again(pass_spec) if pass_spec.resumed else self._new_items(pass_spec)
        if self._yields_batches:
            return map(_as_list, itertools.islice(items, pass_spec.batches_done, None))
        return self._group(itertools.islice(items, pass_spec.samples_done, None), pass_spec)

    def _each_once(self, pass_spec: PassSpec) -> Iterator[list[Any]]:
        """Return batches with each of the sampler's keys once, and leave its state alone."""
        if isinstance(self._sampler, _DRAWS_FROM_ALL):
            return super().batches(pass_spec)
        # A sampler with no length is endless if it gives far more items than there are samples.
        most = None if self._is_finite() else 2 * len(self._dataset) + _ENDLESS_BLOCK
        kept = self._changed()
        items = list(itertools.islice(self._run(replace(pass_spec, number=0)), most))
        self._set(kept)
        if len(items) == most:
            return super().batches(pass_spec)
        if not self._yields_batches:
            return self._group(_without_repeats(items), pass_spec)
        # The batches stay, as they may be cut to fit in memory; only repeats go.
        batch_of = {key: number for number, item in enumerate(items) for key in _as_list(item)}
        batches: list[list[Any]] = [[] for _ in items]
        for key, number in batch_of.items():
            batches[number].append(key)
        return filter(None, batches)

    def _new_items(self, pass_spec: PassSpec) -> Iterator[Any]:
        self._before_pass = self._changed()
        return self._run(pass_spec)

    def _items_again(self, pass_spec: PassSpec) -> Iterator[Any]:
        """Repeat a pass that has begun, from the state that the sampler had before it."""
        now = self._changed()
        self._set(self._before_pass)
        items = self._run(pass_spec)
        if self._is_finite():
            self._set(now)
        return items

    def _is_finite(self) -> bool:
        count = self.batch_count()
        return count is not None and count <= _LONGEST_LISTED

    def _run(self, pass_spec: PassSpec) -> Iterator[Any]:
        for number, part in enumerate(self._parts):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(pass_spec.number)
            for value in getattr(part, "__dict__", {}).values():
                if isinstance(value, GENERATORS):
                    reseed(value, pass_spec.order_seed + 0x4000_0000 + number)
        if self._is_finite():
            # All at once, so that the sampler's state does not depend on how far ahead we read.
            return iter(self._take(self._sampler, None, pass_spec.order_seed))
        return self._in_blocks(pass_spec.order_seed)

    def _in_blocks(self, seed: int) -> Iterator[Any]:
        rest = itertools.chain(self._sampler)
        for number in itertools.count():
            if not (items := self._take(rest, _ENDLESS_BLOCK, seed + (number << 20))):
                return
            yield from items

    def _take(self, items: Iterable[Any], count: int | None, seed: int) -> list[Any]:
        with READING.preserved():
            READING.seed(seed)
            taken = itertools.islice(items, count)
            # A batch sampler may yield the same list again and again.
            return list(map(_as_list if self._yields_batches else _as_key, taken))

    def _changed(self) -> list[dict[str, Any]]:
        return [attributes.changed() for attributes in self._attributes]

    def _set(self, changed: list[dict[str, Any]]) -> None:
        for attributes, then in zip(self._attributes, changed, strict=False):
            attributes.set(then)

    def state_dict(self) -> dict[str, Any]:
        return {SamplerState.BEFORE_PASS: self._before_pass, SamplerState.NOW: self._changed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before_pass = state.get(SamplerState.BEFORE_PASS, [])
        self._set(state.get(SamplerState.NOW, []))


def _with_inner_samplers(sampler: Any) -> list[Any]:
    parts = [sampler]
    for part in parts:  # It grows on the way.
        for name, value in getattr(part, "__dict__", {}).items():
            is_several = isinstance(value, list | tuple) and len(value) <= _MOST_INNER
            for item in value if is_several else [value]:
                is_named_so = name.endswith(("sampler", "samplers")) and item is not None
                is_new = not any(item is known for known in parts)
                if is_new and (is_named_so or isinstance(item, data.Sampler)):
                    parts.append(item)
    return parts


def _as_list(indices: Any) -> list[Any]:
    return list(map(_as_key, indices.tolist() if hasattr(indices, "tolist") else indices))


def _as_key(index: Any) -> Any:
    """Turn a tensor's element into a number, as tensors are never equal as keys."""
    return index.item() if isinstance(index, torch.Tensor) and index.ndim == 0 else index


def _without_repeats(keys: list[Any]) -> list[Any]:
    try:
        return sorted(set(keys))
    except TypeError:  # Each is a list of indices, for a data set that reads a batch at once.
        return keys


def shuffled(count: int, seed: int, start: int, stop: int) -> list[int]:
    """Return entries `start` to `stop` of the permutation of `range(count)` for this seed."""
    keys = _mix(numpy.arange(_ROUNDS, dtype=numpy.uint64) + _mix(_words([seed])))
    if count <= _LARGEST_SORTED:
        hashes = _mix(numpy.arange(count, dtype=numpy.uint64) + keys[0])
        smallest_first: list[int] = numpy.argsort(hashes, kind="stable")[start:stop].tolist()
        return smallest_first
    half = ((count - 1).bit_length() + 1) // 2
    values = _encipher(numpy.arange(start, min(stop, count), dtype=numpy.uint64), keys, half)
    # The cipher permutes a power of four. Going on from values past the end keeps it one-to-one.
    while (beyond := values >= count).any():
        values[beyond] = _encipher(values[beyond], keys, half)
    indices: list[int] = values.tolist()
    return indices


def shuffled_from(count: int, seed: int, first: int) -> Iterator[int]:
    """Iterate over that permutation from entry `first`, with one block of it in memory."""
    # A short block first, so that a resume is quick; then long ones, which cost less an entry.
    starts = itertools.chain([first], range(first + _FIRST_BLOCK, count, _BLOCK), [count])
    blocks = (shuffled(count, seed, *ends) for ends in itertools.pairwise(starts))
    return itertools.chain.from_iterable(blocks)


def _words(values: list[int]) -> Words:
    return numpy.array(values, dtype=numpy.uint64)


def _encipher(values: Words, keys: Words, half: int) -> Words:
    """Apply a Feistel network to numbers of twice `half` bits."""
    shift, mask = _words([half, (1 << half) - 1])
    left, right = values >> shift, values & mask
    for key in keys:
        mixed = _mix(right + key)
        mixed &= mask
        left ^= mixed
        left, right = right, left
    joined: Words = (left << shift) | right
    return joined


_SPLITMIX = tuple(_words([30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31]))


def _mix(values: Words) -> Words:
    """Apply the finaliser of SplitMix64, in place."""
    values ^= values >> _SPLITMIX[0]
    values *= _SPLITMIX[1]
    values ^= values >> _SPLITMIX[2]
    values *= _SPLITMIX[3]
    values ^= values >> _SPLITMIX[4]
    return values
