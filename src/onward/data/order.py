"""Which samples make up each batch of a pass, as a function of the pass's seed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from onward.data.attributes import Attributes
from onward.data.batch import Visit
from onward.data.permutation import shuffled_from
from onward.frameworks.seeds import GENERATORS, HOST, reseed

_STRETCH = 4096  # an endless sampler's items that are worked out at once
_MOST_INNER = 256  # A longer list holds indices, not samplers.
_LONGEST_LISTED = 10_000_000  # Beyond this, a sampler is taken to be endless.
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
            indices = shuffled_from(count, visit.order_seed, first)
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

    def batches(self, visit: Visit) -> Iterator[list[Any]]:
        if visit.each_once:
            return self._each_once(visit)
        items = self._items_again(visit) if visit.resumed else self._new_items(visit)
        if self._yields_batches:
            return map(_as_list, itertools.islice(items, visit.batches_done, None))
        return self._group(itertools.islice(items, visit.samples_done, None), visit)

    def _each_once(self, visit: Visit) -> Iterator[list[Any]]:
        if isinstance(self._sampler, _DRAWS_FROM_ALL):
            return super().batches(visit)
        # A sampler with no length is endless if it gives far more items than there are samples.
        most = None if self._is_finite() else 2 * len(self._dataset) + _STRETCH
        kept = self._changed()
        items = list(itertools.islice(self._run(replace(visit, number=0)), most))
        self._set(kept)
        if len(items) == most:
            return super().batches(visit)
        if not self._yields_batches:
            return self._group(_without_repeats(items), visit)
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
            return list(map(_as_list if self._yields_batches else _as_key, taken))

    def _changed(self) -> list[dict[str, Any]]:
        return [attributes.changed() for attributes in self._attributes]

    def _set(self, changed: list[dict[str, Any]]) -> None:
        for attributes, then in zip(self._attributes, changed, strict=False):
            attributes.set(then)

    def state_dict(self) -> dict[str, Any]:
        return {"before_pass": self._before_pass, "now": self._changed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before_pass = state.get("before_pass", [])
        self._set(state.get("now", []))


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
    """A tensor's elements are tensors, which are never equal as keys and slow to send."""
    return index.item() if isinstance(index, torch.Tensor) and index.ndim == 0 else index


def _without_repeats(keys: list[Any]) -> list[Any]:
    try:
        return sorted(set(keys))
    except TypeError:  # Each is a list of indices, for a data set that reads a batch at once.
        return keys
