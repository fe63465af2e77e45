"""One loaded shard, and the batches and parts of batches that it gives to a pass."""

import itertools
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from onward.data.batch import Batch, Lane, PassSpec
from onward.data.collate import Collation
from onward.data.indexed import PAUSES, BatchRequest, Fetcher, on_one_thread
from onward.data.kept import READ_SEED, KeptSamples
from onward.data.order import shuffled_from
from onward.data.workers import Workers
from onward.errors import OnwardError, UsageError, describe
from onward.tensors.seeds import READING


@dataclass(frozen=True)
class ShardSpec:
    """Says what a pass wants from one shard."""

    path: Any
    load: Callable[[Any], Any]
    seed: int
    shuffle: bool
    pass_spec: PassSpec
    batch_size: int
    collation: Collation
    start: int = 0  # how many samples the pass's earlier shards hold

    def keys(self, indices: Iterable[int]) -> list[Any]:
        """Name samples for the user, by the shard's path and their indices in it."""
        name = str(self.path)
        return [f"{name}[{index}]" for index in indices]


@dataclass(frozen=True)
class PartialBatch:
    """A shard's share of a batch that crosses its border."""

    number: int  # the batch's
    keys: list[Any]
    places: list[int]  # in the batch, of the samples that could be read
    kept: KeptSamples
    failures: dict[int, str]


class Shard:
    """Holds one shard's samples. Making it loads them, and tries again if that fails."""

    def __init__(self, spec: ShardSpec, before_each_try: Callable[[], None] = lambda: None) -> None:
        self._spec = spec
        self._samples = on_one_thread(_load, spec, before_each_try)
        self._fetcher = Fetcher(self._samples, spec.collation)
        self.length = len(self._samples)

    @classmethod
    def seeded(cls, spec: ShardSpec) -> Self:
        """Load under the shard's own seed. No other thread may use the generators meanwhile."""
        return cls(spec, partial(READING.seed, spec.seed))

    def weak_samples(self) -> Callable[[], Any] | None:
        """Return a weak reference to the samples, if their type allows one."""
        try:
            return weakref.ref(self._samples)
        except TypeError:  # a plain list
            return None

    def read(self, options: Mapping[str, Any]) -> Generator[Batch | PartialBatch, None, None]:
        """Yield the end of an earlier shard's batch, whole batches, and the start of one."""
        spec, pass_spec, size = self._spec, self._spec.pass_spec, self._spec.batch_size
        used = min(max(pass_spec.samples_done - spec.start, 0), self.length)
        indices: Iterator[int] = iter(range(used, self.length))
        if spec.shuffle:
            indices = shuffled_from(self.length, spec.seed, used)
        batches, place = divmod(max(spec.start - pass_spec.samples_done, 0), size)
        number, left = pass_spec.batches_done + batches, self.length - used
        if place and (head := list(itertools.islice(indices, size - place))):
            yield self._part(number, place, head)
            number, left = number + 1, left - len(head)
        whole = range(number, number + left // size)
        yield from self._fetch((self._request(n, indices) for n in whole), options if whole else {})
        if tail := list(indices):
            yield self._part(whole.stop, 0, tail)

    def _request(self, number: int, indices: Iterator[int]) -> BatchRequest:
        pass_spec = self._spec.pass_spec
        keys = list(itertools.islice(indices, self._spec.batch_size))
        unreadable = pass_spec.unreadable.get(number, ())
        return BatchRequest(
            number, keys, pass_spec.sample_seeds, pass_spec.own_lanes, False, unreadable
        )

    def _fetch(
        self, requests: Iterable[BatchRequest], options: Mapping[str, Any]
    ) -> Iterator[Batch]:
        if options.get("num_workers"):
            return Workers(self._fetcher, options).read(requests)
        return (on_one_thread(self._fetcher.__getitem__, request) for request in requests)

    def _part(self, number: int, first: int, indices: list[int]) -> PartialBatch:
        """Read a partial batch as one lane, as the batch's size and lanes are not known yet."""
        pass_spec = self._spec.pass_spec
        seeds = [pass_spec.sample_seeds[0] + READ_SEED + (first << 16)]
        known = [place - first for place in pass_spec.unreadable.get(number, ())]
        fetcher = Fetcher(
            self._samples, Collation(list, None, True, None, self._spec.collation.seeds_named)
        )
        request = BatchRequest(number, indices, seeds, [0], False, known)
        batch = on_one_thread(fetcher.__getitem__, request)
        if not all(lane.has_data for lane in batch.lanes):
            raise MemoryError("The samples of a batch between two shards do not fit in memory.")
        samples = {
            first + place: sample
            for lane in batch.lanes
            for place, sample in zip(lane.places, lane.data, strict=True)
        }
        failures = {first + place: cause for place, _, cause in batch.unreadable}
        return PartialBatch(
            number, self._spec.keys(indices), [*samples], KeptSamples(samples).pack(), failures
        )

    def samples_of(self, lane: Lane) -> list[Any]:
        return on_one_thread(self._fetcher.samples_of, lane)


def _load(spec: ShardSpec, before_each_try: Callable[[], None]) -> Any:
    for pause in (*PAUSES, None):
        before_each_try()
        try:
            samples = spec.load(spec.path)
            break
        except Exception as error:
            if pause is None:
                raise OnwardError(
                    f"The shard {spec.path} cannot be loaded: {describe(error)}. "
                    "Mend the file or the load function, and resume the run."
                ) from error
        time.sleep(pause)
    is_sequence = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
    if not is_sequence or isinstance(samples, Mapping):
        raise UsageError(
            f"load returned a {type(samples).__name__} for the shard {spec.path}; expected a "
            "sequence of samples, such as a list, a tensor or a data set with a length."
        )
    return samples
