"""Reads one stream, or one loader worker's share of it, from a mark onward."""

import contextlib
import copy
import inspect
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch.utils.data import get_worker_info

from onward.data import generators
from onward.data.attributes import differing
from onward.data.batch import Batch, PassSpec
from onward.data.collate import Collation
from onward.data.kept import READ_SEED, KeptSamples, SamplesOnDisk, assemble, digest_of
from onward.data.reach import Reach
from onward.data.room import Room
from onward.data.workers import is_death_of_worker
from onward.errors import OnwardError, announce, describe
from onward.tensors import torch_private
from onward.tensors.memory import is_out_of_memory
from onward.tensors.seeds import READING, reseed

_END = object()
_SIGN_EVERY = 0.1  # seconds
_Found = dict[int, Any] | SamplesOnDisk  # a batch's samples, by place


@dataclass(frozen=True)
class Mark:
    """Says where a reader stands after a batch, with all that it needs to go on from there."""

    batches: int = 0  # in this pass
    state: Any = None  # the stream's own, if it resumes by that
    digest: str = ""  # of the pass's first batch, if it resumes by a replay
    ended: bool = False
    generators: dict[str, Any] = field(default_factory=dict)  # by path; see `_Draws`


@dataclass(frozen=True)
class ReaderSpec:
    """Says what one reader is to read, and from which mark."""

    pass_spec: PassSpec
    batch_size: int
    drop_last: bool
    collation: Collation
    by_state: bool
    first_state: Any  # the stream's, before any pass
    mark: Mark  # with no batches at the start of a pass, but with the state that the last one left
    reader: int = 0
    one_shot: bool = False

    @property
    def own_pass(self) -> PassSpec:
        """Return the pass's spec with seeds that no other reader has."""
        seeds = [seed + (self.reader << 22) for seed in self.pass_spec.sample_seeds]
        return replace(self.pass_spec, sample_seeds=seeds)


@dataclass(frozen=True)
class Chunk:
    """A batch, numbered within its reader, with the mark after it. At the end, only a mark."""

    mark: Mark
    batch: Batch | None = None
    kept: KeptSamples | None = None
    is_share: bool = False  # whether the stream has asked which worker it is in

    def pin_memory(self) -> Self:
        """Move the batch to pinned memory. `DataLoader` calls this."""
        if self.batch:
            self.batch.pin_memory()
        return self


def read_chunks(stream: Any, spec: ReaderSpec) -> Generator[Chunk | None, None, None]:
    """Yield the chunks after the spec's mark. A replay yields None at times, as a heartbeat."""
    pass_spec, mark, signed_at = spec.own_pass, spec.mark, time.monotonic()
    samples, draws = _samples(stream, spec), _Draws(stream, spec)
    room = Room(spec.collation.is_default)
    for number in itertools.count(mark.batches if spec.by_state else 0):
        READING.seed(pass_spec.sample_seeds[0] + READ_SEED + number)
        with draws.reading():
            found, failures, count = _take(samples, spec.batch_size, room)
        if number == 0 and not spec.by_state:
            mark = _with_digest(mark, found)
        if number < mark.batches and count:
            if time.monotonic() > signed_at + _SIGN_EVERY:
                yield None
                signed_at = time.monotonic()
            continue
        if number < mark.batches:
            raise OnwardError(
                f"The stream has ended after {number:,} batches, where the run had already taken "
                f"{mark.batches:,} from it. Give the run its data back, or begin a new one."
            )
        state = copy.deepcopy(stream.state_dict()) if spec.by_state else None
        if count == spec.batch_size or (count and not spec.drop_last):
            kept = found if isinstance(found, SamplesOnDisk) else KeptSamples(found)
            mark = Mark(number + 1, state, mark.digest, generators=draws.kept)
            if get_worker_info() is not None:
                kept.pack()  # Now, before the stream goes on and perhaps reuses a buffer.
            batch = assemble(number, range(count), kept, failures, pass_spec, spec.collation)
            yield Chunk(mark, batch, kept)
        if count < spec.batch_size:
            yield Chunk(replace(mark, state=state, ended=True))
            return


class _Draws:
    """Makes the draws from a stream's own generators repeatable, by the way that it resumes.

    - By replay: they are seeded for each pass. Their states are swapped in only for each read, so
      that a training loop that shares one neither disturbs the stream nor is disturbed by it.
    - One-shot: the same, but the named ones begin as the script left them, which `kept` records.
    - By state: they are never seeded, as the stream's state may cover them. `kept` has the states
      of those that it has drawn from, in case it does not.
    """

    def __init__(self, stream: Any, spec: ReaderSpec) -> None:
        self._spec = spec
        numbered = [] if spec.by_state else generators.numbered_generators(stream)
        self._named = generators.named_generators(Reach({"dataset": stream}), numbered)
        if not (spec.by_state or spec.collation.seeds_named):
            self._named = {}
        self._numbered = [] if spec.pass_spec.each_once else numbered
        self._all = [*self._numbered, *self._named.values()]
        self._own_states: list[Any] = []
        self._has_begun = self._has_warned = False
        self.kept = spec.mark.generators

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for reading one batch."""
        if not self._all:
            return contextlib.nullcontext()
        return self._recorded() if self._spec.by_state else self._swapped_in()

    def _states(self) -> dict[str, Any]:
        return {path: generators.state_of(one) for path, one in self._named.items()}

    def _load_kept(self) -> None:
        for path in self.kept.keys() & self._named.keys():
            generators.set_state(self._named[path], self.kept[path])

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        with generators.preserved(self._all):
            if not self._has_begun:
                self._seed()
            for generator, state in zip(self._all, self._own_states, strict=False):
                generators.set_state(generator, state)
            yield
            self._has_begun, self._own_states = True, list(map(generators.state_of, self._all))

    def _seed(self) -> None:
        for number, generator in enumerate(self._numbered):
            reseed(generator, self._spec.pass_spec.order_seed + number)
        if self._spec.one_shot:
            self._load_kept()
            self.kept = self._states()
        else:
            generators.seed_by_path(self._named, self._spec.own_pass.sample_seeds[0])

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        if not self._has_begun:
            self._has_begun = True
            self._load_kept()
        before = self._states()
        if (shared := differing(self.kept, before)) and not self._has_warned:
            self._has_warned = True
            self._spec.pass_spec.warn_within_pass(
                f"both the stream and the training loop draw from {next(iter(shared))}, so a "
                "resume within a pass is not exact. Give the stream a generator of its own, or "
                "use --resume-at epoch."
            )
        yield
        after = self._states()
        self.kept = {
            path: after[path] for path in self.kept | differing(after, before) if path in after
        }


def _samples(stream: Any, spec: ReaderSpec) -> Iterator[Any]:
    """Iterate lazily, so that the stream's `__iter__` runs under the first batch's seed."""
    return itertools.chain.from_iterable(map(_begin, [stream], [spec]))


def _begin(stream: Any, spec: ReaderSpec) -> Iterator[Any]:
    pass_spec, mark = spec.pass_spec, spec.mark
    if not spec.by_state:
        return _SkippingIterator(_started(stream, None, pass_spec))
    if mark.batches:
        _set_epoch(stream, pass_spec)
        stream.load_state_dict(copy.deepcopy(mark.state))
        return _SkippingIterator(iter(stream))
    if mark.state is None:
        return _SkippingIterator(_started(stream, None, pass_spec))
    # From the state that a pass has left, some streams begin anew at once, some on the next call,
    # and some never.
    for state in (mark.state, None, spec.first_state):
        rest = _SkippingIterator(_started(stream, state, pass_spec))
        if (first := next(rest, _END)) is not _END:
            return itertools.chain([first], rest)
    return iter(())


def _started(stream: Any, state: Any, pass_spec: PassSpec) -> Iterator[Any]:
    if state is not None:
        stream.load_state_dict(copy.deepcopy(state))
    _set_epoch(stream, pass_spec)
    samples: Iterator[Any] = iter(stream)
    return samples


def _set_epoch(stream: Any, pass_spec: PassSpec) -> None:
    if callable(getattr(stream, "set_epoch", None)):
        stream.set_epoch(0 if pass_spec.each_once else pass_spec.number)


@dataclass(frozen=True)
class _Unreadable:
    cause: str


class _SkippingIterator:
    """Yields `_Unreadable` for each sample that raises, if the iterator can go on after it."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples = samples
        self._error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            sample = next(self._samples)
        except StopIteration:
            if self._error:  # It may have died of the error, and the pass must not end early.
                raise self._error from None
            raise
        except Exception as error:
            is_of_sample = not (is_death_of_worker(error) or is_out_of_memory(error))
            if inspect.isgenerator(self._samples) or not is_of_sample:
                raise
            self._error = error
            return _Unreadable(describe(error))
        self._error = None
        return sample


def _take(samples: Iterator[Any], count: int, room: Room) -> tuple[_Found, dict[int, str], int]:
    """Return the next samples, the causes for those that could not be read, and how many in all.

    A stream cannot be read again, so samples that do not fit in memory together go to disk.
    """
    found: dict[int, Any] = {}
    failures: dict[int, str] = {}
    on_disk, taken = None, 0
    room.begin()
    for sample in itertools.islice(samples, count):
        if type(sample) is _Unreadable:
            failures[taken] = sample.cause
        else:
            found[taken] = sample
            if room.is_watching and not room.add(sample) and count > 1:
                on_disk = on_disk or SamplesOnDisk()
        del sample
        taken += 1
        while on_disk and found:
            on_disk.add(*found.popitem())
    room.end()
    return on_disk or found, failures, taken


def _with_digest(mark: Mark, samples: _Found) -> Mark:
    """Add a digest of the first batch to the mark, and warn if a replay finds another."""
    digest = digest_of(samples)
    if mark.batches and mark.digest != digest:
        announce(
            "the stream does not begin with the samples that it began with before, so this "
            "resume is not exact. Give the stream state_dict and load_state_dict."
        )
    return replace(mark, digest=digest)


class WorkerReader:
    """Reads a stream in one loader worker, and answers any request with the next chunk."""

    def __init__(
        self, stream: Any, spec: ReaderSpec, readers: int, setup: Callable[[int], None] | None
    ) -> None:
        self.dataset = stream
        self._reader_spec, self._readers, self._setup = spec, readers, setup
        self._chunks: Iterator[Chunk | None] | None = None

    def __getitem__(self, request: object) -> Chunk | None:
        self._chunks = self._chunks or self._read()
        return next(self._chunks, None)

    def _read(self) -> Iterator[Chunk | None]:
        yield None  # At once, so that the next worker can be started while this one catches up.
        spec = self._reader_spec
        seed = spec.own_pass.sample_seeds[0] + 2 * READ_SEED
        info = _WorkerInfo(spec.reader, self._readers, seed, self.dataset)
        torch_private.replace_worker_info(info)
        if self._setup:
            READING.seed(seed)
            self._setup(spec.reader)
        for chunk in read_chunks(self.dataset, spec):
            is_share = info.was_asked or self._setup is not None
            if not is_share and not spec.mark.batches:
                info.readers = 1  # No other is started, so a part that asks later must give all.
            yield chunk and replace(chunk, is_share=is_share)


class _WorkerInfo:
    """Stands in for torch's `WorkerInfo`, and notes whether the stream takes only a share."""

    def __init__(self, reader: int, readers: int, seed: int, dataset: Any) -> None:
        self.reader, self.readers, self.seed, self.dataset = reader, readers, seed, dataset
        self.was_asked = False

    @property
    def id(self) -> int:
        self.was_asked = True
        return self.reader

    @property
    def num_workers(self) -> int:
        self.was_asked = True
        return self.readers
