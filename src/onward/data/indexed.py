"""The source for a data set that is read by index.

`IndexedSource` turns a pass's order into requests, and a `Fetcher` answers each with a batch, in
this process or in a loader worker. Each lane is read under its own seed, so both give the same.
"""

import os
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from onward.data.batch import (
    KNOWN_UNREADABLE,
    Batch,
    DataSetError,
    Lane,
    PassSpec,
    Unread,
    cut_into_lanes,
)
from onward.data.collate import Collation, can_gather, gather
from onward.data.generators import HeldGenerators
from onward.data.kept import digest_of
from onward.data.order import Order
from onward.data.reach import Reach
from onward.data.room import Room
from onward.data.watch import Changes, StepWatch
from onward.data.workers import Workers, is_death_of_worker
from onward.errors import announce, describe
from onward.tensors import openmp, torch_private
from onward.tensors.memory import is_out_of_memory
from onward.tensors.seeds import READING

T = TypeVar("T")

# A sample counts as unreadable once it has failed again after each of these pauses.
PAUSES = (0.01, 0.1)


@dataclass(slots=True)
class BatchRequest:
    """Says all that a `Fetcher` needs to read one batch."""

    number: int
    keys: list[Any]
    seeds: Sequence[int]  # by lane, for batch 0
    own_lanes: Container[int]
    last: bool
    unreadable: Sequence[int]  # places to leave out unread


class IndexedSource:
    """Reads the batches that an `Order` names.

    A resume reads no earlier sample, and needs no state but that of the script's own sampler.
    """

    def __init__(
        self, dataset: Any, order: Order, collation: Collation, options: Mapping[str, Any]
    ) -> None:
        self._dataset = dataset
        self._order = order
        self._fetcher = Fetcher(dataset, collation)
        needs_torch = options.get("num_workers") or options.get("pin_memory")
        self._workers = Workers(self._fetcher, options) if needs_torch else None
        self._roots = {"dataset": dataset, "collate_fn": collation.collate}
        self._watch = StepWatch(self._roots) if options.get("num_workers") else None
        self._are_persistent = bool(options.get("persistent_workers"))
        self._since_workers_began: Changes | None = None

    def batch_count(self) -> int | None:
        return self._order.batch_count()

    def sample_count(self) -> int | None:
        return len(self._dataset) if hasattr(self._dataset, "__len__") else None

    def read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        self._fetcher.begin_pass(pass_spec)
        requests = _requests(self._order.batches(pass_spec), pass_spec)
        if not self._workers:
            return self._in_this_process(requests)
        batches = self._from_workers(self._workers, requests)
        return self._watch.over(batches, pass_spec) if self._watch else batches

    def _in_this_process(self, requests: Iterable[BatchRequest]) -> Generator[Batch, None, None]:
        fetch = self._fetcher.__getitem__
        for request in requests:
            batch = on_one_thread(fetch, request)
            if batch.unreadable:
                self._remember_failures(batch)
            yield batch

    def _from_workers(
        self, workers: Workers, requests: Iterable[BatchRequest]
    ) -> Generator[Batch, None, None]:
        if self._are_persistent:
            changes = self._since_workers_began
            if changes and (changes.run_attributes or changes.paths()):
                workers.close()  # Their copy of the data set is out of date.
            self._since_workers_began = Changes(self._roots)
        with closing(workers.read(requests)) as batches:
            for batch in batches:
                if batch.unreadable:
                    self._remember_failures(batch)
                yield batch

    def _remember_failures(self, batch: Batch) -> None:
        self._fetcher.failed_before.update(str(key) for _, key, _ in batch.unreadable)

    def samples_of(self, lane: Lane) -> list[Any]:
        samples = on_one_thread(self._fetcher.samples_of, lane)
        if self._watch:
            self._watch.excuse()  # Reading may have filled a cache.
        return samples

    def state_dict(self) -> dict[str, Any]:
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._order.load_state_dict(state)

    def close(self) -> None:
        if self._workers:
            self._workers.close()


def _requests(batches: Iterable[list[Any]], pass_spec: PassSpec) -> Iterator[BatchRequest]:
    """Yield a request for each list of keys, looking one ahead to tell which is the last."""
    seeds, own_lanes = pass_spec.sample_seeds, pass_spec.own_lanes
    rest = iter(batches)
    number, keys = pass_spec.batches_done, next(rest, None)
    while keys is not None:
        following = next(rest, None)
        unreadable = pass_spec.unreadable.get(number, ())
        yield BatchRequest(number, keys, seeds, own_lanes, following is None, unreadable)
        number, keys = number + 1, following


def on_one_thread(work: Callable[..., T], *arguments: object) -> T:
    """Call `work` as a loader worker would, since a sum depends on how many threads share it."""
    threads = torch.get_num_threads()
    # `torch.set_num_threads` is too slow for every batch, as it also empties kernel caches.
    if threads == 1 or not (set_threads := openmp.find_function("omp_set_num_threads")):
        return work(*arguments)
    set_threads(1)
    try:
        return work(*arguments)
    finally:
        set_threads(threads)


class _Unreadable(Exception):
    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


class Fetcher:
    """Reads and collates batches. To a `DataLoader` it is a data set, indexed by requests.

    A sample that raises is tried again after each of `PAUSES`, and then left out and listed in the
    batch. A lane whose samples do not fit in memory together is left `Unread`.
    """

    def __init__(self, dataset: Any, collation: Collation) -> None:
        self.dataset = dataset
        self._collation = collation
        self._gathers = can_gather(dataset, collation)
        self.failed_before: set[str] = set()  # Indices that get no second try, as that takes time.
        self._generators = HeldGenerators("dataset", dataset, with_named=collation.seeds_named)
        self._has_read = self._is_first_pass = False
        self._room = Room(collation.is_default)

    def begin_pass(self, pass_spec: PassSpec) -> None:
        """Look for generators again, as the script may have added or replaced some."""
        self._is_first_pass = pass_spec.training and pass_spec.number == 0
        self._generators.forget()
        self._collation.begin_pass()

    def __getitem__(self, request: BatchRequest) -> Batch:
        batch = Batch(request.number, len(request.keys), request.last)
        for number, places in enumerate(cut_into_lanes(len(request.keys), len(request.seeds))):
            if number not in request.own_lanes:
                continue
            keys = request.keys[places.start : places.stop]
            lane = Lane(number, request.seeds[number] + request.number, keys, places)
            for place in request.unreadable:
                if place in places:
                    _leave_out(lane.places.index(place), lane, batch, KNOWN_UNREADABLE)
            if self._gathers and lane.keys and (gathered := gather(self.dataset, lane.keys)):
                lane.data, lane.size = gathered, max(sum([t.nbytes for t in gathered]), 1)
                batch.lanes.append(lane)
                continue
            self._fill(lane, batch)
            if lane.keys:
                batch.lanes.append(lane)
        return batch

    def _fill(self, lane: Lane, batch: Batch) -> None:
        """Read and collate the lane, or else find its size and leave it to be read in pieces."""
        if (samples := self._samples_if_they_fit(lane, batch)) is None:
            count, size = len(lane.keys), self._size_one_by_one(lane, batch)
            # One sample may have been the cause, or a passing shortage.
            if len(lane.keys) < count or not self._room.is_tight():
                samples = self._samples_if_they_fit(lane, batch)
            if samples is None:
                lane.data, lane.size = Unread, max(size, 1)
                return
        if self._room.is_watching:
            self._room.end()
        if lane.keys:
            self._collation.fill(lane, samples)

    def _samples_if_they_fit(self, lane: Lane, batch: Batch) -> list[Any] | None:
        try:
            return self._readable_samples(lane, batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._room.is_watching = True
        return None

    def _size_one_by_one(self, lane: Lane, batch: Batch) -> float:
        """Add up the samples' costs, holding one at a time, and leave out the unreadable ones."""
        size = 0.0
        for place in list(lane.places):
            index = lane.places.index(place)
            single = lane.part([index], 0)
            samples = self._samples_if_they_fit(single, batch)
            if not single.keys:
                _remove(index, lane)
            elif samples is not None:
                size += sum(self._collation.costs(samples))
            elif not self._room.is_tight():  # Otherwise it gets another try, in its turn.
                _leave_out(index, lane, batch, "it does not fit in memory even alone")
            del samples
        return size

    def _readable_samples(self, lane: Lane, batch: Batch) -> list[Any]:
        """Read the lane, leaving out what keeps failing.

        Each try starts from the lane's seed, so that a passing fault leaves no trace.
        """
        failures: dict[int, int] = {}
        while True:
            try:
                return self.samples_of(lane)
            except _Unreadable as failure:
                place = lane.places[failure.index]
                failures[place] = failures.get(place, 0) + 1
                is_known = str(lane.keys[failure.index]) in self.failed_before
                if is_known or failures[place] > len(PAUSES):
                    _leave_out(failure.index, lane, batch, failure.cause)
                else:
                    time.sleep(PAUSES[failures[place] - 1])

    def samples_of(self, lane: Lane) -> list[Any]:
        """Read the lane's samples under its seed. The first that fails raises `_Unreadable`."""
        held = self._generators
        if held.searched_in != os.getpid():
            held.search()
        return self._read(lane) if self._has_read else self._read_first(lane)

    def _read_first(self, lane: Lane) -> list[Any]:
        """Read this process's first lane, and look at what that does to the data set."""
        worker = get_worker_info()
        is_examined = worker and worker.id == lane.number == 0 and self._is_first_pass
        places = Reach({"dataset": self.dataset}).places if is_examined else {}
        numbers = {
            path: v for path, place in places.items() if type(v := place.get()) in (int, float)
        }
        samples, count = self._read(lane), len(self._generators.found)
        self._has_read = True
        self._generators.search()
        if len(self._generators.found) > count:  # It makes its generator when it first needs one.
            return self._read(lane)
        counters = {
            path: now for path, old in numbers.items() if (now := places[path].get()) is not old
        }
        if counters:  # If a second read differs, they are more than a cache's statistics.
            if digest_of(samples) != digest_of(self._read(lane)):
                announce(
                    f"reading a sample changes {next(iter(counters))}, and so the later samples. "
                    "That cannot be saved from loader workers, so a resume will not be exact. "
                    "Use num_workers=0."
                )
            for path, value in counters.items():
                places[path].set(value)
        return samples

    def _seeded(self, lane: Lane, read: Callable[[list[Any]], list[Any]]) -> list[Any]:
        READING.seed(lane.seed)
        if get_worker_info():  # Some data sets seed themselves from it.
            torch_private.patch_worker_info("seed", lane.seed)
        if not self._generators.found:
            return read(lane.keys)
        with self._generators.seeded(lane.seed):
            return read(lane.keys)

    def _read(self, lane: Lane) -> list[Any]:
        dataset = self.dataset
        if self._collation.batched and lane.keys and getattr(dataset, "__getitems__", None):
            is_known = self.failed_before and self.failed_before & set(map(str, lane.keys))
            for pause in () if is_known else (*PAUSES, 0):
                try:
                    return self._seeded(lane, dataset.__getitems__)
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    time.sleep(pause)
        return self._seeded(lane, self._one_by_one)

    def _one_by_one(self, keys: list[Any]) -> list[Any]:
        dataset, samples, room = self.dataset, [], self._room
        if is_watching := room.is_watching:
            room.begin()
        try:
            for key in keys:
                samples.append(dataset[key])
                if is_watching and not room.add(samples[-1]) and len(keys) > 1:
                    raise MemoryError("The samples of a batch do not fit in memory together.")
        except Exception as error:
            if is_death_of_worker(error) or is_out_of_memory(error):
                raise
            if isinstance(error, DataSetError):
                raise
            raise _Unreadable(len(samples), describe(error)) from error
        return samples


def _leave_out(index: int, lane: Lane, batch: Batch, cause: str) -> None:
    batch.unreadable.append((lane.places[index], lane.keys[index], cause))
    _remove(index, lane)


def _remove(index: int, lane: Lane) -> None:
    del lane.keys[index]
    lane.places = [*lane.places[:index], *lane.places[index + 1 :]]
