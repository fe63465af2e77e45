"""`run.loader`: passes over a source of data, and the way of each batch to the script and back.

A pass *drives* the loop when it is asked for a batch in an epoch and outside a step: then each of
its turns is a step. Otherwise it only follows, as the second loader in a `zip` does, or one that is
read within `run.steps`. Either way its cursor is part of the position.
"""

import atexit
import collections
import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from onward.data.batch import Batch, PassSpec, Source, TooLarge, Unread
from onward.data.collate import Collation
from onward.data.spec import LoaderSpec
from onward.errors import UsageError
from onward.format import Event, Label, LoaderKey, Part, Seed, Tally
from onward.introspect.unwinding import Caller, Cause
from onward.loop.core import Core, Scope
from onward.loop.killed_workers import end_attempt_if_worker_is_killed
from onward.loop.position import Cursor
from onward.protocol.status import Phase, WorkerStatus
from onward.state.members import is_own_module
from onward.tensors.memory import is_out_of_memory
from onward.tensors.seeds import stream
from onward.tensors.trees import Fingerprint, to_device

_MOST_AHEAD = 64  # batches that a script may have fetched before it uses the first
_PASSES: MutableMapping[Generator[Any, None, None], WorkerStatus] = weakref.WeakKeyDictionary()


@atexit.register
def _close_passes() -> None:
    """End the passes that the script still holds, before Python takes the modules apart."""
    for turns, status in list(_PASSES.items()):
        phase = status.phase  # It tells the supervisor that the last save is made.
        with suppress(ValueError):  # Another thread is in the pass.
            turns.close()
        status.phase = phase


class Loader:
    """Batches in an order that follows from the seed. A turn of a training loader is a step."""

    def __init__(self, state: "LoaderState", original: object) -> None:
        self._state, self._original = state, original
        self.name, self.training = state.name, state.training
        self.dataset, self.batch_size = state.spec.dataset, state.spec.batch_size

    @property
    def position(self) -> int:
        """The number of the current batch in its pass."""
        return self._state.issued.batch.number if self._state.issued else 0

    def __iter__(self) -> Iterator[Any]:
        turns = Pass(self._state).turns() if self.training else self._state.look()
        _PASSES[turns] = self._state.core.attempt.status
        return turns

    def __len__(self) -> int:
        if (count := self._state.source.batch_count()) is None:
            raise TypeError(f"The loader {self.name!r} has no length, as its source has none.")
        return count

    def __getattr__(self, name: str) -> Any:
        """Pass on the other attributes of a `DataLoader` that was taken over, like its sampler."""
        if name.startswith("_") or not hasattr(self._original, name):
            raise AttributeError(f"A loader has no attribute {name!r}")
        return getattr(self._original, name)


def state_of(loader: Loader) -> "LoaderState":
    """Return what is behind a loader, which is no part of the script's interface."""
    return loader._state


class Pass:
    """One pass over a training loader.

    `turns` is the pass as the script sees it. A trainer with a loop of its own calls `begin`, then
    `fetch_ahead` as far ahead as it likes, `request_step` and `consume` for each step, and `close`.
    Only `consume` moves the position, so a resume fetches again whatever was not used.
    """

    def __init__(self, loader: "LoaderState") -> None:
        self._loader, self._core, self._attempt = loader, loader.core, loader.core.attempt
        self._cursor: Cursor | None = None
        self._cursor_generation = self._label_generation = -1
        self._label: str | None = None
        self._name = ""  # of the pass, in the journal
        self._root_seed = 0  # under which `_batches` are read
        self._batches: Generator[Batch, None, None] | None = None
        self._consumed = 0  # of `_batches`, counted from the start of the pass
        self._ended = False
        self._warnings: list[str] = []
        if self._core.scope == Scope.EPOCH and self._core.step_owner is None:
            self._core.drop_unread_cursors(loader.name)

    def turns(self) -> Generator[Any, None, None]:
        """Yield the batches. Each turn of this loop is one whole step, if the pass drives."""
        core, loader, status = self._core, self._loader, self._attempt.status
        caller = Caller()
        try:
            if self._attempt.resume_target:
                yield from self._lead_up_to_resume()
            while not self._ended:
                if core.scope != Scope.EPOCH or core.step_owner is not None:
                    if issued := self.consume(self._fetch_within_step()):
                        yield loader.hand_out(issued)
                elif self.request_step():  # the safe point: guards, snapshots and stops
                    status.phase, status.waiting = Phase.STEP, True
                    batch = self._fetch()
                    status.waiting = False
                    issued = self.consume(batch)
                    if issued and core.begin_step(self, loader.name):  # It seeds the step.
                        yield loader.hand_out(issued)  # The body of the script's loop runs here.
                        if core.step_owner is self:
                            core.end_step()
                else:
                    return
        except GeneratorExit:
            if core.step_owner is self:
                is_known = caller.is_for_statement
                core.leave_pass(is_known and caller.cause_of_closing() == Cause.EXCEPTION)
            raise
        except BaseException as error:
            core.pass_failed(error if self._label else None)
            raise
        finally:
            self.close()

    def begin(self) -> bool:
        """Begin to drive the open epoch. False if this pass was over before a resume."""
        core = self._core
        self._label = core.begin_pass(self._loader.name)
        self._label_generation = core.generation
        if self._label is None:
            return False
        count = self._loader.source.batch_count()
        done = self._hold_cursor().batches
        core.expect(count and count - done, count)
        return True

    def request_step(self) -> bool:
        """Pass the safe point before the next step. False if this pass may not take one."""
        if self._label_generation != self._core.generation:
            self.begin()
        if self._label is None:
            return False
        cursor, probe = self._hold_cursor(), self._core.probe
        is_over = cursor.exhausted or bool(probe and probe.ends_pass(cursor.batches, drives=True))
        return self._core.request_step(self._label, is_over)

    def fetch_ahead(self) -> Batch | None:
        """Read the next batch without using it yet. None at the end of the pass."""
        self._hold_cursor()
        self._loader.unconsumed.append(copy.deepcopy(self._loader.source.state_dict()))
        return self._fetch_within_step()

    def consume(self, batch: Batch | None) -> "IssuedBatch | None":
        """Move the position past the oldest fetched batch. None if it has no usable sample."""
        cursor, loader = self._cursor, self._loader
        assert cursor
        if loader.unconsumed:
            loader.unconsumed.popleft()
        self._core.consume(loader.name, cursor, batch)
        self._consumed, self._ended = cursor.batches, batch is None
        while self._warnings:
            self._attempt.log_event(Event.INEXACT_DATA, cause=self._warnings.pop(0))
        return None if batch is None else loader.accept(self._name, batch)

    def close(self) -> None:
        """End the pass for good, by its last batch or by `break`, unless a bound has cut it."""
        core = self._core
        if core.step_owner is self:
            core.end_step()
        if self._label_generation == core.generation:
            core.end_pass(self._label or "")
        if self._cursor:
            is_cut = self._label is not None and core.position.cut == self._label
            core.release_cursor(self._loader.name, self._cursor, self, keep=is_cut)
        self._loader.unconsumed.clear()
        if self._batches:
            self._batches.close()

    def _lead_up_to_resume(self) -> Iterator[Any]:
        """Yield the interrupted pass's first batches until the script stands where it did."""
        core, loader = self._core, self._loader
        for _ in range(_MOST_AHEAD):
            if not core.has_yet_to_arrive(loader.name):
                return
            if not self._batches:
                cursor = next(iter(core.position.loaders[loader.name].open), Cursor(0, 0))
                self._open_source(replace(cursor, batches=0, samples=0), resumed=False)
            assert self._batches
            if not (batch := next(self._batches, None)):
                return
            core.begin_step(self, loader.name)
            yield loader.hand_out(IssuedBatch(batch, loader.name, loader.source, loader.collation))
            core.end_step()

    def _fetch(self) -> Batch | None:
        cursor, probe = self._hold_cursor(), self._core.probe
        assert self._batches
        if probe and not cursor.exhausted and probe.ends_pass(cursor.batches, bool(self._label)):
            return None
        return next(self._batches, None)

    def _fetch_within_step(self) -> Batch | None:
        """Fetch, leaving the step's draws alone: reading in this process seeds the generators."""
        with self._attempt.generators.preserved():
            return self._fetch()

    def _hold_cursor(self) -> Cursor:
        """Return this pass's cursor, and read the source from there if a restore has moved it."""
        before, core = self._cursor, self._core
        if before and self._cursor_generation == core.generation:
            return before
        cursor, was_open = core.take_cursor(self._loader.name, self)
        self._cursor, self._cursor_generation = cursor, core.generation
        self._name = Label.OCCURRENCE.format(name=self._loader.name, number=cursor.number)
        seed = core.own_seed.for_pass(self._loader.name, self._name, was_open)
        if cursor is not before or cursor.batches != self._consumed or seed != self._root_seed:
            self._root_seed = seed
            self._open_source(cursor, was_open)
        return cursor

    def _open_source(self, cursor: Cursor, resumed: bool) -> None:
        attempt, name = self._attempt, self._loader.name
        seeds = partial(stream, self._root_seed)
        lanes = range(attempt.settings.lanes)
        pass_spec = PassSpec(
            number=cursor.number,
            order_seed=seeds(Seed.ORDER, name) + cursor.number,
            sample_seeds=[seeds(Seed.SAMPLES, name, n) + cursor.first_batch for n in lanes],
            own_lanes=attempt.own_lanes,
            resumed=resumed,
            warnings=self._warnings,
            batches_done=cursor.batches,
            samples_done=cursor.samples,
            unreadable=self._core.skips.known_unreadable(self._name),
            resumes_within=attempt.settings.resume_at != "epoch",
        )
        if self._batches:
            self._batches.close()
        self._batches, self._consumed = self._loader.source.read(pass_spec), cursor.batches


class LoaderState:
    """What is behind one loader: its source, and the batch that the script was last handed."""

    def __init__(self, name: str, training: bool, spec: LoaderSpec, loaders: "Loaders") -> None:
        self.name, self.training, self.spec, self.core = name, training, spec, loaders.core
        self.source, self.collation = spec.source(self.core.show), spec.collation
        self.issued: IssuedBatch | None = None
        # For each batch that is fetched ahead: the source's state from before it was read.
        self.unconsumed: collections.deque[dict[str, Any]] = collections.deque()
        self._attempt, self._convert = self.core.attempt, loaders.convert

    def accept(self, pass_name: str, batch: Batch, shared: bool = True) -> "IssuedBatch | None":
        """Account for a batch's unreadable samples. None if it has no others.

        Ranks that share a batch take every one, as each knows only its own lanes.
        """
        if batch.unreadable:
            self.core.skips.unreadable(self.name, self.source.sample_count(), pass_name, batch)
        is_empty = len(batch.unreadable) == batch.samples
        if is_empty and not (shared and self._attempt.group.size > 1):
            return None
        return IssuedBatch(batch, self.name, self.source, self.collation)

    def hand_out(self, issued: "IssuedBatch") -> Any:
        """Return the batch as the script gets it, and remember it for `Loaders.find`."""
        self.issued = issued
        several_lanes = self.training and len(self._attempt.own_lanes) > 1
        batch = issued.for_script(self._attempt.device, several_lanes)
        return self._convert(batch) if self._convert else batch

    def look(self) -> Generator[Any, None, None]:
        """Yield the batches of the script's own pass over a loader that is not for training."""
        with closing(self.validate(each_once=False)) as batches:
            for issued in batches:
                self._attempt.generators.seed(issued.lanes[0].compute_seed)
                yield self.hand_out(issued)

    def validate(self, each_once: bool) -> Generator["IssuedBatch", None, None]:
        """Yield the batches of a pass that is no part of the position.

        With `each_once`, the ranks share each batch, and every sample comes exactly once.
        """
        attempt, core = self._attempt, self.core
        number = core.count(Tally.VALIDATION_PASS.format(loader=self.name))
        step = core.position.step
        name = Label.VALIDATION_PASS.format(loader=self.name, step=step, number=number)
        lanes = range(attempt.settings.lanes if each_once else 1)
        seeds = partial(stream, core.own_seed.for_validation(on_all_ranks=each_once))
        pass_spec = PassSpec(
            number=core.position.epoch,
            order_seed=seeds(Seed.ORDER, name),
            sample_seeds=[seeds(Seed.SAMPLES, name, lane) for lane in lanes],
            own_lanes=attempt.own_lanes if each_once else lanes,
            each_once=each_once,
            training=False,
            unreadable=core.skips.known_unreadable(name),
        )
        with core.validating(), closing(self.source.read(pass_spec)) as batches:
            for batch in batches:
                if core.probe and core.probe.ends_validation(batch.number):
                    return
                core.validated_batch(on_all_ranks=each_once)
                if issued := self.accept(name, batch, shared=each_once):
                    yield issued

    def sizes(self) -> dict[str, int | None]:
        """Return the numbers that, if they change on a resume, change the batches."""
        size = self.spec.batch_size
        return {
            LoaderKey.BATCH_SIZE: size and int(size),
            LoaderKey.SAMPLES: self.source.sample_count(),
        }

    def source_state(self) -> dict[str, Any]:
        """Return the source's state after the last batch that was consumed."""
        return self.unconsumed[0] if self.unconsumed else self.source.state_dict()


class Loaders:
    """A run's loaders, by name. Their sources' state is a part of every snapshot."""

    def __init__(self, core: Core, convert: Callable[[Any], Any] | None) -> None:
        """`convert` turns each batch into the values of a framework other than torch."""
        self.core, self.convert = core, convert
        self._loaders: dict[str, LoaderState] = {}
        self._lasting: set[str] = set()  # the names of those made outside any loop
        self._taken: set[str] = set()
        self._scope_number = core.scope_number
        self._has_workers = False
        core.state.add_part(Part.LOADERS, self)
        core.resources.callback(self._close)

    def add(self, name: str | None, training: bool, spec: LoaderSpec) -> LoaderState:
        """Add a loader. One that is made anew in every epoch gets the same name in each."""
        if self._scope_number != self.core.scope_number:
            self._scope_number, self._taken = self.core.scope_number, set(self._lasting)
        stem = Label.TRAINING_LOADER if training else Label.VALIDATION_LOADER
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        name = name or next(name for name in names if name not in self._taken)
        self._taken.add(name)
        if self.core.scope == Scope.OUTSIDE:
            self._lasting.add(name)
        self._watch(name, training, spec)
        if spec.worker_options.get("num_workers") and not self._has_workers:
            self._has_workers = True
            end_attempt_if_worker_is_killed(self.core.attempt)
        if self.core.attempt.first_format == 1:
            spec = dataclasses.replace(spec, seeds_named=False)
        self._loaders[name] = LoaderState(name, training, spec, self)
        return self._loaders[name]

    def _watch(self, name: str, training: bool, spec: LoaderSpec) -> None:
        """Have changes to the data set saved, apart from what the source itself saves."""
        script = self.core.state.script
        is_read_here = not spec.is_indexed and not spec.worker_options.get("num_workers")
        # A validation's source is not saved. But no stream of the script's is then in mid-pass.
        is_read_here &= training or not is_own_module(type(spec.dataset).__module__)
        saved_by_source = [spec.sampler, spec.batch_sampler, spec.dataset if is_read_here else None]
        script.ignored[name] = saved_by_source
        if self.core.scope == Scope.OUTSIDE:
            script.data[f"{name}.dataset"] = spec.dataset
            script.data[f"{name}.collate_fn"] = spec.collate_fn

    def find(self, batch: object) -> "IssuedBatch | None":
        """Recognise a batch that the script has handed back unchanged, so that it can be split."""
        for loader in self._loaders.values():
            if loader.issued and loader.issued.is_same(batch):
                return loader.issued
        return batch._issued if isinstance(batch, OpaqueBatch) else None

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {LoaderKey.SOURCE: loader.source_state(), **loader.sizes()}
            for name, loader in self._loaders.items()
            if loader.training
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._loaders.keys():
            self._loaders[name].source.load_state_dict(state[name][LoaderKey.SOURCE])
            for key, now in self._loaders[name].sizes().items():
                if name in self._lasting and state[name][key] != now:
                    self.core.state.changes.append((f"{name}/{key}", state[name][key], now))

    def _close(self) -> None:
        for loader in self._loaders.values():
            loader.source.close()
            loader.issued = None  # A library may count a batch that is alive at exit as its leak.


class IssuedBatch:
    """The lanes of one batch, with the means to fetch their samples again."""

    def __init__(self, batch: Batch, loader: str, source: Source, collation: Collation) -> None:
        self.batch, self.loader, self.source, self.collation = batch, loader, source, collation
        self.lanes = batch.lanes
        self._fingerprint: Fingerprint | None = None

    def for_script(self, device: torch.device, several_lanes: bool) -> Any:
        """Return the plain batch on the device if there is one, and else an `OpaqueBatch`."""
        if several_lanes:
            return OpaqueBatch(self, "This process has several lanes of the batch")
        if not self.lanes:
            return OpaqueBatch(self, "The batch is too short to give this process a sample")
        lane = self.lanes[0]
        try:
            lane.data = to_device(lane.data, device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            if lane.data is not TooLarge and lane.data is not Unread:
                self._fingerprint = Fingerprint(lane.data)
                return lane.data
        return OpaqueBatch(self, "This batch does not fit in memory as a whole")

    def is_same(self, value: object) -> bool:
        return self._fingerprint is not None and self._fingerprint.matches(value)


class OpaqueBatch:
    """A batch that only `run.update` or `run.lanes` can open."""

    def __init__(self, issued: IssuedBatch, reason: str) -> None:
        self._issued, self._reason = issued, reason

    def __repr__(self) -> str:
        return f"<a batch in {len(self._issued.lanes)} lanes, for run.update or run.lanes>"

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UsageError(
            f"{self._reason}, so the loop cannot look inside it. Pass it whole to "
            "run.update(optimizer, loss_fn, batch) and unpack it in loss_fn, "
            "or write `for lane in run.lanes(batch)`."
        )

    __iter__ = __getitem__ = __setitem__ = __len__ = __contains__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, arguments: Any = (), *_: Any, **__: Any
    ) -> Any:
        lanes = next((item for item in arguments if isinstance(item, OpaqueBatch)), None)
        return lanes._refuse() if lanes is not None else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Debuggers and `copy` look for these.
            raise AttributeError(name)
        self._refuse()
