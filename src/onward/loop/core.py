"""The core: the one class that moves a run's position, and restores and saves its state."""

import contextlib
import enum
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from onward.data.batch import Batch
from onward.errors import OnwardError, UsageError
from onward.format import Event, Label, Moment, Part, RestorePoint, Seed, Tally
from onward.introspect.cells import running_cell
from onward.introspect.unwinding import Lines
from onward.loop.attempt import Attempt
from onward.loop.errors import Interrupted
from onward.loop.fingerprints import WeightSampler
from onward.loop.guards import LeakGuard, NonFiniteGuard
from onward.loop.kernels import KernelWatch
from onward.loop.loop_ends import LoopEnds
from onward.loop.metrics import MetricLog
from onward.loop.own_seed import OwnSeed
from onward.loop.position import Cursor, LoaderProgress, dump_position, parse_position
from onward.loop.skips import Skips
from onward.loop.snapshots import Snapshots
from onward.loop.starting_weights import StartingWeights
from onward.loop.state import State
from onward.loop.stop_signals import StopSignals
from onward.loop.unseen_training import UnseenTraining
from onward.protocol.messages import ResumePoint
from onward.protocol.status import FINGERPRINT, RING_SIZE, Phase
from onward.runs.paths import BEST
from onward.store.snapshots import SnapshotFiles


class Scope(enum.Enum):
    """The innermost construct that the script is in, steps aside."""

    OUTSIDE = enum.auto()
    LOOP = enum.auto()
    EPOCH = enum.auto()


class EndReason(enum.Enum):
    """Why a loop has ended."""

    FINISHED = enum.auto()  # It reached its bound, and goes on if the bound is raised.
    BREAK = enum.auto()  # The script left it, for good.
    ERROR = enum.auto()  # An exception left it, so the state is from the middle of a step.
    UNKNOWN = enum.auto()  # It counts as BREAK once the script is seen to live on.


@dataclass(frozen=True, eq=False)
class OpenLoop:
    """One entry into a loop."""

    max_steps: int | None
    site: object  # equal for two entries into the same loop of the script


class Probe:
    """Looks into a worker for `onward check`, `replay` or `fork`, and may shorten its loops.

    This base class does nothing. The answers of a subclass must follow from the position, so that
    they are the same on all ranks and after a restart.
    """

    def at_safe_point(self) -> None:
        """Look at the state. At a loop's end, this comes before the save."""

    def before_step(self) -> None:
        """Act after a safe point that lies before a step or an epoch, and not at a pass's end."""

    def after_loop(self) -> None:
        """Act once the end of a loop is saved, before the script goes on."""

    def at_end(self) -> None:
        """Look at the state that the script has ended with."""

    def on_crash(self, error: BaseException) -> None:
        """Act on an exception that has ended the script."""

    def ends_pass(self, done: int, drives: bool) -> bool:
        """Tell whether a training pass is to end after so many turns."""
        return False

    def ends_validation(self, done: int) -> bool:
        """Tell whether a validation is to end after so many batches."""
        return False

    def ends_loop(self) -> bool:
        """Tell whether the open loop is to end now, as if it had reached its bound."""
        return False


class Core:
    """Owns the position, and is told what the training loop does.

    `run.epochs`, `run.steps` and the loaders make these calls, and so may any other trainer, on
    all ranks alike. `scope` is the state that they move through:

        OUTSIDE --begin_loop--> LOOP --begin_epoch--> EPOCH
        OUTSIDE <--end_loop---- LOOP <--end_epoch---- EPOCH

    In LOOP, a step is `safe_point`, `begin_step`, `end_step`. In EPOCH, steps belong to a pass:
    `begin_pass`, then for each step `request_step`, `begin_step`, `end_step`, and last `end_pass`.
    While a step is open, `step_owner` is set. `end_loop` may come in any state but OUTSIDE.

    Across these lies a second state: an attempt with saved state begins by *resuming*.
    `begin_loop` restores the state, and turns away the loops that were over. If the state was
    taken within a pass, `begin_pass` turns away the passes before it and restores once more.
    `finish_resume` ends the resuming; only from then on is anything logged or saved.

    Snapshots, stops and the guards' checks happen only at safe points, when no step is open.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.position, self._status = attempt, attempt.position, attempt.status
        self.state = State(attempt)
        self.tracked, self._script = self.state.tracked, self.state.script
        self.metrics = MetricLog(attempt)
        self.snapshots = Snapshots(attempt, self.state, self.metrics)
        self.skips = Skips(attempt)
        self.nonfinite = NonFiniteGuard(attempt, self.tracked, self.skips)
        self.leaks = LeakGuard(attempt, self.snapshots)
        self.kernels = KernelWatch(attempt, self.tracked)
        self.starting_weights = StartingWeights(attempt)
        self.own_seed = OwnSeed(attempt, self.state)
        self.unseen_training = UnseenTraining(attempt, self.tracked)
        self.probe: Probe | None = None
        self.resources = contextlib.ExitStack()  # closed by `close`
        self.weight_sampler = WeightSampler(attempt, self.tracked)
        self._ring = memoryview(self._status.ring)
        self.resources.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        self.state.add_part(Part.POSITION, self)
        self.state.add_part(Part.METRICS, self.metrics)
        self.state.add_part(Part.SKIPS, self.skips, per_rank=True)

        self.scope = Scope.OUTSIDE
        self.scope_number = 0  # rises with every change of scope
        self.loop: OpenLoop | None = None
        self.loops_entered = 0
        self.interrupted: OpenLoop | None = None  # a loop that an exception has ended
        self.interrupted_in: Lines | None = None  # of the script, if that is known
        # For a caller that enters an interrupted loop again: its first step needs a way back too.
        self.snapshot_on_entry = False
        # For a caller that enters an empty loop only to learn how far the run has come.
        self.restores_newest = False
        self.step_owner: object = None  # whoever began the open step
        self.step_name: str = Label.TRAINING_LOADER  # the prefix of its metrics
        self.is_validating = False
        # Rises with every change of scope and every restore. Open passes then look their cursors
        # up again, since those may have been replaced.
        self.generation = 0

        self._loop_ends = LoopEnds(attempt)
        self._revision_at_entry = 0  # of the position, when the last loop was entered
        self._rewound_from: int | None = None  # the step
        self._has_rewound = False  # for the loop that is about to be entered
        self._stop_signals = StopSignals(attempt)
        self._hand_written = self.tracked.hand_written
        self._skipped_steps = attempt.decisions(Event.SKIPPED_STEP)
        self._max_steps: int | None = None
        self._epochs_left: int | None = None  # this one included
        self._resume_pass: str | None = None  # the pass at which resuming ends
        self._occurrences: Counter[str] = Counter()
        # By loader and pass number: who reads an open cursor, and in which generation.
        self._readers: dict[tuple[str, int], tuple[object, int]] = {}
        self._unsaved_exit: Scope | None = None  # where a loop was left early, until that is saved
        self._pass_has_raised = False  # since the last safe point
        self._pass_error: BaseException | None = None  # what has left a pass's steps untrained

    # Loops

    def approach_loop(self, site: object) -> None:
        """Settle what the next loop goes on from, for a trainer that has to know beforehand."""
        attempt = self.attempt
        self.abandon_loop()
        earlier = self.interrupted
        is_rewinding = bool(earlier and (self.snapshots.stopped_with or earlier.site == site))
        if attempt.host:  # In a notebook, it is the user who has chosen to go on.
            attempt.refuse_if_over()
            if earlier and not is_rewinding:
                raise attempt.end_with(Interrupted("a loop"))
        attempt.ended_by = self._pass_error = None
        if is_rewinding:
            self._rewind()
            self._has_rewound = True

    def state_for_next_loop(self) -> SnapshotFiles | None:
        """Return the files that `begin_loop` is going to restore, if any."""
        target, number = self.attempt.resume_target, self.loops_entered
        if target and self.state.position_in(target).loop > number:
            return self._loop_ends.find(number) or target
        return target

    def begin_loop(self, max_steps: int | None = None, site: object = None) -> OpenLoop | None:
        """Enter a loop, restoring saved state if there is any. None if it is over for good.

        Entering an interrupted loop again, at the same `site`, goes back to the newest snapshot.
        """
        attempt, position = self.attempt, self.position
        attempt.set_up.before_use()
        self.approach_loop(site)
        is_rewinding, self._has_rewound = self._has_rewound, False
        self.save_early_exit(even_if_interrupted=True)
        number = self.loops_entered
        self.loops_entered += 1
        self.own_seed.begin_loop(number)
        if number and not attempt.is_resuming:
            self._loop_ends.keep(number - 1, is_empty=position.revision == self._revision_at_entry)
        self._revision_at_entry = position.revision
        if self.tracked.is_open:
            self.tracked.freeze(is_new=not attempt.is_resuming)
        self.starting_weights.loop_begins()
        self._hand_written.forget()
        self.state.note_identities(RestorePoint.LOOP)
        self._script.begin_loop(number, is_rewinding)
        attempt.set_up.at_loop()
        self._status.loop_at = self._status.loop_at or time.monotonic()
        if attempt.resume_target:
            saved = self.state.position_in(attempt.resume_target)
            if saved.loop > number:
                self._pass_finished_loop(number)
                return None
            if saved.loop == number and (saved.loop_step or saved.loop_epoch or saved.loop_left):
                self._revision_at_entry = -1  # This loop has moved, in an earlier attempt.
            self._restore(RestorePoint.LOOP)
            if position.loop_left:
                self.finish_resume()
                self._close_loop(EndReason.FINISHED)
                return None
        elif number == 0:
            self._begin_training()
            self.state.warn_of_lost_weights()
            self.kernels.begin_loop()
        if position.loop != number:
            position.loop, position.loop_step, position.loop_epoch = number, 0, 0
            position.loop_left, position.within, position.cut = False, None, None
            position.epoch_began_at = position.step
            position.steps_in_epoch.clear()
        self.loop = OpenLoop(max_steps, site)
        self._max_steps, self._epochs_left = max_steps, None
        self._status.in_loop = True
        self._enter(Scope.LOOP)
        if self.snapshot_on_entry and not attempt.is_resuming:
            self.snapshots.take_waiting()
        return self.loop

    def end_loop(self, reason: EndReason, lines: Lines | None = None) -> None:
        """Leave the open loop, and save its end unless that may be the middle of a step."""
        if reason != EndReason.FINISHED:
            self.end_if_signalled(is_leaving=True)
        else:
            self._refuse_to_go_on()
        if self.attempt.ended_by or self._pass_error:
            reason = EndReason.ERROR
        if reason == EndReason.FINISHED:
            self._close_loop(reason)
            self._save_end_of_loop()
            return
        if reason == EndReason.UNKNOWN and self._pass_has_raised:
            reason = EndReason.ERROR
        self.interrupted = self.loop if reason == EndReason.ERROR else None
        self.interrupted_in, self._unsaved_exit = lines, self.scope
        self._close_loop(reason)
        self._pass_error = None  # Only now, as its frames may hold the loop's generator.
        if reason == EndReason.BREAK:
            # Python discards what a closing generator raises. The next such call tries again.
            with contextlib.suppress(Exception):
                self.save_early_exit()

    def abandon_loop(self) -> None:
        """End the open loop, if any: the script has moved on, though it holds the iterator."""
        if self.loop:
            self.end_loop(EndReason.UNKNOWN)

    def end_if_signalled(self, is_leaving: bool = False) -> None:
        """End the attempt as a stop, if the script is quitting on a stop signal that it handled."""
        if code := self._stop_signals.heard_by_script(is_leaving):
            self.attempt.ended_by = self.attempt.ended_by or SystemExit(code)

    def _refuse_to_go_on(self) -> None:
        """Keep a script from training on after it has caught what ended a pass or the attempt."""
        self.attempt.ended_by = self.attempt.ended_by or self._pass_error
        self.attempt.refuse_if_over()

    def save_early_exit(self, even_if_interrupted: bool = False) -> None:
        """Save the end of a loop that the script has left early, if that is still to do."""
        if self._unsaved_exit is None or (self.interrupted and not even_if_interrupted):
            return
        self.interrupted = None
        if self._unsaved_exit == Scope.EPOCH:
            self._count_epoch()
            self._unsaved_exit = Scope.LOOP
        self.position.loop_left = True
        self.position.revision += 1
        self._save_end_of_loop()
        self._unsaved_exit = None

    @property
    def out_of_steps(self) -> bool:
        return self._max_steps is not None and self.position.loop_step >= self._max_steps

    def is_loop_over(self) -> bool:
        """Tell whether the loop has made its steps, or a probe ends it."""
        return self.out_of_steps or (self.probe is not None and self.probe.ends_loop())

    def _pass_finished_loop(self, number: int) -> None:
        """Give the code after a finished loop the state that it saw the first time."""
        if self.restores_newest:
            self._restore(RestorePoint.LOOP)
        elif not self._loop_ends.is_empty(number):
            self._restore(RestorePoint.LOOP, self._loop_ends.find(number))
        self._close_loop(EndReason.FINISHED)

    def _close_loop(self, reason: EndReason) -> None:
        self.snapshots.settle()
        self._script.end_loop(with_iterators=reason == EndReason.FINISHED)
        self.tracked.reopen()
        self.loop = None
        self._enter(Scope.OUTSIDE)
        self._status.alive(Phase.SCRIPT)
        self._seed(Seed.AFTER_LOOP, offset=self.loops_entered)
        self.own_seed.watch()

    def _save_end_of_loop(self) -> None:
        try:
            self._run_guards()
            self.snapshots.save_if_stale()
            self._status.in_loop = self.snapshots.flush() is not None
        except OnwardError as error:
            self.attempt.ended_by = error
            raise
        if self.probe:
            self.probe.after_loop()

    def _enter(self, scope: Scope) -> None:
        if self.step_owner is not None:
            self.end_step()
        self.scope = scope
        self.scope_number += 1
        self.generation += 1
        self._occurrences.clear()
        self.state.forget_buffers()
        self._stop_signals.catch(scope != Scope.OUTSIDE)
        self.own_seed.change_scope()
        self.unseen_training.watch(scope == Scope.OUTSIDE)

    # Epochs

    def begin_epoch(self, max_epochs: int | None) -> bool:
        """Begin the next epoch, or go back into an interrupted one. False at the loop's bound."""
        position = self.position
        out_of_epochs = max_epochs is not None and position.loop_epoch >= max_epochs
        if out_of_epochs or (not position.within and self.is_loop_over()):
            self.finish_resume()
            return False
        if self.attempt.is_resuming and (position.within or position.cut):
            self._resume_pass = position.within or position.cut
        else:
            self.safe_point()
        if not self.out_of_steps:
            position.cut = None
        self._epochs_left = max_epochs and max_epochs - position.loop_epoch
        self._enter(Scope.EPOCH)
        self._script.begin_epoch()
        self._status.alive(Phase.SCRIPT)
        self._seed(Seed.EPOCH, offset=position.epoch)
        self.own_seed.watch(in_epoch=True)
        return True

    def end_epoch(self) -> None:
        """End the open epoch. One that the bound on the steps has cut short does not count."""
        self._refuse_to_go_on()
        self._enter(Scope.LOOP)
        self._count_epoch()

    def _count_epoch(self) -> None:
        position = self.position
        if self.attempt.is_resuming:
            self.attempt.say(
                f"the run was saved within the pass {self._resume_pass}, "
                "which the script did not come to again; going on after that epoch"
            )
            self._restore(RestorePoint.LOOP)
            self.finish_resume()
        position.within = None
        position.revision += 1
        if not position.cut:
            position.epoch += 1
            position.loop_epoch += 1
            position.epoch_began_at = position.step
            position.steps_in_epoch.clear()

    # Passes whose turns are steps

    def label(self, name: str) -> str:
        """Number this use of a name, to tell it from the others in the same scope."""
        self._occurrences[name] += 1
        return Label.OCCURRENCE.format(name=name, number=self._occurrences[name] - 1)

    def begin_pass(self, name: str) -> str | None:
        """Begin a pass of the open epoch and return its label, or None if it was over before."""
        self._refuse_to_go_on()
        label = self.label(name)
        self.own_seed.begin_pass()
        self.state.note_identities(RestorePoint.PASS)
        self._script.begin_pass()
        if self.attempt.is_resuming:
            if label != self._resume_pass:
                self._script.end_pass(label)
                return None
            self._restore(RestorePoint.PASS)  # It undoes what the top of the epoch has done twice.
            self.finish_resume()
        return label

    def resumes_in(self, name: str) -> bool:
        """Tell whether the next pass of this name is the one in which the state was taken."""
        label = Label.OCCURRENCE.format(name=name, number=self._occurrences[name])
        return label == self._resume_pass

    def has_yet_to_arrive(self, name: str) -> bool:
        """Tell whether a resumed script asks for the interrupted pass too early in its code.

        One that fetches a batch ahead does: its first request is at another line than the later
        ones. It gets batches until it stands at the right one; the restore then undoes the rest.
        """
        is_asked_for = self.scope == Scope.EPOCH and self.step_owner is None
        if not (is_asked_for and self.resumes_in(name)):
            return False
        return self._script.has_yet_to_arrive(Moment.NOW if self.position.within else Moment.CUT)

    def request_step(self, label: str, exhausted: bool) -> bool:
        """Pass the safe point before a pass's next step. False if the loop's bound cuts it off."""
        if not self.out_of_steps:
            self.position.cut = None
        elif not exhausted:
            if not self.position.cut:
                self.position.cut = label
                self._script.mark(Moment.CUT, with_iterators=True)
            return False
        self.safe_point(label, exhausted)
        return True

    def count_inner_step(self, label: str) -> None:
        """Move on a pass that has no loader, and so no cursor."""
        steps = self.position.steps_in_epoch
        steps[label] = steps.get(label, 0) + 1

    def end_pass(self, label: str) -> None:
        """End a pass, and seed the code that follows it."""
        if label:
            self._script.end_pass(label)
        self._status.alive(Phase.SCRIPT)
        self._seed(Seed.AFTER_PASS, label, offset=self.position.epoch)

    def pass_failed(self, error: BaseException | None = None) -> None:
        """Note that a pass has raised, so that the loop's end is not taken for a `break`.

        Give the error if the pass's turns are steps. The epoch then cannot go on without them.
        """
        self._pass_has_raised, self._pass_error = True, error or self._pass_error

    def leave_pass(self, by_exception: bool) -> None:
        """Note that the script is leaving a pass in the middle of a step."""
        self.end_if_signalled(is_leaving=True)
        if by_exception:
            self.pass_failed(Interrupted("a pass"))

    # Steps

    def safe_point(self, within: str | None = None, pass_ended: bool = False) -> None:
        """Let the guards check, take a snapshot if one is due, and stop if that was asked for."""
        attempt = self.attempt
        if attempt.ended_by or self._pass_error:
            self._refuse_to_go_on()
        if attempt.resume_target:
            self.finish_resume()
        if self._status.steps_here == 1:  # The first step may have installed handlers.
            self._stop_signals.catch(True)
        self.position.within, self._pass_has_raised = within, False
        try:
            self._run_guards()
            self.snapshots.at_safe_point(pass_ended)
            if self.probe and not pass_ended:
                self.probe.before_step()
        except OnwardError as error:
            attempt.ended_by = error
            raise

    def begin_step(self, owner: object, name: str = Label.TRAINING_LOADER) -> bool:
        """Open a step and seed it. False, the step being over, if the journal says to skip it."""
        self.step_owner, self.step_name, self.is_validating = owner, name, False
        self._hand_written.stepped = False
        self._status.phase = Phase.STEP
        if self.position.step in self._skipped_steps:
            self.nonfinite.count_skipped_step()
            self.end_step()
            return False
        self.attempt.generators.seed(self.attempt.step_seeds + self.position.step)
        return True

    def end_step(self) -> None:
        """Close the open step, and count it."""
        if not self._hand_written.stepped and not self._hand_written.optimizers:
            for fingerprint in self.weight_sampler.after_step(self.generation):
                self.add_fingerprint(*fingerprint)
        position = self.position
        position.step += 1
        position.loop_step += 1
        position.revision += 1
        position.tally.clear()
        self._status.steps_here += 1
        self.step_owner = None

    def cancel_step(self) -> None:
        """Close the open step without counting it, as there has turned out to be no batch."""
        self.step_owner = None

    def count(self, what: str) -> int:
        """Count something that can happen several times in a step, and return its number."""
        tally = self.position.tally
        number = tally.get(what, 0)
        tally[what] = number + 1
        return number

    def log(self, values: Mapping[str, object]) -> None:
        """Record metrics at the current step, and keep the state if they are the best so far."""
        if self.metrics.log(values):
            self.snapshots.save_named(BEST)

    def _run_guards(self) -> None:
        self.show()
        if backlog := self.attempt.backlog:
            backlog.work_off(wait=self.probe is not None)
        self.nonfinite.at_safe_point()
        self.leaks.at_safe_point()
        if self.attempt.settings.deterministic:
            self.kernels.at_safe_point()
        if self.probe:
            self.probe.at_safe_point()

    def _seed(self, *stream: str, offset: int) -> None:
        self.attempt.generators.seed(self.attempt.seeds(*stream) + offset)

    # Cursors: how far each open pass over a training loader has come

    def take_cursor(self, loader: str, reader: object) -> tuple[Cursor, bool]:
        """Give `reader` an open cursor that nobody reads, as after a restore, or else a new one.

        Also returns whether the cursor was open before. It is valid for this `generation`.
        """
        progress = self._progress(loader)
        cursor = next((c for c in progress.open if not self._is_read(loader, c)), None)
        was_open = cursor is not None
        if cursor is None:
            cursor = Cursor(progress.passes, progress.batches)
            progress.passes += 1
            progress.open.append(cursor)
        self._readers[loader, cursor.number] = (reader, self.generation)
        return cursor, was_open

    def consume(self, loader: str, cursor: Cursor, batch: Batch | None) -> None:
        """Move a cursor past a batch that is now being used. None stands for the pass's end."""
        cursor.exhausted = batch is None or batch.last
        if batch is not None:
            cursor.batches += 1
            cursor.samples += batch.samples
            self.position.loaders[loader].batches += 1

    def release_cursor(self, loader: str, cursor: Cursor, reader: object, keep: bool) -> None:
        """Take a cursor back from its reader, and close it for good unless `keep` is set."""
        holder, generation = self._readers.get((loader, cursor.number), (None, None))
        if holder is not reader:
            return
        del self._readers[loader, cursor.number]
        if keep or generation != self.generation:
            return
        progress = self._progress(loader)
        progress.open = [other for other in progress.open if other is not cursor]
        if self._was_only_a_look() and not progress.open and progress.passes == cursor.number + 1:
            progress.passes, progress.batches = cursor.number, cursor.first_batch

    def drop_unread_cursors(self, loader: str) -> None:
        """Close the passes that earlier epochs left open, before a new one begins."""
        progress = self._progress(loader)
        progress.open = [cursor for cursor in progress.open if self._is_read(loader, cursor)]

    def _progress(self, loader: str) -> LoaderProgress:
        return self.position.loaders.setdefault(loader, LoaderProgress())

    def _is_read(self, loader: str, cursor: Cursor) -> bool:
        _, generation = self._readers.get((loader, cursor.number), (None, None))
        return generation == self.generation

    def _was_only_a_look(self) -> bool:
        """Tell whether a pass lay outside any loop and trained nothing, and so need not count."""
        if self.scope != Scope.OUTSIDE:
            return False
        return bool(self.loops_entered) or not self._hand_written.stepped

    # Validation: a pass that makes no steps, and starts over after a resume

    def refuse_to_validate(self) -> None:
        """Keep a script that has caught a pass's failure from validating, but in its clean-up."""
        if self.scope == Scope.EPOCH and not sys.exception():
            self._refuse_to_go_on()

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Run a validation pass, whose random draws leave the training's alone."""
        self.refuse_to_validate()
        before, self.is_validating = self.is_validating, True
        try:
            with self.attempt.generators.preserved(), self._status.during(Phase.VALIDATION):
                yield
        finally:
            self.is_validating = before

    def validated_batch(self, on_all_ranks: bool) -> None:
        """Count a batch of a validation, and stop here if a stop should not wait for its end."""
        self.count(Tally.VALIDATED_BATCH)
        self._status.validated_here += 1
        self.show()
        self.snapshots.during_validation(on_all_ranks)

    # Resuming

    def go_on_in_fork(self, point: ResumePoint) -> None:
        """Become a later attempt, in a fork that was made before the first loop had restored."""
        self.attempt.go_on_from(point)
        self.state.is_in_new_fork = True
        self.own_seed.look_ahead()
        self.skips.recall_decisions()
        self._stop_signals.listen()
        self.unseen_training.note_process()

    def finish_resume(self) -> None:
        """Check that the restored state fits, and turn logging and saving back on."""
        if self.attempt.is_resuming:
            self._begin_training()

    def _begin_training(self) -> None:
        saved = self.attempt.resume_target
        self.state.confirm(saved)
        self.attempt.resume_target = self._resume_pass = None
        self.snapshots.begin(is_restart=bool(saved and saved.in_memory))
        self._status.alive(Phase.SCRIPT)

    def _restore(self, point: str, earlier: SnapshotFiles | None = None) -> None:
        """Load the state that is being resumed or, on the way there, an earlier one."""
        assert self.attempt.resume_target
        self._status.alive(Phase.STARTUP)
        self.attempt.backlog.clear()  # It is about steps that are now undone.
        self.state.restore(earlier or self.attempt.resume_target, point)
        self.state.forget_buffers()
        self.generation += 1
        self.show()

    def _rewind(self) -> None:
        """Go back to the newest snapshot within this process, as a notebook or a retry needs."""
        # The script may count its own failures. Were that undone each time, it would never give up.
        is_repeated, self._rewound_from = (
            self._rewound_from == self.position.step,
            self.position.step,
        )
        self._script.only_tracked = (is_repeated and not running_cell()) or self.snapshot_on_entry
        self.interrupted = self._unsaved_exit = None
        self.loops_entered -= 1
        self._status.stop = 0
        self.state.forget_files()
        self.attempt.resume_target = self.attempt.store.newest()
        if not self.attempt.resume_target:
            raise UsageError(
                "The loop was entered again after an exception, but no snapshot had been taken "
                "yet. Begin again from onward.start()."
            )

    def state_dict(self) -> dict[str, Any]:
        return dump_position(self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.position).update(parse_position(state))

    # What the supervisor sees

    def show(self) -> None:
        """Copy the position to the status page, with a heartbeat."""
        status, position = self._status, self.position
        status.step, status.epoch = position.step, position.epoch
        status.validated = position.tally.get(Tally.VALIDATED_BATCH, 0)
        status.heartbeat += 1

    def add_fingerprint(self, step: int, part: int, value: float) -> None:
        """Note something that a step has computed, for a restart to compare its own with."""
        if self.step_owner is not None and not self.attempt.resume_target:
            self.write_fingerprint(step, part, value)

    def write_fingerprint(self, step: int, part: int, value: float) -> None:
        """Do so for a step that may be over, as its values have only now come from the device."""
        count = self._status.fingerprints
        FINGERPRINT.pack_into(self._ring, count % RING_SIZE * FINGERPRINT.size, step, part, value)
        self._status.fingerprints = count + 1

    def _after_optimizer(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not (self._hand_written.in_update or is_compiling() or self.step_owner is None):
            for fingerprint in self.weight_sampler.after_optimizer(optimizer, self.generation):
                self.add_fingerprint(*fingerprint)

    def expect(self, steps_left: int | None = None, steps_per_epoch: int | None = None) -> None:
        """Tell the progress bar where this loop will end, given what is left of the open pass."""
        position, left = self.position, []
        if self._max_steps is not None:
            left.append(self._max_steps - position.loop_step)
        if self._epochs_left and steps_left is not None and steps_per_epoch is not None:
            left.append(steps_left + (self._epochs_left - 1) * steps_per_epoch)
        self._status.last_step = position.step + min(left) if left else 0

    def close(self) -> None:
        """Give back the loaders' workers, the snapshot memory and the signals."""
        self.resources.close()
        self._script.release()
        self.snapshots.close()
        self.leaks.close()
        self._stop_signals.close()
        self.unseen_training.watch(False)
