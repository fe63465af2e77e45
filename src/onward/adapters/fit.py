"""One call of another library's training method, as one loop of a run. Adapters build on it."""

import contextlib
import enum
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from onward.adapters.buckets import Buckets
from onward.adapters.patches import Patches
from onward.adapters.reading import Reading
from onward.config.settings import Settings, flag
from onward.errors import OnwardError, announce
from onward.format import Event, FitKey, Part
from onward.loop.core import Core, EndReason, Scope
from onward.protocol.messages import RankInfo
from onward.protocol.status import Phase
from onward.runs.paths import RunPaths
from onward.runs.record import read_record
from onward.store.snapshots import SnapshotFiles
from onward.tensors.devices import make_current, make_deterministic
from onward.tensors.distributed.group import DistributedGroup, Group, choose_backend
from onward.tensors.memory import apply_cap
from onward.tensors.seeds import UnseededGenerators
from onward.worker.connection import supervisor_connection
from onward.worker.frameworks import Framework
from onward.worker.run import Run, core_of
from onward.worker.start import current_run, is_in_new_trial, start_for

# The trainer has settings of its own for these.
_NO_EFFECT = ("device", "precision", "strategy", "backend")


class Turn(enum.Enum):
    """What the trainer is to do after a safe point."""

    TRAIN = enum.auto()
    SKIP = enum.auto()  # Read the step's batches and leave them out, as the journal says.
    END_EPOCH = enum.auto()  # `onward check` cuts the epoch short.


class WasOver(BaseException):
    """Leaves a fit that an earlier attempt has finished, once its end is restored."""


class TrainersProcess(Framework):
    """Sets up a process whose device, threads and seeds the script and its trainer have chosen."""

    seeds_script = False
    early = "before its imports are done; put them first"

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")

    def set_up(
        self, settings: Settings, rank_info: RankInfo, supervised: bool
    ) -> tuple[torch.device, Group]:
        if settings.deterministic:
            make_deterministic()
        device = make_current(self._device)
        if rank_info.size == 1:
            return device, Group()
        backend = choose_backend("auto", device)
        rank, size, address = rank_info.rank, rank_info.size, rank_info.address
        return device, DistributedGroup(rank, size, address, backend, supervised)

    def prepare(self, core: Core, threads: int) -> None:
        attempt = core.attempt
        attempt.generators = UnseededGenerators(attempt.device)
        if attempt.settings.memory_cap:
            apply_cap(attempt.settings.memory_cap, attempt.device)
        idle = [n for n in _NO_EFFECT if getattr(attempt.settings, n) != getattr(Settings, n)]
        if idle:
            attempt.say(f"ignoring {', '.join(map(flag, idle))}: the script's trainer decides that")


class Fit:
    """Tells the core what a library's trainer does, and saves what that trainer keeps to itself.

    A subclass wraps the trainer's methods, for this one call, so that they come here in this order:

        begin, then for each epoch: begin_epoch, next_step before each step, end_epoch

    A step is one optimizer step, with the evaluation and the save that follow it. So no safe point
    lies between those, and a resume skips none.

    A resume restores twice, as it does for a script's own loop. `begin` puts the trainer at the top
    of the interrupted epoch, whose hooks then run again. The first `next_step` replays the loaders
    up to the saved batch, and restores the rest. The trainer's own way to resume is never used.

    The script's generators are saved and never seeded, so the training is that of plain `python`.
    """

    library: ClassVar[str]
    tested: ClassVar[str]  # the series of that library, such as "2.6"
    _said: ClassVar[set[str]] = set()

    def __init__(self, run: Run, trainer: Any) -> None:
        self.run, self.trainer = run, trainer
        self.core = core = core_of(run)
        self.attempt, self.status = core.attempt, core.attempt.status
        self.patches = Patches()
        self.reading = Reading(core, self.patches, self.batches_ahead)
        self.saved: dict[str, Any] = {}  # of this fit, by an earlier attempt, until it has arrived
        self.is_inherited = False  # whether that was the parent's, whose files are not ours
        self.batches = 0  # that the trainer has used in this epoch
        self.result: Any = None
        self._own_checkpoint: list[Any] | None = None
        self._named_files: list[str] = []  # to the mirror
        self._label: str | None = None  # of the epoch's pass, once that has begun
        self._top: dict[str, Any] | None = None
        self._buckets = Buckets(None, 1)
        self._is_replaying = self._has_saved_start = False
        self._number = core.loops_entered  # of this loop
        self._site: object = None

    # What a subclass provides

    @classmethod
    def version(cls) -> str:
        raise NotImplementedError

    @classmethod
    def framework(cls, trainer: Any = None) -> Framework:
        """Return what sets up the process for this trainer, or before there is one."""
        raise NotImplementedError

    @classmethod
    def obstacle(cls, trainer: Any, *arguments: Any, **keywords: Any) -> str | None:
        """Name what keeps this fit from being made exact, if anything does."""
        raise NotImplementedError

    @classmethod
    def settings(cls, trainer: Any) -> dict[str, Any]:
        """Return the settings that follow from the trainer's own."""
        return {}

    @classmethod
    def seed_if_unseeded(cls, seed: int) -> None:
        """Seed what the library draws from beside the global generators, unless the script has."""

    @classmethod
    def is_side_fit(cls, trainer: Any) -> bool:
        """Tell whether this call only tries something out, and is no training to save."""
        return False

    def site(self, *arguments: Any, **keywords: Any) -> object:
        """Return what is equal when an interrupted fit is called again."""
        return id(self.trainer)

    def train(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Wrap the trainer's methods, and call its own."""
        raise NotImplementedError

    def progress(self) -> dict[str, Any]:
        """Return a copy of the trainer's counters. They are also kept for the top of the epoch."""
        raise NotImplementedError

    def set_progress(self, progress: dict[str, Any]) -> None:
        raise NotImplementedError

    def trainer_state(self) -> dict[str, Any]:
        """Return the rest of what the trainer keeps, but for the objects given to `begin`."""
        raise NotImplementedError

    def set_trainer_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def files_to_read_again(self) -> list[Any]:
        """Return the paths of the trainer's own checkpoints that it may load, such as its best."""
        return []

    def batches_ahead(self) -> int:
        """Return how many batches the trainer fetches before it needs them."""
        return 0

    def replica(self) -> object:
        """Return the model in its outermost wrapper."""
        return None

    # The call

    @classmethod
    def call(
        cls, run: Run | None, method: Callable[..., Any], trainer: Any, /, *given: Any, **named: Any
    ) -> Any:
        """Call a trainer's method as a loop of the run, or as it is where that cannot be done."""
        if not cls.is_side_fit(trainer) and (run := cls._run_for(run, trainer, given, named)):
            return cls(run, trainer)._call(method, given, named)
        return method(trainer, *given, **named)

    @classmethod
    def _run_for(cls, attached: Run | None, trainer: Any, given: Any, named: Any) -> Run | None:
        """Return the run that a fit belongs to, after starting it if the script has none."""
        run, supervisor = attached or current_run(), supervisor_connection()
        if run and core_of(run).scope != Scope.OUTSIDE:
            return None  # It is a part of a step or an epoch of the script's own loop.
        if not attached and not (supervisor and supervisor.is_this_process):
            return None
        if obstacle := cls._untested(is_far=True) or cls.obstacle(trainer, *given, **named):
            if supervisor and not run:
                supervisor.status.alive(Phase.SCRIPT)  # Its start-up is over.
            cls._say_once(
                f"Onward cannot resume {obstacle} exactly, so it only restarts this script, which "
                "has to go on from its own checkpoints"
            )
            return None
        if untested := cls._untested(is_far=False):
            cls._say_once(f"Onward is taking part in {untested}; `onward check` tries it out")
        if run and (attached or not is_in_new_trial()):
            return run
        assert supervisor
        return start_for(supervisor, cls.framework(trainer), **cls.settings(trainer))

    @classmethod
    def _untested(cls, is_far: bool) -> str | None:
        """Describe the library if its major version, or else its minor one, is untested."""
        found, parts = cls.version(), 1 if is_far else 2
        if found.split(".")[:parts] == cls.tested.split(".")[:parts]:
            return None
        return f"{cls.library} {found} (it was tested with {cls.tested})"

    @classmethod
    def _say_once(cls, text: str) -> None:
        if text not in cls._said and os.environ.get("RANK", "0") == "0":
            cls._said.add(text)
            announce(text)

    def _call(self, method: Callable[..., Any], given: Any, named: Any) -> Any:
        core, attempt = self.core, self.attempt
        self._site = self.site(*given, **named)
        attempt.set_up.at_loop()  # The trainer's own set-up depends on the saved state.
        core.approach_loop(self._site)
        self._number = core.loops_entered
        self._look_ahead()
        seeded, attempt.generators = attempt.generators, UnseededGenerators(attempt.device)
        try:
            with self.patches:
                self.result = self.train(method, *given, **named)
            if core.loop:
                core.end_loop(EndReason.BREAK)  # for good, as the trainer has had its last word
                attempt.refuse_if_over()
                core.save_early_exit()
        except WasOver:
            if not attempt.is_resuming:
                attempt.say("this training was finished before, and is not repeated")
                if core.probe and core.probe.ends_loop():  # It was `onward check` that ended it.
                    core.probe.after_loop()
        except BaseException:
            if core.loop:
                core.end_loop(EndReason.ERROR)
            raise
        finally:
            attempt.generators = seeded
        return self.result

    def _look_ahead(self) -> None:
        """Read this fit's saved state ahead of the restore. The trainer's set-up depends on it."""
        if files := self.core.state_for_next_loop():
            saved = self.core.state.saved_part(files, Part.FIT, of_this_rank=True)
            if saved and saved[FitKey.LOOP] == self._number:
                self.saved, self._has_saved_start = saved, True
                self.reading.expect(saved[FitKey.LOADERS])
                self.is_inherited = _is_from_parent(files, self.attempt.folder.pinned)

    @property
    def saved_moment(self) -> dict[str, Any]:
        """The progress that the first restore will set: that of the interrupted epoch's top."""
        moment = self.saved and (self.saved[FitKey.TOP_OF_EPOCH] or self.saved[FitKey.NOW])
        return moment[FitKey.PROGRESS] if moment else {}

    def own_checkpoint(self, asked: Any) -> Any:
        """Return the script's own checkpoint to begin from: on a resume, the one of the first time.

        A later one, which "the last" may be by then, would be from steps that are to be redone. If
        the first is gone or rewritten, the saved state has all that it gave.
        """
        if self.saved:
            first = self._own_checkpoint = self.saved[FitKey.OWN_CHECKPOINT]
            if first and first != _stamp(first[0]):
                self.patches.set(self.core.tracked, "declares_as_before", False)
                return None
            return first and first[0]
        self._own_checkpoint = _stamp(asked) if asked else None
        return asked

    @property
    def has_own_checkpoint(self) -> bool:
        return self._own_checkpoint is not None

    # The loop

    def begin(
        self, tracked: Mapping[str, object], watched: Mapping[str, object], ignored: list[object]
    ) -> None:
        """Enter the loop, and restore. Raises `WasOver` if this fit has been finished.

        `tracked` are the model and the optimizers. Of the `watched` objects, such as callbacks,
        whatever changes is saved. The `ignored` ones are not looked into.
        """
        core, script = self.core, self.core.state.script
        known = set(map(id, core.tracked.objects.values()))
        is_new = not core.tracked.frozen
        for name, value in tracked.items():
            if id(value) not in known:
                is_taken = is_new and name in core.tracked.objects
                self.run.track(**{f"trainer.{name}" if is_taken else name: value})
        self.patches.set(script, "asks_for_batches", False)
        self._buckets = Buckets(self.replica(), self.attempt.group.size)
        self.patches.callback(self._buckets.close)
        script.data |= watched
        script.ignored[Part.FIT] = ignored
        core.state.add_part(Part.FIT, self, per_rank=True)
        if not core.begin_loop(site=self._site):
            raise WasOver

    def begin_epoch(self, total: int | None) -> None:
        """Pass the top of an epoch. `total` is the number of steps that the whole fit will make."""
        self._label, position = None, self.core.position
        self.batches, is_within = 0, bool(self.saved and self.saved[FitKey.TOP_OF_EPOCH])
        if self.saved and not is_within:
            self._arrive()
        self._top = self.moment()
        self.core.begin_epoch(None)
        self.status.last_step = position.step - position.loop_step + total if total else 0

    def next_step(self, batches: Iterator[Any]) -> Turn:
        """End the open step, pass the safe point, and begin the next.

        After a resume, the `batches` that this epoch has used are first fetched and dropped.
        """
        core = self.core
        if core.step_owner is self:
            core.end_step()
        if self._label is None:
            if self.saved:
                self._replay(batches)
            self._is_replaying = True
            self._label = core.begin_pass(Part.FIT)
            self._is_replaying = False
            self._arrive()
        assert self._label
        done = core.position.step - core.position.epoch_began_at
        is_cut = bool(core.probe and core.probe.ends_pass(done, drives=True))
        self._buckets.settle()
        if not core.position.loop_step and not self._has_saved_start:
            # Or a relaunch might take what this fit has saved for the script's starting state.
            core.snapshots.request_save()
            self._has_saved_start = True
        core.request_step(self._label, exhausted=is_cut)
        if is_cut:
            return Turn.END_EPOCH
        return Turn.TRAIN if core.begin_step(self) else Turn.SKIP

    def end_epoch(self) -> bool:
        """End the epoch, and return whether a probe wants the fit to end here."""
        self.core.end_epoch()
        self._buckets.settle()
        return self.core.is_loop_over()

    def _replay(self, batches: Iterator[Any]) -> None:
        for _ in range(self.saved[FitKey.BATCHES]):
            self.status.alive(Phase.STARTUP)
            next(batches, None)

    def _arrive(self) -> None:
        self.saved = {}
        self.reading.arrive()

    def validated_batch(self) -> None:
        """Show a sign of life within an evaluation."""
        self.status.phase = Phase.VALIDATION
        self.core.validated_batch(on_all_ranks=False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record those of the trainer's metrics that are single numbers."""
        self.core.log({name: v for name, v in values.items() if name != "step" and is_scalar(v)})

    # The state

    def moment(self) -> dict[str, Any]:
        """Return where the trainer stands, and the generators' states."""
        return {
            FitKey.GENERATORS: self.attempt.generators.get_state(),
            FitKey.PASSES: self.reading.pass_counts(),
            FitKey.PROGRESS: self.progress(),
        }

    def set_moment(self, moment: Mapping[str, Any]) -> None:
        self.set_progress(moment[FitKey.PROGRESS])
        self.reading.set_pass_counts(moment[FitKey.PASSES])
        self.attempt.generators.set_state(moment[FitKey.GENERATORS])

    def _name_files_to_mirror(self) -> None:
        """Journal the files that this state refers to, as an empty machine would lack them."""
        attempt = self.attempt
        if attempt.settings.mirror and attempt.group.is_rank_zero and not attempt.is_resuming:
            named = (str(path) for path in self.files_to_read_again() if path)
            paths = sorted({os.path.abspath(path) for path in named if "://" not in path})
            if paths != self._named_files:
                self._named_files = paths
                attempt.log_event(Event.OWN_CHECKPOINTS, loop=self._number, paths=paths)

    def state_dict(self) -> dict[str, Any]:
        self._name_files_to_mirror()
        return {
            FitKey.LOOP: self._number,
            FitKey.NOW: self.moment(),
            FitKey.TOP_OF_EPOCH: self._top if self.core.position.within else None,
            FitKey.TRAINER: self.trainer_state(),
            FitKey.LOADERS: self.reading.state_dict(),
            FitKey.BATCHES: self.batches,
            FitKey.OWN_CHECKPOINT: self._own_checkpoint,
            FitKey.GRADIENT_ORDER: self._buckets.order,
            FitKey.RESULT: self.result,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state[FitKey.LOOP] != self._number:  # The end of this fit has not been kept.
            return
        top = None if self._is_replaying else state[FitKey.TOP_OF_EPOCH]
        self._buckets.act_out(state[FitKey.GRADIENT_ORDER])
        self.set_trainer_state(state[FitKey.TRAINER])
        self.set_moment(top or state[FitKey.NOW])
        self.batches, self.result = state[FitKey.BATCHES], state[FitKey.RESULT]


def _is_from_parent(saved: SnapshotFiles, run: RunPaths) -> bool:
    """Tell whether a state was saved before this run was forked from another."""
    with contextlib.suppress(OnwardError):
        record = read_record(run.record)
        return record.parent is not None and saved.time < record.created
    return False


def _stamp(checkpoint: Any) -> list[Any]:
    """Return a checkpoint's name, with what changes if it is rewritten or removed."""
    return [str(checkpoint), os.stat(checkpoint).st_mtime_ns if os.path.exists(checkpoint) else 0]


def is_scalar(value: Any) -> bool:
    """Tell whether a metric is a single number."""
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))
