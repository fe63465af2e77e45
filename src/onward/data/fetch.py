"""Reading a batch's samples, in this process or in a loader worker, with the same result."""

import os
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from onward.data.attributes import own_generators
from onward.data.batch import Batch, Lane, cut_into_lanes
from onward.data.collation import Collation
from onward.data.kept import KNOWN_UNREADABLE
from onward.data.rows import can_gather, gather
from onward.data.workers import is_death_of_worker
from onward.errors import describe
from onward.frameworks.seeds import HOST, reseed

# A sample counts as unreadable once it has failed again after each of these pauses.
PAUSES = (0.01, 0.1)


@dataclass(slots=True)
class Task:
    number: int
    keys: list[Any]
    seeds: Sequence[int]  # by lane, for batch 0
    own_lanes: Container[int]
    last: bool
    unreadable: Sequence[int]  # places to leave out unread


class _Unreadable(Exception):
    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


class Fetcher:
    """A data set of batches, indexed by tasks, around the script's data set of samples."""

    def __init__(self, dataset: Any, collation: Collation) -> None:
        self.dataset = dataset
        self._collation = collation
        self._gathers = can_gather(dataset, collation)
        self.failed_before: set[str] = set()  # Indices that get no second try, as that takes time.
        self._generators: list[Any] = []
        self._searched_in: int | None = None  # a process; `worker_init_fn` may add a generator

    def __getitem__(self, task: Task) -> Batch:
        batch = Batch(task.number, len(task.keys), task.last)
        for number, places in enumerate(cut_into_lanes(len(task.keys), len(task.seeds))):
            if number not in task.own_lanes:
                continue
            keys = task.keys[places.start : places.stop]
            lane = Lane(number, task.seeds[number] + task.number, keys, places)
            for place in task.unreadable:
                if place in places:
                    _leave_out(lane.places.index(place), lane, batch, KNOWN_UNREADABLE)
            if self._gathers and lane.keys and (gathered := gather(self.dataset, lane.keys)):
                lane.data, lane.size = gathered, max(sum([t.nbytes for t in gathered]), 1)
                batch.lanes.append(lane)
                continue
            samples = self._readable_samples(lane, batch)
            if lane.keys:
                self._collation.fill(lane, samples)
                batch.lanes.append(lane)
        return batch

    def _readable_samples(self, lane: Lane, batch: Batch) -> list[Any]:
        """Each try starts from the lane's seed, so that a passing fault leaves no trace."""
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

    def _seed(self, lane: Lane) -> None:
        if self._searched_in != os.getpid():
            self._generators, self._searched_in = own_generators(self.dataset), os.getpid()
        HOST.seed(lane.seed)
        if worker := get_worker_info():  # Some data sets seed themselves from it.
            object.__setattr__(worker, "seed", lane.seed)
        for number, generator in enumerate(self._generators):
            reseed(generator, lane.seed + 0x4000_0000 + (number << 24))

    def samples_of(self, lane: Lane) -> list[Any]:
        dataset = self.dataset
        self._seed(lane)
        if self._collation.batched and lane.keys and getattr(dataset, "__getitems__", None):
            is_known = self.failed_before and self.failed_before & set(map(str, lane.keys))
            for pause in () if is_known else (*PAUSES, 0):
                try:
                    many: list[Any] = dataset.__getitems__(lane.keys)
                    return many
                except Exception:
                    time.sleep(pause)
                    self._seed(lane)
        samples = []
        try:
            for key in lane.keys:
                samples.append(dataset[key])
        except Exception as error:
            if is_death_of_worker(error):
                raise
            raise _Unreadable(len(samples), describe(error)) from error
        return samples


def _leave_out(index: int, lane: Lane, batch: Batch, cause: str) -> None:
    batch.unreadable.append((lane.places[index], lane.keys.pop(index), cause))
    lane.places = [*lane.places[:index], *lane.places[index + 1 :]]
