"""Makes the loaders of another library's trainer resumable, and leaves their order as it is.

The trainer keeps its own `DataLoader`, with its sampler and its workers. What a pass draws when it
begins, such as its shuffle, it draws from the script's generators as it would without Onward; their
states at that moment are saved. A resumed pass is begun from those states again and *replayed*: a
placeholder stands for each batch that was used, so no sample is read twice. A stream has no index
to skip by, and is read again.

Reading a batch may draw too, in whichever worker and however far ahead. Those draws get a seed for
each batch and leave the script's generators alone.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import xxhash
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from onward import format
from onward.adapters.patches import Patches
from onward.data.generators import named_generators, preserved, seed_by_path, set_state, state_of
from onward.data.reach import Reach
from onward.format import Seed
from onward.loop.core import Core
from onward.tensors import torch_private
from onward.tensors.seeds import HOST, Generators, stream

_PLACEHOLDER, _END = (), object()
States = tuple[list[Any], dict[str, Any]]  # of the global generators, and of a loader's by path


@dataclass
class Reads:
    """How far one loader has been read, with all that it takes to replay its last pass."""

    passes: int = 0
    fetched: int = 0  # batches of the last pass
    at_start: States | None = None
    at_first_draw: States | None = None
    at_workers_start: States | None = None  # of the pass that started persistent workers


class Reading:
    """The loaders of one fit, by name.

    `saved` is what an earlier attempt's `state_dict` gave, until the trainer has arrived where that
    was taken. Of the batches that were fetched by then, the last `ahead` had not been used.
    """

    def __init__(self, core: Core, patches: Patches, ahead: Callable[[], int]) -> None:
        self.core, self._patches, self.ahead = core, patches, ahead
        self.reads: dict[str, Reads] = {}
        self.saved: dict[str, Reads] = {}
        self.is_passing_over = False
        self._loaders: dict[str, object] = {}

    def watch(self, name: str, loader: Any, training: bool = True) -> None:
        """Take part in a loader's passes; for validation, only if its workers outlast one."""
        script, is_plain = self.core.state.script, _is_plain(loader)
        if is_plain:
            script.data |= {f"{name}.{key}": part for key, part in _parts(loader).items()}
        if self._loaders.get(name) is loader or not (training or _is_persistent(loader)):
            return
        reads = self.reads.setdefault(name, Reads())
        if name in self._loaders:
            reads.at_workers_start = None
        self._loaders[name] = loader
        if is_plain:
            passes = _LoaderPasses(self, name, loader, training)
            self._patches.set(loader, torch_private.ITERATOR_FACTORY, passes.restarted)
            self._patches.set(loader, torch_private.KEPT_ITERATOR, None)
            script.ignored[name] = [loader]
        elif training and type(loader) not in (list, tuple, range, dict):
            self._take_over(loader, _Passes(self, name, loader))
            script.data[name] = loader

    def _take_over(self, iterable: Any, passes: "_Passes") -> None:
        """Give any other iterable a subclass of its class, as Python looks `__iter__` up there."""
        kind = type(iterable)
        members = {
            "__iter__": lambda own: passes.restarted() if own is iterable else kind.__iter__(own),
            "__module__": kind.__module__,
            "__slots__": (),
        }
        with contextlib.suppress(TypeError):  # One that is written in C is replayed as it is.
            iterable.__class__ = type(kind.__name__, (kind,), members)
            self._patches.callback(setattr, iterable, "__class__", kind)

    def pass_counts(self) -> dict[str, int]:
        return {name: reads.passes for name, reads in self.reads.items()}

    def set_pass_counts(self, counts: Mapping[str, int]) -> None:
        for name in self.reads.keys() | counts.keys():
            self.reads.setdefault(name, Reads()).passes = counts.get(name, 0)

    def state_dict(self) -> dict[str, Any]:
        return {name: format.LOADER_READS.dump(reads) for name, reads in self.reads.items()}

    def expect(self, state: Mapping[str, Any]) -> None:
        """Have the passes replayed that a `state_dict` tells of."""
        self.saved = {name: Reads(**format.LOADER_READS.load(each)) for name, each in state.items()}

    @contextlib.contextmanager
    def passing_over(self) -> Iterator[None]:
        """Have the passes that are begun inside read and draw nothing."""
        self.is_passing_over = True
        try:
            yield
        finally:
            self.is_passing_over = False

    def arrive(self) -> None:
        """End the replay."""
        for name, saved in self.saved.items():
            self.reads.setdefault(name, Reads()).at_workers_start = saved.at_workers_start
        self.saved = {}


def _is_plain(loader: object) -> bool:
    """Tell whether this is a `DataLoader` that has torch's own iterators."""
    own, torchs = (
        getattr(k, torch_private.ITERATOR_FACTORY, 0) for k in (type(loader), DataLoader)
    )
    return own is torchs


def _is_persistent(loader: Any) -> bool:
    return _is_plain(loader) and loader.persistent_workers and loader.num_workers > 0


def _parts(loader: Any) -> dict[str, Any]:
    names = ("dataset", "collate_fn", "sampler", "batch_sampler", "generator")
    return {name: getattr(loader, name) for name in names}


def _generators_in(**roots: object) -> dict[str, Any]:
    return named_generators(Reach(roots))


class _Passes(torch_private.LoaderIterator):
    """The iterator over any iterable's current pass, whose replay reads each batch again."""

    def __init__(self, reading: Reading, name: str, loader: Any) -> None:
        self._reading, self._name, self._loader = reading, name, loader
        self._attempt, self._reads = reading.core.attempt, reading.reads[name]
        self._generators = Generators(self._attempt.device)
        self._kind = type(loader)
        self._batches: Iterator[Any] = iter(())
        self._held: dict[str, Any] = {}  # the generators that are replayed, and never seeded
        self._replayed: Reads | None = None
        self._seed = 0  # of the pass's first batch

    def restarted(self) -> Iterator[Any]:
        """Begin a pass, and return its iterator. An earlier pass keeps its own."""
        fresh = copy.copy(self)
        fresh.restart()
        return fresh

    def restart(self) -> None:
        reads, saved = self._reads, self._reading.saved.get(self._name)
        reads.passes += 1
        reads.fetched, reads.at_start, reads.at_first_draw = 0, None, None
        if self._reading.is_passing_over or (saved and reads.passes < saved.passes):
            self._batches = self._pass_over()
            return
        self._replayed = (
            saved if saved and saved.at_start and reads.passes == saved.passes else None
        )
        self._held = self._find_held()
        reads.at_start = self._recall(self._replayed.at_start if self._replayed else None)
        drawn = xxhash.xxh3_64_intdigest(reads.at_start[0][0].numpy())
        rank = self._attempt.group.rank
        self._seed = stream(
            self._attempt.settings.seed, Seed.SAMPLES, self._name, rank, reads.passes, drawn
        )
        self._batches = self._begin()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._reads.fetched += 1
        return batch

    def __len__(self) -> int:
        return len(self._loader)

    def _find_held(self) -> dict[str, Any]:
        return _generators_in(loader=self._loader)

    def _begin(self) -> Iterator[Any]:
        return self._read_stream(self._kind.__iter__(self._loader))

    def _pass_over(self) -> Iterator[Any]:
        """Yield a pass that was over when the state was saved. Only its length still matters."""
        yield from self._kind.__iter__(self._loader)

    def _read_stream(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.note_first_draw()  # A stream shuffles in its first read.
        yield from itertools.islice(batches, 1)
        for number in itertools.count(1):
            with self.seeded(number, {}):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    @contextlib.contextmanager
    def seeded(self, number: int, held: Mapping[str, Any]) -> Iterator[None]:
        """Seed the generators for one batch, and put them back afterwards."""
        with self._generators.preserved(), preserved(held.values()):
            self._generators.seed(self._seed + number)
            seed_by_path(held, self._seed + number)
            _Collate.seed = self._seed + number
            yield

    def note_first_draw(self) -> None:
        self._reads.at_first_draw = self._recall(
            self._replayed.at_first_draw if self._replayed else None
        )

    def _recall(self, saved: States | None) -> States:
        """Return the generators' states, after setting them to the saved ones if there are any."""
        if not saved:
            return HOST.get_state(), {path: state_of(each) for path, each in self._held.items()}
        HOST.set_state(saved[0])
        for path in saved[1].keys() & self._held.keys():
            set_state(self._held[path], saved[1][path])
        return saved


class _LoaderPasses(_Passes):
    """The same for a `DataLoader`. Torch's iterator reads, from a copy with another sampler."""

    def __init__(self, reading: Reading, name: str, loader: Any, training: bool) -> None:
        super().__init__(reading, name, loader)
        self._training = training
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._copy: Any = None

    def restart(self) -> None:
        if not self._training:  # A validation starts over, and its number tells nothing.
            self._reads.passes = 0
            self._reading.saved.pop(self._name, None)
        super().restart()

    def _find_held(self) -> dict[str, Any]:
        return _generators_in(**_parts(self._loader))

    def _pass_over(self) -> Iterator[Any]:
        if self._is_stream:
            yield from self._open_copy()
        else:
            yield from (_PLACEHOLDER for _ in getattr(self._loader, self._sampler_name))

    def _open_copy(self, make: Callable[[Iterator[Any]], Any] = iter) -> Iterator[Any]:
        if self._copy is None or not _is_persistent(self._loader):
            self._copy = copy.copy(self._loader)
            del vars(self._copy)[torch_private.ITERATOR_FACTORY]
            vars(self._copy)[torch_private.KEPT_ITERATOR] = None
            self._tickets = _Tickets(getattr(self._loader, self._sampler_name))
            vars(self._copy)[self._sampler_name] = self._tickets
            self._copy.in_order = True
            if not self._is_stream:
                self._copy.collate_fn = _Collate(self._loader.collate_fn)
        self._tickets.make = make
        return DataLoader.__iter__(self._copy)

    def _begin(self) -> Iterator[Any]:
        if _is_persistent(self._loader):
            self._start_workers_as_before()
        if self._is_stream:
            return self._begin_stream()
        used = max(self._replayed.fetched - self._reading.ahead(), 0) if self._replayed else 0
        batches = self._open_copy(lambda indices: _Indices(self, indices, used))
        indices = self._tickets.current
        if self._replayed and self._replayed.at_first_draw:
            indices.skip_used()
        if not self._loader.num_workers:
            batches = self._read_here(batches, indices, used)
        return itertools.chain(itertools.repeat(_PLACEHOLDER, used), batches)

    def _read_here(self, batches: Iterator[Any], indices: "_Indices", first: int) -> Iterator[Any]:
        indices.skip_used()
        generation, held = None, {}
        for number in itertools.count(first):
            if generation != self._reading.core.generation:  # A restore may replace generators.
                generation = self._reading.core.generation
                held = _generators_in(dataset=self._loader.dataset)
                self._copy.collate_fn.forget()
            with self.seeded(number, held):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def _begin_stream(self) -> Iterator[Any]:
        if not (workers := self._loader.num_workers):
            return self._read_stream(self._open_copy())
        # Torch seeds the workers as it starts them. Those that last are seeded for each pass.
        count = workers if _is_persistent(self._loader) else 0
        # A stream of Hugging Face's never draws from the generators that it holds, but copies them.
        with_held = not type(self._loader.dataset).__module__.startswith("datasets.")

        def tickets(indices: Iterator[Any]) -> Iterator[Any]:
            first = enumerate(itertools.islice(indices, count), self._seed)
            return itertools.chain((_Ticket(x, seed, with_held) for seed, x in first), indices)

        return self._open_copy(tickets)

    def _start_workers_as_before(self) -> None:
        """Start persistent workers aside, if an earlier attempt has. Torch draws as it does so."""
        reads, saved = self._reads, self._reading.saved.get(self._name)
        earlier = saved.at_workers_start if saved else reads.at_workers_start
        assert reads.at_start
        if earlier and self._copy is None and earlier[0] is not reads.at_start[0]:
            self._recall(earlier)
            self._open_copy(lambda indices: iter(()))
            self._recall(reads.at_start)
        reads.at_workers_start = earlier or reads.at_start

    def ticket(self, index: Any, number: int) -> Any:
        """Return what torch is to read a batch by."""
        return _Ticket(index, self._seed + number, True) if self._loader.num_workers else index

    def drawing(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Return the context for the sampler's later draws. With no workers, the read has one."""
        return self.seeded(number, {}) if self._loader.num_workers else contextlib.nullcontext()


class _Tickets:
    """Stands in for a loader's sampler. `make` turns its indices into what torch reads by."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.make: Callable[[Iterator[Any]], Any] = iter
        self.current: Any = None

    def __iter__(self) -> Iterator[Any]:
        indices: Iterator[Any] = self.make(iter(self._sampler))
        self.current = indices
        return indices

    def __len__(self) -> int:
        return len(self._sampler)


class _Indices:
    """One pass of a sampler, less the batches that were `used` before a resume."""

    def __init__(self, passes: _LoaderPasses, indices: Iterator[Any], used: int) -> None:
        self._passes, self._indices = passes, indices
        self._number = used  # of the next batch
        self._has_drawn = False

    def skip_used(self) -> None:
        """Let the sampler make its first draw, and take the used batches from it."""
        if self._has_drawn:
            return
        self._has_drawn = True
        self._passes.note_first_draw()
        first = list(itertools.islice(self._indices, 1))
        if not self._number:
            self._indices = itertools.chain(first, self._indices)
        for number in range(1, self._number):
            with self._passes.seeded(number, {}):
                next(self._indices, None)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self.skip_used()
        with self._passes.drawing(self._number):
            index = next(self._indices)
        self._number += 1
        return self._passes.ticket(index, self._number - 1)


@dataclass(frozen=True)
class _Ticket:
    """A batch's indices on their way to a loader worker. Unpickling them there seeds the worker."""

    index: Any
    seed: int
    with_held: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.index, self.seed, self.with_held)


def _seed_worker(index: Any, seed: int, with_held: bool) -> Any:
    HOST.seed(seed)
    _Collate.seed = seed
    if with_held:
        seed_by_path(_held_by_worker(), seed)
    return index


@functools.cache
def _held_by_worker() -> dict[str, Any]:
    info = get_worker_info()
    return _generators_in(dataset=info and info.dataset)


class _Collate:
    """Seeds the generators that a collate function holds, also one that it makes on first use."""

    seed: ClassVar[int] = 0  # of the batch that this process is reading

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._held: dict[str, Any] | None = None

    def forget(self) -> None:
        self._held = None

    def __call__(self, samples: Any) -> Any:
        if self._held is None:
            self._held, draws = _generators_in(collate_fn=self._function), HOST.get_state()
            batch, known = self(copy.copy(samples)), self._held
            self._held = _generators_in(collate_fn=self._function)
            if self._held == known:  # Generators are equal only to themselves.
                return batch
            HOST.set_state(draws)
        with preserved(self._held.values()):
            seed_by_path(self._held, _Collate.seed)
            return self._function(samples)
