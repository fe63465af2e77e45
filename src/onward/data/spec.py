"""From the arguments of `run.loader`, or from an existing `DataLoader`, to a source."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch.utils import data

from onward.data import workers
from onward.data.batch import Source
from onward.data.collate import Collation
from onward.data.generators import HeldGenerators
from onward.data.indexed import IndexedSource
from onward.data.order import Order, SamplerOrder
from onward.data.shards import Shards, ShardSource
from onward.data.stream import StreamSource
from onward.errors import UsageError, announce, suggestion
from onward.tensors import torch_private

_CHOICE_OPTIONS = ("sampler", "batch_sampler", "collate_fn", "drop_last")
# The run's seed decides the order, and batches always arrive in it.
_OVERRULED_OPTIONS = ("generator", "in_order", "pin_memory_device")
_NEED_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


@dataclass(frozen=True)
class LoaderSpec:
    """The checked arguments of `run.loader`, from which a source is made."""

    dataset: Any
    batch_size: int | None = None
    shuffle: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    collate_fn: Callable[[Any], Any] | None = None
    drop_last: bool = False
    cost: Callable[[Any], float] | None = None
    worker_options: dict[str, Any] = field(default_factory=dict)
    seeds_named: bool = True  # see `Collation`

    @cached_property
    def collation(self) -> Collation:
        batched = self.batch_size is not None or self.batch_sampler is not None
        default: Any = data.default_collate if batched else data.default_convert
        if not self.collate_fn:
            return Collation(default, self.cost, batched, None, self.seeds_named)
        reader = self.dataset if self.is_indexed else ()
        generators = HeldGenerators("collate_fn", self.collate_fn, reader, self.seeds_named)
        return Collation(self.collate_fn, self.cost, batched, generators, self.seeds_named)

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def is_indexed(self) -> bool:
        dataset = self.dataset
        if isinstance(dataset, data.IterableDataset | str | bytes | os.PathLike):
            return False
        return hasattr(dataset, "__getitem__") and (hasattr(dataset, "__len__") or self.has_sampler)

    def source(self, alive: Callable[[], None] = lambda: None) -> Source:
        """Make the source. It calls `alive` in a long load or replay, which is no hang."""
        size, collation, options = int(self.batch_size or 1), self.collation, self.worker_options
        if isinstance(self.dataset, Shards):
            return ShardSource(
                self.dataset, size, self.shuffle, self.drop_last, collation, options, alive
            )
        if self.is_indexed:
            return IndexedSource(self.dataset, self._order(), collation, options)
        return StreamSource(self.dataset, size, self.drop_last, collation, options, alive)

    def _order(self) -> Order:
        if self.batch_sampler is not None:
            return SamplerOrder(self.dataset, self.batch_sampler, None, drop_last=False)
        if self.sampler is not None:
            return SamplerOrder(self.dataset, self.sampler, self.batch_size or 1, self.drop_last)
        return Order(self.dataset, self.batch_size or 1, self.shuffle, self.drop_last)


def make_spec(
    source: Any,
    batch_size: int | None,
    shuffle: bool,
    cost: Callable[[Any], float] | None,
    options: Mapping[str, Any],
) -> LoaderSpec:
    """Check the arguments of `run.loader`. They overrule those of a `DataLoader` in `source`."""
    known = (*_CHOICE_OPTIONS, *workers.OPTIONS, *_OVERRULED_OPTIONS)
    for name in options:
        if name not in known:
            raise UsageError(f"run.loader has no option {name!r}.{suggestion(name, known)}")
    chosen = {"dataset": source}
    if isinstance(source, data.DataLoader):
        chosen = _taken_over(source)
    if batch_size is not None:
        chosen["batch_size"] = batch_size
    if shuffle:
        chosen["shuffle"] = True
    chosen |= {name: value for name, value in options.items() if name not in _OVERRULED_OPTIONS}
    if type(chosen.get("sampler")) is data.DistributedSampler:  # Lanes share the batch out instead.
        chosen["shuffle"] = chosen.pop("sampler").shuffle
    worker_options = {name: chosen.pop(name) for name in workers.OPTIONS if name in chosen}
    if not worker_options.get("num_workers"):
        worker_options = {k: v for k, v in worker_options.items() if k not in _NEED_WORKERS}
    spec = LoaderSpec(**chosen, cost=cost, worker_options=worker_options)
    _check(spec)
    return spec


def _taken_over(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """Return the arguments of `LoaderSpec` and of the workers that repeat a `DataLoader`."""
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        announce(
            f"{type(loader).__name__} has its own __iter__, which run.loader does not call: "
            "only its data set, sampler and settings are taken over"
        )
    chosen = {name: getattr(loader, name) for name in ("dataset", "collate_fn", *workers.OPTIONS)}
    if loader.collate_fn in (data.default_collate, data.default_convert):
        del chosen["collate_fn"]  # Which of them applies depends on the final batch_size.
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**chosen, "batch_sampler": loader.batch_sampler}
    chosen |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, data.IterableDataset):
        return chosen
    if getattr(sampler, "data_source", None) is loader.dataset:
        if type(sampler) is data.SequentialSampler:
            return chosen
        if type(sampler) is data.RandomSampler and not (
            sampler.replacement or torch_private.requested_samples(sampler)
        ):
            return {**chosen, "shuffle": True}
    return {**chosen, "sampler": sampler}


def _check_source(spec: LoaderSpec) -> None:
    source, kind = spec.dataset, type(spec.dataset).__name__
    if spec.is_indexed:
        return
    if isinstance(source, str | bytes) or not isinstance(source, Iterable | Shards):
        raise UsageError(
            f"run.loader was given a {kind}; expected a data set with __getitem__ and __len__, "
            "an iterable, onward.Shards or a DataLoader."
        )
    if spec.has_sampler:
        raise UsageError(f"A {kind} is not read by index, so it takes no sampler. Leave it out.")
    if spec.shuffle and not isinstance(source, Shards):
        raise UsageError(
            f"A {kind} gives its samples in its own order, so shuffle=True cannot apply. "
            "Shuffle within the stream, or use onward.Shards."
        )


def _check(spec: LoaderSpec) -> None:
    _check_source(spec)
    count = spec.worker_options.get("num_workers") or 0
    if not hasattr(count, "__index__") or count < 0:
        raise UsageError(f"num_workers is {count!r}; expected a whole number from 0 up.")
    size = spec.batch_size
    if size is not None and (isinstance(size, bool) or not hasattr(size, "__index__") or size < 1):
        raise UsageError(f"batch_size is {size!r}; expected a whole number from 1 up.")
    if spec.sampler is not None and spec.shuffle:
        raise UsageError("run.loader has both a sampler and shuffle=True. Leave one out.")
    others = size is not None or spec.shuffle or spec.sampler is not None or spec.drop_last
    if spec.batch_sampler is not None and others:
        raise UsageError(
            "A batch_sampler decides the batches alone. "
            "Leave out batch_size, shuffle, sampler and drop_last."
        )
