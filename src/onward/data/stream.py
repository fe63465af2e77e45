"""The source for a stream: it resumes by its own `state_dict`, or else by a replay."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onward.config.units import counted
from onward.data.attributes import Attributes, NestedValues, SetByScript, differing, is_data
from onward.data.batch import KNOWN_UNREADABLE, Batch, Lane, PassSpec
from onward.data.collate import Collation
from onward.data.indexed import on_one_thread
from onward.data.kept import KeptLane, KeptSamples, assemble
from onward.data.reach import Reach
from onward.data.replay import CarriedState, needs_second_look, seed_webdataset
from onward.data.stream_reader import Chunk, Mark, ReaderSpec, WorkerReader, read_chunks
from onward.data.watch import StepWatch
from onward.data.workers import Workers, pinned
from onward.errors import CheckpointError, UsageError, announce
from onward.format import STREAM_MARK, StreamState
from onward.state.encode import Encoder

_ENOUGH_TO_COUNT = 100  # samples; a share of fewer says nothing


@dataclass
class _PassState:
    """Says how far a pass has come, counting only the batches that the loop has been handed."""

    marks: list[Mark]  # by reader
    turn: int = 0  # the reader that gives the next batch
    attributes: dict[str, Any] = field(default_factory=dict)  # the stream's, before the pass


class _Reader:
    """Reads one chunk ahead, which tells whether a batch is the last."""

    def __init__(self, spec: ReaderSpec, chunks: Iterator[Any], alive: Callable[[], None]) -> None:
        self.spec, self._chunks, self._alive = spec, chunks, alive
        self._upcoming = Chunk(spec.mark) if spec.mark.ended else None

    def poll(self) -> Chunk | None:
        """Return the next chunk without taking it, or None while a replay is still under way."""
        self._upcoming = self._upcoming or on_one_thread(self._chunks.__next__)
        if not self._upcoming:
            self._alive()
        return self._upcoming

    def peek(self) -> Chunk:
        while not (chunk := self.poll()):
            pass
        return chunk

    def take(self) -> tuple[Chunk, Mark]:
        """Take the next chunk, and return it with the mark to resume from after it."""
        chunk, self._upcoming = self.peek(), None
        return chunk, chunk.mark if self.peek().batch else self.peek().mark


class StreamSource:
    """Reads an iterable data set, and finds its position again after a restore.

    A pass has one reader, in this process or in a loader worker. If the stream shares itself out
    among workers, it has one for each, and they give batches in turn. Each reader's `Mark` is
    stored, and there are three ways back to it:

    - By state: the stream has `state_dict` and `load_state_dict`, and the mark holds that state.
    - By replay: the pass begins again under the same seeds, and the batches that are done are
      dropped. The stream's plain attributes, and the values nested deeper in it, are first set to
      what they were before the pass.
    - One-shot: a generator or the like cannot begin again, so all passes share one lasting reader,
      which a new process replays from the very start.
    """

    def __init__(
        self,
        stream: Any,
        batch_size: int,
        drop_last: bool,
        collation: Collation,
        options: Mapping[str, Any],
        alive: Callable[[], None],
    ) -> None:
        self._alive = alive
        self._stream, self._collation, self._options = stream, collation, options
        self._batch_size, self._drop_last = batch_size, drop_last
        self._why_replay = why_replay(stream)
        seed_webdataset(Reach({"dataset": stream}))
        self._first_state, self._is_moved = None, False
        if not self._why_replay:
            with contextlib.suppress(Exception):  # Some have no state until they have begun.
                self._first_state = copy.deepcopy(stream.state_dict())
        self._attributes = Attributes(stream if self._why_replay else None, is_data)
        self._left_by_reading: dict[str, Any] | None = None  # the attributes, as a pass ended
        self._workers = self._asked_workers = options.get("num_workers") or 0
        self._is_one_shot = is_one_shot(stream)
        if self._is_one_shot and self._workers:
            announce(f"a {type(stream).__name__} cannot be shared out, so num_workers is not used")
            self._workers = self._asked_workers = 0
        self._begins_anew = bool(self._why_replay) and not self._is_one_shot
        self._nested = NestedValues(stream if self._begins_anew else None)
        self._watch = StepWatch(
            {"dataset": stream, "collate_fn": collation.collate}, is_stream=True
        )
        self._set_by_script = SetByScript(None if self._is_one_shot else stream)
        self._warned: set[str] = set()
        self._lasting: _Reader | None = None  # the one reader of such a stream
        self._lasting_seeds: list[int] = []
        self._passes: dict[int, _PassState] = {}
        self._seen = 0

    def batch_count(self) -> int | None:
        if (count := self._length()) is None:
            return None
        return count // self._batch_size if self._drop_last else -(-count // self._batch_size)

    def sample_count(self) -> int | None:
        """Return the length, or else the number seen, for the share of bad samples."""
        return self._length() or (self._seen if self._seen >= _ENOUGH_TO_COUNT else None)

    def _length(self) -> int | None:
        try:
            return len(self._stream)
        except (TypeError, NotImplementedError):
            return None

    def read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        self._collation.begin_pass()
        return self._watch.over(self._read(pass_spec), pass_spec, reads_here=not self._workers)

    def _read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        number, done = pass_spec.batches_done, pass_spec.samples_done
        with contextlib.ExitStack() as stack:
            record, readers = self._open(pass_spec, stack)
            while live := [index for index, reader in enumerate(readers) if reader.peek().batch]:
                turn = next((index for index in live if index >= record.turn), live[0])
                chunk, record.marks[turn] = readers[turn].take()
                record.turn = turn + 1
                known = pass_spec.unreadable.get(number, ())
                batch = _numbered(
                    _without_unreadable(known, chunk, readers[turn].spec), number, done
                )
                batch.last = live == [turn] and record.marks[turn].ended
                number, done = number + 1, done + batch.samples
                self._seen = max(self._seen, done)
                yield batch if self._workers else pinned(batch, self._options)

    def _open(
        self, pass_spec: PassSpec, stack: contextlib.ExitStack
    ) -> tuple[_PassState, list[_Reader]]:
        """Start the pass's readers at their marks. `stack` ends them."""
        if self._is_one_shot:
            return self._open_one_shot(pass_spec)
        replaced: dict[str, Any] = {}
        stream, count = self._stream, self._workers
        # One reader keeps the data's own order, but `worker_init_fn` may count on them all.
        if pass_spec.each_once and not self._options.get("worker_init_fn"):
            count = min(count, 1)
        if pass_spec.each_once or not pass_spec.training:
            if self._first_state is not None and not (
                self._is_moved or pass_spec.training or count
            ):
                now = {"state": stream.state_dict()}  # A restore may have moved it.
                self._is_moved = bool(differing(now, {"state": self._first_state}))
            record = self._fresh_pass()
            if self._passes and not count:
                stream = _copy_of(stream)
        else:
            self._note_script_changes(pass_spec)
            record = self._record(pass_spec)
            stack.callback(self._note_attributes)
            if not pass_spec.batches_done:
                self._nested.begin_pass()
            elif not all(mark.ended for mark in record.marks):
                replaced = self._nested.rewind()
        if pass_spec.batches_done:
            count = min(count, len(record.marks))
            self._announce_replay(sum(mark.batches for mark in record.marks if not mark.ended))
        self._is_moved = self._is_moved or not count
        marks = [*record.marks, *[Mark()] * count]
        start = partial(self._reader, stream, pass_spec, count, stack)
        if self._begins_anew and pass_spec.training and not pass_spec.batches_done:
            readers = [self._examined(pass_spec, record, count, stack)]
        else:
            readers = [start(marks[0], 0)]
        # A stream that does not ask which worker it is in would give every sample in each.
        if count > 1 and (pass_spec.batches_done or readers[0].peek().is_share):
            readers += [start(marks[index], index) for index in range(1, count)]
        record.marks = marks[: len(readers)]
        while None in [reader.poll() for reader in readers]:  # Workers replay side by side.
            pass
        self._nested.keep_others(replaced)
        return record, readers

    def _examined(
        self, pass_spec: PassSpec, record: _PassState, count: int, stack: contextlib.ExitStack
    ) -> _Reader:
        """Start the first reader of a new pass, and say what a replay could not repeat."""
        reach, trial = Reach({"dataset": self._stream}), None
        carried = CarriedState(reach)
        if pass_spec.number == 0 and needs_second_look(reach):
            with contextlib.ExitStack() as own:
                trial = self._reader(self._stream, pass_spec, count, own, Mark(), 0).peek().mark
            self._attributes.set(record.attributes)
            self._nested.rewind()
        reader = self._reader(self._stream, pass_spec, count, stack, Mark(), 0)
        first = reader.peek().mark
        if trial and trial.digest != first.digest:
            self._warn_once(
                pass_spec,
                f"{type(self._stream).__name__} gives other samples each time that the same pass "
                "begins, so a resume will not be exact. Seed the generators that it makes, as "
                "with random.Random(random.getrandbits(32)).",
            )
        own_values = getattr(self._stream, "__dict__", {}).values()
        for path, value in carried.shuffled().items():
            is_own = any(value is attribute for attribute in own_values)
            if not is_own or is_data(value) or not _storable({path: value}):
                self._warn_once(
                    pass_spec,
                    f"the stream reorders {path} in place, which cannot be saved, so a resume "
                    "will not be exact. Shuffle a copy of it.",
                )
        if pass_spec.number and not count and (iterator := carried.lasting_iterator()):
            self._warn_once(
                pass_spec,
                f"the stream carries the iterator {iterator} from pass to pass, which cannot be "
                "saved, so a resume will not be exact. Give it state_dict and load_state_dict.",
            )
        return reader

    def _warn_once(self, pass_spec: PassSpec, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            pass_spec.warn(text)

    def _note_script_changes(self, pass_spec: PassSpec) -> None:
        """Note what the script has set since the last pass, and name what cannot be saved.

        The loop saves all changes to a stream that is read in workers, as none comes from reading.
        """
        replaced = self._set_by_script.begin_pass()
        if replaced and pass_spec.number and not (pass_spec.batches_done or self._workers):
            self._warn_once(
                pass_spec,
                f"the script has replaced {replaced} in a stream, which cannot be saved, so a "
                "resume will not be exact unless it does so in every epoch. Use num_workers=1.",
            )

    def _note_attributes(self) -> None:
        self._set_by_script.end_pass()
        self._left_by_reading = self._attributes.changed()

    def _set_stored(self, attributes: Mapping[str, Any]) -> None:
        """Set the attributes to stored values. Those that cannot be stored stay as they are."""
        now = self._attributes.changed()
        unstorable = {name: now[name] for name in now.keys() - _storable(now).keys()}
        self._attributes.set(unstorable | dict(attributes))

    def _record(self, pass_spec: PassSpec) -> _PassState:
        """Return the state of a training pass: as it was stored, or new for one that begins."""
        if self._workers != self._asked_workers:
            announce(
                f"num_workers stays at {self._workers} for this stream, as when the run began: "
                f"with {self._asked_workers}, its samples could come in another order"
            )
            self._asked_workers = self._workers
        if pass_spec.batches_done and pass_spec.number not in self._passes:
            raise CheckpointError(
                "The checkpoint does not say where this stream stood; the loader had another "
                "source when it was saved. Undo that change, or begin a new run."
            )
        if pass_spec.batches_done:
            record = self._passes[pass_spec.number]
            if not all(mark.ended for mark in record.marks):  # The replay changes them again.
                self._set_stored(record.attributes)
            return record
        # The script may have had a look before its loop.
        if peeked := self._passes.get(pass_spec.number):
            now, left = self._attributes.changed(), self._left_by_reading
            set_by_script = {} if left is None else differing(now, left)
            self._attributes.set(peeked.attributes | set_by_script)
        before = self._passes.get(pass_spec.number - 1) or self._fresh_pass()
        marks = [Mark(state=mark.state) for mark in before.marks]
        self._passes[pass_spec.number] = _PassState(marks, attributes=self._attributes.changed())
        self._passes.pop(pass_spec.number - 2, None)
        return self._passes[pass_spec.number]

    def _fresh_pass(self) -> _PassState:
        return _PassState([Mark(state=self._first_state if self._is_moved else None)])

    def _open_one_shot(self, pass_spec: PassSpec) -> tuple[_PassState, list[_Reader]]:
        """Go on with the lasting reader. All passes are one, under the seeds of the first."""
        record = self._passes.setdefault(0, _PassState([Mark()]))
        mark, lasting = record.marks[0], self._lasting
        self._lasting_seeds = self._lasting_seeds or list(pass_spec.sample_seeds)
        if lasting is None or lasting.peek().mark.batches < mark.batches:
            self._announce_replay(0 if mark.ended else mark.batches)
        if lasting is None:
            spec = self._reader_spec(replace(pass_spec, sample_seeds=self._lasting_seeds), mark, 0)
            chunks = read_chunks(self._stream, spec)
            lasting = self._lasting = _Reader(spec, chunks, self._alive)
        while lasting.peek().batch and lasting.peek().mark.batches <= mark.batches:
            lasting.take()  # The script had a look at the stream before the run was restored.
        is_used_up = mark.ended and mark.batches > 0 and not pass_spec.resumed
        upcoming = lasting.peek()
        expected = mark.batches + 1 if upcoming.batch else mark.batches
        is_past = upcoming.mark.batches > expected
        if is_used_up or is_past or (pass_spec.each_once and mark.batches):
            raise UsageError(
                f"The loader's {type(self._stream).__name__} can be read only once, and has been. "
                "Give run.loader an object whose __iter__ begins anew, or make one in each epoch."
            )
        return record, [lasting]

    def _announce_replay(self, batches: int) -> None:
        if batches and self._why_replay:
            announce(
                f"replaying {counted(batches, 'batch', 'batches')} of the stream to find the "
                f"place, as {self._why_replay}"
            )

    def _reader_spec(self, pass_spec: PassSpec, mark: Mark, index: int) -> ReaderSpec:
        drops = self._drop_last and not pass_spec.each_once
        return ReaderSpec(
            pass_spec,
            self._batch_size,
            drop_last=drops,
            collation=self._collation,
            by_state=not self._why_replay,
            first_state=self._first_state,
            mark=mark,
            reader=index,
            one_shot=self._is_one_shot,
        )

    def _reader(
        self,
        stream: Any,
        pass_spec: PassSpec,
        count: int,
        stack: contextlib.ExitStack,
        mark: Mark,
        index: int,
    ) -> _Reader:
        spec = self._reader_spec(pass_spec, mark, index)
        if mark.ended or not count:
            chunks = stack.enter_context(contextlib.closing(read_chunks(stream, spec)))
            return _Reader(spec, chunks, self._alive)
        fetcher = WorkerReader(stream, spec, count, self._options.get("worker_init_fn"))
        own = {"num_workers": 1, "worker_init_fn": None, "persistent_workers": False}
        answers = Workers(fetcher, {**self._options, **own}).read(itertools.count())
        next(stack.enter_context(contextlib.closing(answers)))
        return _Reader(spec, answers, self._alive)

    def samples_of(self, lane: Lane) -> list[Any]:
        assert isinstance(lane, KeptLane)
        return lane.samples()

    def state_dict(self) -> dict[str, Any]:
        passes = {
            number: [[STREAM_MARK.dump(m) for m in one.marks], one.turn, _storable(one.attributes)]
            for number, one in self._passes.items()
        }
        return {
            StreamState.PASSES: passes,
            StreamState.ATTRIBUTES: _storable(self._attributes.changed()),
            StreamState.WORKERS: self._workers,
            StreamState.SEEDS: self._lasting_seeds,
            StreamState.SEEN: self._seen,
            StreamState.SET_BY_SCRIPT: self._set_by_script.state_dict(),
            StreamState.NESTED: self._nested.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._passes = {
            number: _PassState([Mark(**STREAM_MARK.load(mark)) for mark in marks], turn, attributes)
            for number, (marks, turn, attributes) in state.get(StreamState.PASSES, {}).items()
        }
        self._set_by_script.load_state_dict(state.get(StreamState.SET_BY_SCRIPT, {}))
        self._set_stored(state.get(StreamState.ATTRIBUTES, {}))
        self._nested.load_state_dict(state.get(StreamState.NESTED, {}))
        self._set_by_script.end_pass()  # What a restore has set is not the script's doing.
        self._left_by_reading = None
        self._workers = state[StreamState.WORKERS] if self._passes else self._workers
        self._lasting_seeds, self._seen = (
            state.get(StreamState.SEEDS, []),
            state.get(StreamState.SEEN, 0),
        )

    def close(self) -> None:
        """Do nothing, as each pass ends its own workers."""


def _copy_of(stream: Any) -> Any:
    """Copy a stream that is being trained on, since evaluating it must not move it."""
    try:
        return copy.deepcopy(stream)
    except Exception as error:
        raise UsageError(
            f"This {type(stream).__name__} is being trained on, and cannot be copied to evaluate "
            f"it ({error}). Make a second stream, with a loader of its own."
        ) from None


def _storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the attributes that can be stored. A replay rebuilds the rest."""
    found = {}
    for name, value in attributes.items():
        with contextlib.suppress(CheckpointError):
            Encoder().encode(value, name)
            found[name] = value
    return found


def _without_unreadable(places: Any, chunk: Chunk, spec: ReaderSpec) -> Batch:
    """Return the chunk's batch, less the samples that the journal lists as unreadable."""
    batch, kept = chunk.batch, chunk.kept or KeptSamples(None)
    assert batch
    if not places:
        return batch
    failures = dict.fromkeys(places, KNOWN_UNREADABLE) | {p: why for p, _, why in batch.unreadable}
    keys, pass_spec = range(batch.samples), spec.own_pass
    return on_one_thread(assemble, batch.number, keys, kept, failures, pass_spec, spec.collation)


def _numbered(batch: Batch, number: int, first: int) -> Batch:
    """Number the batch within its pass, and give each sample its position there as its key."""
    batch.number = number
    batch.unreadable = [(place, first + place, why) for place, _, why in batch.unreadable]
    for lane in batch.lanes:
        lane.keys = [first + place for place in lane.places]
    return batch


def is_one_shot(stream: Any) -> bool:
    """Tell whether each pass goes on where the last one stopped, as with a generator."""
    return isinstance(stream, Iterator) and not inspect.isfunction(type(stream).__iter__)


def why_replay(stream: Any) -> str | None:
    """Say why the stream cannot resume by its own state, in words for the user, or None."""
    if not all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict")):
        return "it has no state_dict and load_state_dict"
    if _has_shuffle_buffer(getattr(stream, "_ex_iterable", None)):
        return "its state_dict leaves out the samples in its shuffle buffer"
    return None


def _has_shuffle_buffer(stage: Any) -> bool:
    """Look for a shuffle buffer among the stages of a Hugging Face stream."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    is_buffer = type(stage).__name__ == "BufferShuffledExamplesIterable"
    return is_buffer or any(map(_has_shuffle_buffer, filter(None, inner)))
