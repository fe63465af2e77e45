"""One loaded shard, and the batches and parts of batches that it gives to a pass."""

import itertools
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from onward.data.batch import Batch, Lane, PassSpec
from onward.data.collate import READ_SEED, Collation, Kept
from onward.data.indexed import PAUSES, Fetcher, Task
from onward.data.order import shuffled_from
from onward.data.workers import Workers
from onward.errors import OnwardError, UsageError, describe
from onward.tensors.openmp import on_one_thread
from onward.tensors.seeds import HOST


@dataclass(frozen=True)
class Plan:
    """What a pass wants from one shard."""

    path: Any
    load: Callable[[Any], Any]
    seed: int
    shuffle: bool
    pass_spec: PassSpec
    batch_size: int
    collation: Collation
    start: int = 0  # how many samples the pass's earlier shards hold

    def keys(self, indices: Iterable[int]) -> list[Any]:
        name = str(self.path)
        return [f"{name}[{index}]" for index in indices]


@dataclass(frozen=True)
class Part:
    """A shard's share of a batch that crosses its border."""

    number: int  # the batch's
    keys: list[Any]
    places: list[int]  # in the batch, of the samples that could be read
    kept: Kept
    failures: dict[int, str]


class Shard:
    def __init__(self, plan: Plan, before_each_try: Callable[[], None] = lambda: None) -> None:
        self._plan = plan
        self._samples = on_one_thread(partial(_load, plan, before_each_try))
        self._fetcher = Fetcher(self._samples, plan.collation)
        self.length = len(self._samples)

    @classmethod
    def seeded(cls, plan: Plan) -> Self:
        """Loaded under the shard's own seed, which only a thread that has the generators can do."""
        return cls(plan, partial(HOST.seed, plan.seed))

    def weak_samples(self) -> Callable[[], Any] | None:
        try:
            return weakref.ref(self._samples)
        except TypeError:  # a plain list
            return None

    def read(self, options: Mapping[str, Any]) -> Generator[Batch | Part, None, None]:
        """The end of a batch that an earlier shard began, whole batches, and the start of one."""
        plan, pass_spec, size = self._plan, self._plan.pass_spec, self._plan.batch_size
        used = min(max(pass_spec.samples_done - plan.start, 0), self.length)
        indices: Iterator[int] = iter(range(used, self.length))
        if plan.shuffle:
            indices = shuffled_from(self.length, plan.seed, used)
        batches, place = divmod(max(plan.start - pass_spec.samples_done, 0), size)
        number, left = pass_spec.batches_done + batches, self.length - used
        if place and (head := list(itertools.islice(indices, size - place))):
            yield self._part(number, place, head)
            number, left = number + 1, left - len(head)
        whole = range(number, number + left // size)
        yield from self._fetch((self._task(n, indices) for n in whole), options if whole else {})
        if tail := list(indices):
            yield self._part(whole.stop, 0, tail)

    def _task(self, number: int, indices: Iterator[int]) -> Task:
        pass_spec, keys = (
            self._plan.pass_spec,
            list(itertools.islice(indices, self._plan.batch_size)),
        )
        unreadable = pass_spec.unreadable.get(number, ())
        return Task(number, keys, pass_spec.sample_seeds, pass_spec.own_lanes, False, unreadable)

    def _fetch(self, tasks: Iterable[Task], options: Mapping[str, Any]) -> Iterator[Batch]:
        if options.get("num_workers"):
            return Workers(self._fetcher, options).read(tasks)
        return (on_one_thread(partial(self._fetcher.__getitem__, task)) for task in tasks)

    def _part(self, number: int, first: int, indices: list[int]) -> Part:
        """Read as one lane, because the batch's size, and so its lanes, are not known yet."""
        pass_spec = self._plan.pass_spec
        seeds = [pass_spec.sample_seeds[0] + READ_SEED + (first << 16)]
        known = [place - first for place in pass_spec.unreadable.get(number, ())]
        fetcher = Fetcher(self._samples, Collation(list, None, batched=True))
        task = Task(number, indices, seeds, [0], False, known)
        batch = on_one_thread(partial(fetcher.__getitem__, task))
        samples = {
            first + place: sample
            for lane in batch.lanes
            for place, sample in zip(lane.places, lane.data, strict=True)
        }
        failures = {first + place: cause for place, _, cause in batch.unreadable}
        return Part(number, self._plan.keys(indices), [*samples], Kept(samples).pack(), failures)

    def samples_of(self, lane: Lane) -> list[Any]:
        return on_one_thread(partial(self._fetcher.samples_of, lane))


def _load(plan: Plan, before_each_try: Callable[[], None]) -> Any:
    for pause in (*PAUSES, None):
        before_each_try()
        try:
            samples = plan.load(plan.path)
            break
        except Exception as error:
            if pause is None:
                raise OnwardError(
                    f"The shard {plan.path} cannot be loaded: {describe(error)}. "
                    "Mend the file or the load function, and resume the run."
                ) from error
        time.sleep(pause)
    is_sequence = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
    if not is_sequence or isinstance(samples, Mapping):
        raise UsageError(
            f"load returned a {type(samples).__name__} for the shard {plan.path}; expected a "
            "sequence of samples, such as a list, a tensor or a data set with a length."
        )
    return samples
