"""Makes the data of Keras's `fit` resumable, and leaves its order as it is.

Keras turns all data into a `tf.data.Dataset`, whose iterators cannot be saved. So a resumed fit
begins as many passes as there had been, and takes the used batches from the last one. For arrays
that costs next to nothing. A `PyDataset` is read by Onward, which skips by index.
"""

import collections
import contextlib
import itertools
import multiprocessing
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, ClassVar

import keras
import tensorflow as tf
import xxhash

from onward.adapters.patches import Patches
from onward.adapters.tensorflow import randomness
from onward.data.generators import named_generators, preserved, seed_by_path, state_of
from onward.data.reach import Reach
from onward.format import Label, Seed
from onward.loop.attempt import Attempt
from onward.protocol.status import Phase
from onward.tensors.seeds import HOST, stream


def open_feed(
    attempt: Attempt, kind: Callable[..., Any], given: Mapping[str, Any], is_eager: bool
) -> "Feed":
    """Make Keras's epoch iterator. That reads a few batches, which shows whether reading draws."""
    source = given["x"]
    is_indexed = isinstance(source, keras.utils.PyDataset)
    held = named_generators(Reach({"dataset": source})) if is_indexed else {}
    with HOST.preserved() if is_indexed else contextlib.nullcontext(), preserved(held.values()):
        before = _digest(held)
        epochs = kind(**given)
        draws = _digest(held) != before
    if is_indexed:
        return IndexedFeed(attempt, epochs, source, draws, is_eager)
    return Feed(attempt, epochs, source, draws)


def _digest(held: Mapping[str, Any]) -> int:
    states = [*HOST.get_state(), *map(state_of, held.values())]
    plain = [state.numpy() if hasattr(state, "numpy") else state for state in states]
    return xxhash.xxh3_64_intdigest(pickle.dumps(plain))


class Feed:
    """Follows one of Keras's epoch iterators, `epochs`, and brings it back to a saved place."""

    def __init__(self, attempt: Attempt, epochs: Any, source: Any, draws: bool) -> None:
        self.epochs, self.passes = epochs, 0
        self._attempt, self._source, self._draws = attempt, source, draws
        self._begun: Any = None  # the first pass, if `return_to` has begun it before Keras does
        self._taken = 0  # batches that `return_to` has taken from the pass that `skip` comes to

    def take_part(self, name: str, patches: Patches) -> None:
        """Follow the passes from now on."""
        patches.around(self.epochs, "_get_iterator", self._begin_pass)

    def _begin_pass(self, method: Callable[[], Any]) -> Any:
        self.passes += 1
        begun, self._begun = self._begun, None
        return method() if begun is None else begun

    def inexactness(self, is_read_once: bool) -> str | None:
        """Say why a resume would give other batches, if it would.

        With `is_read_once`, no earlier fit or validation can have read from the source.
        """
        if isinstance(self._source, tf.data.Dataset):
            is_endless = self._source.cardinality() == tf.data.INFINITE_CARDINALITY
            return randomness.in_pipeline(self._source, is_read_once and bool(is_endless))
        if self._draws or (isinstance(self._source, Iterator) and not is_read_once):
            return (
                f"the place in a {type(self._source).__name__} cannot be saved, and it may not "
                "give the same batches again. Make it a keras.utils.PyDataset."
            )
        return None

    def place(self) -> dict[str, Any]:
        """Return where the data stands. With `steps_per_epoch`, a pass may outlast an epoch."""
        return {
            "passes": self.passes,
            "is_open": self.epochs._current_iterator is not None,
            "_steps_seen": self.epochs._steps_seen,
            "_num_batches": self.epochs._num_batches,
        }

    def return_to(self, place: Mapping[str, Any], wants_first: bool) -> Any:
        """Go to a `place` at an epoch's top, and return the fit's first batch if it is wanted."""
        batches = first = None
        if wants_first:
            batches = iter(self.epochs._get_iterator())
            first, self._taken = next(batches), 1
        if place["passes"] < self.passes:
            self._begun = batches
        elif missing := place["passes"] - self.passes:
            randomness.count_passes(self._source, missing - int(place["is_open"]))
            batches = iter(self.epochs._get_iterator()) if place["is_open"] else None
            self._taken = 0
        if place["is_open"]:
            self.skip(batches, place["_steps_seen"])
        elif self._begun is None:
            self._taken = 0
        self._set_place(place, batches)
        return first

    def _set_place(self, place: Mapping[str, Any], batches: Any) -> None:
        self.passes = place["passes"]
        self.epochs._current_iterator = batches if place["is_open"] else None
        self.epochs._steps_seen = place["_steps_seen"]
        self.epochs._num_batches = place["_num_batches"]

    def skip(self, batches: Any, count: int) -> None:
        """Move a pass on by so many batches."""
        count, self._taken = max(count - self._taken, 0), 0
        for _ in itertools.islice(batches, count):
            self._attempt.status.alive(Phase.STARTUP)

    def settle(self) -> None:
        """Wait until no read has the script's generators, as the script's code is about to run."""


class IndexedFeed(Feed):
    """The same for a `PyDataset`, which it reads itself, in Keras's order.

    Each batch is read under a seed of its own. Threads share the generators with the script. So
    data that draws is read by one thread, one batch ahead, and only while TensorFlow computes.
    """

    _forked: ClassVar["IndexedFeed"]  # whose batches a worker process reads

    def __init__(
        self, attempt: Attempt, epochs: Any, source: Any, draws: bool, is_eager: bool
    ) -> None:
        super().__init__(attempt, epochs, source, draws)
        self._adapter, self._name = epochs.data_adapter, ""
        self._has_processes = source.use_multiprocessing and source.workers > 0
        self._has_threads = source.workers > 1 and not (self._has_processes or draws)
        self._is_serial = not (self._has_processes or self._has_threads)
        # An eager step may draw too.
        self._depth = int(not is_eager) if self._is_serial else source.max_queue_size
        self._pool: futures.Executor | None = None
        self._ahead: collections.deque[futures.Future[Any]] = collections.deque()
        self._held: dict[str, Any] = {}  # the data set's own generators
        self._number = 0  # of the pass's next batch
        self._shuffled_in: int | None = None  # the adapter's epoch, at the pass's first read
        self._seed = self._first_seed = 0  # of the fit, and of this epoch's batch 0
        self._has_read = False

    def take_part(self, name: str, patches: Patches) -> None:
        super().take_part(name, patches)
        is_training = name == Label.TRAINING_LOADER
        if is_training and self._is_serial and self._source.workers > 1:
            self._attempt.say(
                f"{type(self._source).__name__} draws random numbers, so one thread reads it, "
                "or a resume would not be exact. For more, give it use_multiprocessing=True."
            )
        # The script's own seed shows in its generators.
        self._name, self._seed = name, _digest({}) if is_training else 0
        options = tf.data.Options()
        options.autotune.enabled = False  # Or TensorFlow would read ahead too.
        signature = self._adapter._output_signature
        dataset = tf.data.Dataset.from_generator(self._batches, output_signature=signature)
        patches.set(self.epochs, "_distributed_dataset", dataset.with_options(options))
        patches.set(self._adapter, "enqueuer", None)
        patches.before(self._adapter, "on_epoch_end", self._stop_reading)
        patches.callback(self._stop_reading)

    def _begin_pass(self, method: Callable[[], Any]) -> Any:
        self._drop_ahead()
        self._number, self._shuffled_in = 0, None
        return super()._begin_pass(method)

    def inexactness(self, is_read_once: bool) -> str | None:
        return None

    def place(self) -> dict[str, Any]:
        own = {"seed": self._seed, "number": self._number, "shuffled_in": self._shuffled_in}
        return super().place() | own | {"_epoch": self._adapter._epoch}

    def return_to(self, place: Mapping[str, Any], wants_first: bool) -> Any:
        first = next(iter(self.epochs._get_iterator())) if wants_first else None
        self._stop_reading()
        self._set_place(place, iter(self.epochs._get_iterator()))
        self._seed, self._number = place["seed"], place["number"]
        self._shuffled_in, self._adapter._epoch = place["shuffled_in"], place["_epoch"]
        return first

    def skip(self, batches: Any, count: int) -> None:
        self._drop_ahead()
        self._settle_order()
        self._number += count

    def settle(self) -> None:
        if self._is_serial:
            futures.wait(self._ahead)

    def _settle_order(self) -> int:
        if self._shuffled_in is None:
            self._shuffled_in = self._adapter._epoch
        return self._shuffled_in

    def _batches(self) -> Iterator[Any]:
        """Yield the batches of a pass. TensorFlow calls this, while the script's thread waits."""
        count, epoch = self._source.num_batches, self._settle_order()
        order: Any = range(sys.maxsize if count is None else count)
        if self._adapter.shuffle and count is not None:
            order = list(order)
            random.Random(epoch).shuffle(order)
        while self._number < len(order):
            self._read_ahead(order, 1)
            batch = self._ahead.popleft().result()
            self._number += 1
            if self._has_read or not self._is_serial:  # The first step draws to build the model.
                self._read_ahead(order, self._depth)
            self._has_read = True
            yield self._adapter._standardize_batch(batch)

    def _read_ahead(self, order: Sequence[int], depth: int) -> None:
        pool = self._pool = self._pool or self._start_reading()
        read = _read_in_fork if self._has_processes else self.read
        for number in range(self._number + len(self._ahead), min(self._number + depth, len(order))):
            self._ahead.append(pool.submit(read, order[number], self._first_seed + number))

    def _start_reading(self) -> futures.Executor:
        """Start the readers for one epoch, as the data set may change between two."""
        attempt, workers = self._attempt, self._source.workers
        epoch = self._adapter._epoch if self._name == Label.TRAINING_LOADER else 0
        self._first_seed = stream(
            attempt.settings.seed, Seed.SAMPLES, self._name, self._seed, epoch
        )
        self._held = named_generators(Reach({"dataset": self._source}))
        if self._has_processes:
            IndexedFeed._forked = self
            return futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
        return futures.ThreadPoolExecutor(workers if self._has_threads else 1)

    def read(self, index: int, seed: int) -> Any:
        """Read one batch, and leave the generators as they were."""
        if self._has_threads:
            return self._source[index]
        with HOST.preserved(), preserved(self._held.values()):
            HOST.seed(seed)
            seed_by_path(self._held, seed)
            return self._source[index]

    def _drop_ahead(self) -> None:
        futures.wait([read for read in self._ahead if not read.cancel()])
        self._ahead.clear()

    def _stop_reading(self) -> None:
        self._drop_ahead()
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _read_in_fork(index: int, seed: int) -> Any:
    return IndexedFeed._forked.read(index, seed)
