"""From the arguments of `run.loader`, or from an existing `DataLoader`, to a source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

from onward.data import workers
from onward.data.batch import Source
from onward.data.collation import Collation
from onward.data.indexed import IndexedSource
from onward.data.order import Order, SamplerOrder
from onward.errors import UsageError, announce, suggestion

_CHOICE_OPTIONS = ("sampler", "batch_sampler", "collate_fn", "drop_last")
# The run's seed decides the order, and batches always arrive in it.
_OVERRULED_OPTIONS = ("generator", "in_order", "pin_memory_device")
_NEED_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    batch_size: int | None = None
    shuffle: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    collate_fn: Callable[[Any], Any] | None = None
    drop_last: bool = False
    cost: Callable[[Any], float] | None = None
    worker_options: dict[str, Any] = field(default_factory=dict)

    @property
    def collation(self) -> Collation:
        batched = self.batch_size is not None or self.batch_sampler is not None
        default: Any = data.default_collate if batched else data.default_convert
        return Collation(self.collate_fn or default, self.cost, batched)

    def source(self) -> Source:
        if isinstance(self.dataset, data.IterableDataset) or not hasattr(
            self.dataset, "__getitem__"
        ):
            raise UsageError(
                f"run.loader was given a {type(self.dataset).__name__}; expected a data set that "
                "is read by index, or a DataLoader of one."
            )
        return IndexedSource(self.dataset, self._order(), self.collation, self.worker_options)

    def _order(self) -> Order:
        if self.batch_sampler is not None:
            return SamplerOrder(self.dataset, self.batch_sampler, None, drop_last=False)
        if self.sampler is not None:
            return SamplerOrder(self.dataset, self.sampler, self.batch_size or 1, self.drop_last)
        return Order(self.dataset, self.batch_size or 1, self.shuffle, self.drop_last)


def make_recipe(
    source: Any,
    batch_size: int | None,
    shuffle: bool,
    cost: Callable[[Any], float] | None,
    options: Mapping[str, Any],
) -> Recipe:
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
    worker_options = {name: chosen.pop(name) for name in workers.OPTIONS if name in chosen}
    if not worker_options.get("num_workers"):
        worker_options = {k: v for k, v in worker_options.items() if k not in _NEED_WORKERS}
    recipe = Recipe(**chosen, cost=cost, worker_options=worker_options)
    _check(recipe)
    return recipe


def _taken_over(loader: data.DataLoader[Any]) -> dict[str, Any]:
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        announce(
            f"{type(loader).__name__} has its own __iter__, which run.loader does not call: "
            "only its data set, sampler and settings are taken over"
        )
    chosen = {name: getattr(loader, name) for name in ("dataset", "collate_fn", *workers.OPTIONS)}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**chosen, "batch_sampler": loader.batch_sampler}
    chosen |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, data.IterableDataset):
        return chosen
    if type(sampler) is data.DistributedSampler:  # Lanes share the batch out instead.
        return {**chosen, "shuffle": sampler.shuffle}
    if getattr(sampler, "data_source", None) is loader.dataset:
        if type(sampler) is data.SequentialSampler:
            return chosen
        if type(sampler) is data.RandomSampler and not (
            sampler.replacement or sampler._num_samples
        ):
            return {**chosen, "shuffle": True}
    return {**chosen, "sampler": sampler}


def _check(recipe: Recipe) -> None:
    size = recipe.batch_size
    if size is not None and (isinstance(size, bool) or not hasattr(size, "__index__") or size < 1):
        raise UsageError(f"batch_size is {size!r}; expected a whole number from 1 up.")
    if recipe.sampler is not None and recipe.shuffle:
        raise UsageError("run.loader has both a sampler and shuffle=True. Leave one out.")
    others = size is not None or recipe.shuffle or recipe.sampler is not None or recipe.drop_last
    if recipe.batch_sampler is not None and others:
        raise UsageError(
            "A batch_sampler decides the batches alone. "
            "Leave out batch_size, shuffle, sampler and drop_last."
        )
