"""Which samples make up each batch of a pass, as a function of the pass's seed."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch.utils import data

from onward.data.batch import Visit
from onward.data.permutation import shuffled
from onward.frameworks.seeds import GENERATORS, HOST, reseed

_STRETCH = 4096  # samples, or a sampler's items, that are worked out at once
_LONGEST_LISTED = 10_000_000  # Beyond this, a sampler is taken to be endless.
_PLAIN = (bool, int, float, str, list, numpy.ndarray, torch.Tensor)
_DRAWS_FROM_ALL = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


class Order:
    """A data set's own order, or a shuffle of it."""

    def __init__(self, dataset: Sized, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        self._dataset = dataset
        self._batch_size, self._shuffle, self._drop_last = batch_size, shuffle, drop_last

    def batch_count(self) -> int | None:
        return self._batches_in(len(self._dataset))

    def batches(self, visit: Visit) -> Iterator[list[Any]]:
        count, first = len(self._dataset), visit.samples_done
        indices: Iterable[int] = range(first, count)
        if self._shuffle and not visit.each_once:
            indices = itertools.chain.from_iterable(
                shuffled(count, visit.order_seed, start, start + _STRETCH)
                for start in range(first, count, _STRETCH)
            )
        return self._group(indices, visit)

    def _batches_in(self, samples: int) -> int:
        return samples // self._batch_size if self._drop_last else -(-samples // self._batch_size)

    def _group(self, indices: Iterable[Any], visit: Visit) -> Iterator[list[Any]]:
        rest = iter(indices)
        while batch := list(itertools.islice(rest, self._batch_size)):
            if len(batch) == self._batch_size or visit.each_once or not self._drop_last:
                yield batch

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class SamplerOrder(Order):
    """The order of the script's own sampler or batch sampler, run under the pass's seed.

    A sampler may also keep state from pass to pass, such as a counter or a list that it shuffles
    in place. So the attributes that differ from their first values are part of the snapshot.
    """

    def __init__(self, dataset: Sized, sampler: Any, batch_size: int | None, drop_last: bool):
        """`batch_size` is None for a batch sampler."""
        super().__init__(dataset, batch_size or 1, False, drop_last)
        self._sampler, self._yields_batches = sampler, batch_size is None
        self._parts = list(_with_inner_samplers(sampler))
        self._first = [_plain_attributes(part) for part in self._parts]
        self._before_pass = self._changed()

    def batch_count(self) -> int | None:
        try:
            return self._batches_in(len(self._sampler))
        except (TypeError, NotImplementedError):
            return None

    def batches(self, visit: Visit) -> Iterator[list[Any]]:
        if visit.each_once:
            return self._each_once(visit)
        items = self._items_again(visit) if visit.resumed else self._new_items(visit)
        if self._yields_batches:
            return map(_as_list, itertools.islice(items, visit.batches_done, None))
        return self._group(itertools.islice(items, visit.samples_done, None), visit)

    def _each_once(self, visit: Visit) -> Iterator[list[Any]]:
        if isinstance(self._sampler, _DRAWS_FROM_ALL) or not self._is_finite():
            return super().batches(visit)
        kept = self._changed()
        items = list(self._run(replace(visit, number=0)))
        self._set(kept)
        if not self._yields_batches:
            return self._group(sorted(set(_as_list(items))), visit)
        # The batches stay, as they may be cut to fit in memory; only repeats go.
        home = {key: number for number, item in enumerate(items) for key in _as_list(item)}
        batches: list[list[Any]] = [[] for _ in items]
        for key, number in home.items():
            batches[number].append(key)
        return filter(None, batches)

    def _new_items(self, visit: Visit) -> Iterator[Any]:
        self._before_pass = self._changed()
        return self._run(visit)

    def _items_again(self, visit: Visit) -> Iterator[Any]:
        now = self._changed()
        self._set(self._before_pass)
        items = self._run(visit)
        if self._is_finite():
            self._set(now)
        return items

    def _is_finite(self) -> bool:
        count = self.batch_count()
        return count is not None and count <= _LONGEST_LISTED

    def _run(self, visit: Visit) -> Iterator[Any]:
        for number, part in enumerate(self._parts):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(visit.number)
            for value in getattr(part, "__dict__", {}).values():
                if isinstance(value, GENERATORS):
                    reseed(value, visit.order_seed + 0x4000_0000 + number)
        if self._is_finite():
            # All at once, so that the sampler's state does not depend on how far ahead we read.
            return iter(self._take(self._sampler, None, visit.order_seed))
        return self._in_stretches(visit.order_seed)

    def _in_stretches(self, seed: int) -> Iterator[Any]:
        rest = itertools.chain(self._sampler)
        for number in itertools.count():
            if not (items := self._take(rest, _STRETCH, seed + (number << 20))):
                return
            yield from items

    def _take(self, items: Iterable[Any], count: int | None, seed: int) -> list[Any]:
        with HOST.preserved():
            HOST.seed(seed)
            taken = itertools.islice(items, count)
            # A batch sampler may yield the same list again and again.
            return list(map(_as_list, taken) if self._yields_batches else taken)

    def _changed(self) -> list[dict[str, Any]]:
        return [
            {
                name: copy.deepcopy(value)
                for name, value in getattr(part, "__dict__", {}).items()
                if isinstance(value, _PLAIN) and not _equal(value, first.get(name))
            }
            for part, first in zip(self._parts, self._first, strict=True)
        ]

    def _set(self, changed: list[dict[str, Any]]) -> None:
        for part, first, now, then in zip(
            self._parts, self._first, self._changed(), changed, strict=False
        ):
            for name in now.keys() - then.keys() - first.keys():
                delattr(part, name)
            for name, value in ({n: first[n] for n in now if n in first} | then).items():
                setattr(part, name, copy.deepcopy(value))

    def state_dict(self) -> dict[str, Any]:
        return {"before_pass": self._before_pass, "now": self._changed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before_pass = state.get("before_pass", [])
        self._set(state.get("now", []))


def _with_inner_samplers(sampler: Any) -> Iterator[Any]:
    yield sampler
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, data.Sampler) or (name.endswith("sampler") and value is not None):
            yield from _with_inner_samplers(value)


def _plain_attributes(part: object) -> dict[str, Any]:
    """Copies of the attributes. A list that serves as the data set is copied only on top."""
    return {
        name: _copied(value)
        for name, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, _PLAIN)
    }


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [list(item) if type(item) is list else item for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _equal(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    if isinstance(value, torch.Tensor):
        return value.dtype == other.dtype and torch.equal(value, other)
    if isinstance(value, numpy.ndarray):
        return numpy.array_equal(value, other)
    try:
        return bool(value == other)
    except (ValueError, RuntimeError):  # a list of arrays that are no longer the same objects
        return False


def _as_list(indices: Any) -> list[Any]:
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)
