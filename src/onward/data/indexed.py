"""The source for a data set that is read by index."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from onward.data.batch import Batch, Lane, Visit
from onward.data.collation import Collation
from onward.data.fetch import Fetcher, Task
from onward.data.order import Order
from onward.data.workers import Workers
from onward.frameworks.openmp import on_one_thread


class IndexedSource:
    def __init__(
        self, dataset: Any, order: Order, collation: Collation, options: Mapping[str, Any]
    ) -> None:
        self._dataset = dataset
        self._order = order
        self._fetcher = Fetcher(dataset, collation)
        needs_torch = options.get("num_workers") or options.get("pin_memory")
        self._workers = Workers(self._fetcher, options) if needs_torch else None

    def batch_count(self) -> int | None:
        return self._order.batch_count()

    def sample_count(self) -> int | None:
        return len(self._dataset) if hasattr(self._dataset, "__len__") else None

    def read(self, visit: Visit) -> Generator[Batch, None, None]:
        tasks = _tasks(self._order.batches(visit), visit)
        if self._workers:
            return self._noted(self._workers.read(tasks))
        return self._noted(on_one_thread(partial(self._fetcher.__getitem__, t)) for t in tasks)

    def _noted(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        with closing(batches):
            for batch in batches:
                if batch.unreadable:
                    self._fetcher.failed_before.update(str(key) for _, key, _ in batch.unreadable)
                yield batch

    def samples_of(self, lane: Lane) -> list[Any]:
        return on_one_thread(partial(self._fetcher.samples_of, lane))

    def state_dict(self) -> dict[str, Any]:
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._order.load_state_dict(state)

    def close(self) -> None:
        if self._workers:
            self._workers.close()


def _tasks(batches: Iterable[list[Any]], visit: Visit) -> Iterator[Task]:
    rest = iter(batches)
    number, keys = visit.batches_done, next(rest, None)
    while keys is not None:
        following = next(rest, None)
        unreadable = visit.unreadable.get(number, ())
        yield Task(number, keys, visit.sample_seeds, visit.own_lanes, following is None, unreadable)
        number, keys = number + 1, following
