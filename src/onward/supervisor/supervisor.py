"""Runs a job's tasks to their end in one run folder. `Supervisor.run` is the restart loop."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from onward.config.settings import Settings
from onward.config.units import counted, format_duration
from onward.errors import FAILED, FINISHED, STOPPED, OnwardError
from onward.format import Event, RunState
from onward.notify.notifier import Notifier
from onward.protocol.messages import Forking, Interruptions
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.store.snapshots import Poisoned, SnapshotFiles
from onward.supervisor.cluster.coordinator import Coordinator
from onward.supervisor.cluster.member import Member
from onward.supervisor.failures import (
    AttemptOutcome,
    Failure,
    FailureKind,
    following,
    is_last_try,
    pause_before_restart,
    repeats_without_progress,
    safe_forking,
    should_restart,
    still_relevant,
)
from onward.supervisor.group import SingleMachine, WorkerGroup
from onward.supervisor.memory_kills import blame_memory
from onward.supervisor.mirroring import mirror_of, wait_for_mirror
from onward.supervisor.open_run import OpenRun
from onward.supervisor.output import Display
from onward.supervisor.ranks import coordinator_address
from onward.supervisor.restart_lines import RestartReporter
from onward.supervisor.task import Task

_TICK = 0.1  # seconds between looks for a stop, during a pause


class RunOver(Exception):
    """Ends the run before its job does: it was asked to stop, or has failed for good."""

    def __init__(self, exit_code: int, failure: Failure | None = None, tries: int = 1) -> None:
        self.exit_code, self.failure, self.tries = exit_code, failure, tries


def supervise(launch: Launch, display: Display, job: Callable[["Supervisor"], object]) -> int:
    """Open the run's folder, let `job` run its tasks, and return the run's exit code.

    Of several machines only machine 0 does that. The others run the attempts that it assigns.
    """
    settings = Settings.of(launch.given({}))
    address = coordinator_address(settings)
    with contextlib.ExitStack() as stack:
        worker_group = stack.enter_context(contextlib.closing(WorkerGroup(display)))
        if address and settings.node_rank:
            return Member(worker_group, launch, *address).serve()
        notifier = stack.enter_context(Notifier(launch, worker_group.say))
        coordinator = None
        if address:
            coordinator = Coordinator(worker_group, settings, *address)
            stack.callback(coordinator.close)
        mirror = stack.enter_context(mirror_of(launch, worker_group))
        open_run = OpenRun(
            launch, worker_group.workers[0].status, worker_group.say, mirror, notifier
        )
        supervisor = Supervisor(worker_group, open_run, coordinator)
        over = RunOver(FINISHED)
        try:
            job(supervisor)
        except RunOver as early:
            over = early
        except OnwardError as error:
            over = RunOver(error.exit_code, Failure(str(error), 0, (), exit_code=error.exit_code))
        code, summary = supervisor.conclude(over)
        stop = worker_group.stopper.stop
        notifier.end(code, summary, stop.reason if stop else None)
        if coordinator:
            coordinator.announce_end(code, summary)
        return code


class Supervisor:
    """Restarts a task's workers until the task is done, is stopped, or has failed for good.

    A job calls `run` for each program that it needs, and `supervise` calls `conclude` after the
    last. This class only decides what follows an attempt. The `WorkerGroup` runs and watches the
    processes, by way of `SingleMachine` or, with several machines, the `Coordinator`. The
    `OpenRun` holds the folder and the snapshots, which outlive every attempt.
    """

    def __init__(
        self, worker_group: WorkerGroup, open_run: OpenRun, coordinator: Coordinator | None = None
    ) -> None:
        self._worker_group, self.open_run = worker_group, open_run
        self._single_machine = SingleMachine(worker_group)
        self._machines = coordinator or self._single_machine
        self._began_at = time.monotonic()
        self._restarts = 0
        self._forking_that_starts = Forking.WARM  # Any later one has failed before the loop.
        self._has_trained = False  # in an attempt that has failed since
        self.has_faulty_device = False  # The run has stopped for that, and could go on elsewhere.
        self._reporter = RestartReporter(worker_group, open_run)

    # For jobs

    @property
    def folder(self) -> RunFolder:
        """The run folder, with paths, settings and record. `start(dir=...)` may replace it."""
        return self.open_run.folder

    @property
    def script_has_started(self) -> bool:
        """Whether a worker has called `onward.start`, and so reports its steps."""
        return self.open_run.settled_run_info is not None

    def say(self, text: str) -> None:
        """Show the user a line, after all that the workers have written."""
        self._worker_group.say(text)

    def log_event(self, event: str, **facts: object) -> None:
        """Add an event, one of `format.Event`, to the run's journal."""
        self.folder.journal.write(event, **facts)

    def run(self, task: Task) -> int:
        """Run a task until it exits with one of its accepted codes, and return that code.

        Raises `RunOver` on a stop, and on a failure that restarts do not cure.
        """
        history: list[Failure] = []  # the failures that the run may still meet again
        failure = None
        try:
            self.open_run.begin_stage()
            while True:
                outcome = self._attempt(task, failure, cold=failure is None)
                while outcome.done is not None and self.open_run.next_stage():
                    outcome = self._attempt(task, None, cold=True)
                if outcome.done is not None:
                    return outcome.done
                if not outcome.failure:
                    raise RunOver(outcome.stop or FAILED)

                failure = self._record_failure(following(failure, outcome.failure), task, history)
                if failure.kind is not FailureKind.MACHINE_LOST:
                    history.append(failure)
                    if not should_restart(history, self.folder.settings.max_restarts):
                        raise self._give_up(failure, repeats_without_progress(history))

                saved = self._prepare_restart(failure, history)
                self._pause(pause_before_restart(history))
                if saved and failure.training:
                    history = still_relevant(history, saved.step)
        except OnwardError:
            self._reporter.attempt_ended(None)
            raise
        finally:
            self._worker_group.end_programs()
            self._single_machine.close()

    # The parts of the restart loop

    def _attempt(self, task: Task, failure: Failure | None, cold: bool) -> AttemptOutcome:
        """Run the workers until they finish, stop or fail.

        A change of the processes or machines is no failure, so the workers are just started again.
        """
        program = None
        while not (code := self._worker_group.stopper.poll(self.open_run)):
            program = program or task.program(failure)
            outcome = self._machines.attempt(
                self.open_run, program, task.accepted, cold, self._reporter
            )
            self._reporter.attempt_ended(outcome.failure)
            if outcome.done is not None or outcome.stop or outcome.failure:
                return outcome
            self.open_run.refresh_resume_point()
        raise RunOver(code)

    def _record_failure(self, failure: Failure, task: Task, history: Sequence[Failure]) -> Failure:
        """Complete a failure with what only the supervisor knows, journal it, and return it."""
        journal = self.folder.journal
        self._has_trained |= failure.training
        if failure.kind is FailureKind.DEVICE and self._has_trained:  # So it is no wrong --device.
            failure = replace(failure, exit_code=None)
        if failure.signature:  # After a new decision or new progress, it is no repeat.
            progress = len(journal.decisions), task.progress(), self.open_run.place
            failure = replace(failure, signature=(*failure.signature, progress))
        failure = blame_memory(failure, history, journal)
        self.log_event(
            Event.FAILURE,
            step=failure.step,
            rank=failure.rank,
            kind=failure.kind.value,
            cause=failure.cause,
            report=failure.report,
        )
        return failure

    def _prepare_restart(
        self, failure: Failure, history: Sequence[Failure]
    ) -> SnapshotFiles | None:
        """Choose the state that the next attempt goes on from, and return it."""
        self._worker_group.log_report(failure)
        self.open_run.suspect_until = max(self.open_run.suspect_until, failure.suspect_until)
        self.open_run.leak = failure.leak or self.open_run.leak
        is_last = failure.training and is_last_try(history, self.folder.settings.max_restarts)
        self.open_run.save_at = failure.step if is_last and not failure.planned else None
        if failure.training and not failure.planned:
            count, seconds = self.open_run.interruptions.count, time.monotonic() - self._began_at
            self.open_run.interruptions = Interruptions(count + 1, seconds)
        self._limit_forking(failure, history)
        if failure.kill and not (failure.from_outside or failure.planned) and failure.training:
            self.open_run.store.keep_one_slot()  # Memory has run out, and no split will help.
        saved = self.open_run.refresh_resume_point().saved
        self._restarts += 1
        if notifier := self.open_run.notifier:
            notifier.restarted(self._cause(failure), failure.step if failure.training else None)
        self._reporter.restarting(failure, self._cause(failure), saved)
        return saved

    def _limit_forking(self, failure: Failure, history: Sequence[Failure]) -> None:
        if failure.kind is FailureKind.MACHINE_LOST:
            return
        forking = safe_forking(history, self.folder.settings.max_restarts)
        self.open_run.safe_forking = forking = min(forking, self._forking_that_starts)
        if not failure.training:
            self._forking_that_starts = forking

    def _pause(self, seconds: float) -> None:
        """Wait before a restart, but not beyond a request to stop."""
        if seconds:
            self.say(f"giving the device {format_duration(seconds)} to recover")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._worker_group.stopper.poll(self.open_run):
            self._worker_group.handle_ctrl_z()
            time.sleep(_TICK)

    def _give_up(self, failure: Failure, tries: int) -> RunOver:
        """Return the end for a failure that restarts do not cure. A faulty device is a stop."""
        if failure.kind is not FailureKind.DEVICE or failure.exit_code:
            return RunOver(failure.exit_code or FAILED, failure, tries)
        self.has_faulty_device = True
        self._worker_group.log_report(failure)
        tried = counted(tries, "try", "tries")
        self.say(f"the device cannot be set up, in {tried}: {self._cause(failure)}")
        return RunOver(STOPPED)

    def _cause(self, failure: Failure) -> str:
        """Return a failure's cause, with its rank if one of several workers is at fault."""
        if self._worker_group.rank_layout.size == 1 or not failure.signature:
            return failure.cause
        return f"rank {failure.rank}: {failure.cause}"

    # The end of the run

    def conclude(self, over: RunOver) -> tuple[int, str]:
        """Put the last sound state on disk, say how the run has ended, and free its folder.

        Returns the exit code, and one line for the other machines.
        """
        code, failure = over.exit_code, over.failure
        if self._worker_group.stopper.is_urgent:
            summary = "ended at once; the run goes on from its newest checkpoint"
            self.say(summary)
            self.folder.close(RunState.STOPPED)
            return code, summary
        self.open_run.status_writer.write()
        trouble = None
        with contextlib.suppress(Poisoned):
            trouble = self.open_run.store.flush()
        if trouble and not failure:
            code, failure = FAILED, Failure(f"The last save failed: {trouble}", 0, ())
        self._reporter.close(is_stopped=not failure and code != FINISHED)
        if unmirrored := wait_for_mirror(self.open_run, self._worker_group, code):
            code, cause = unmirrored
            if code == FAILED and not failure:
                failure = Failure(cause, 0, ())
            else:
                self.say(cause)
        if failure:
            summary = self._close_failed(failure, over.tries)
        else:
            summary = self._close_finished() if code == FINISHED else self._close_stopped()
        # Once more, for the lines that tell how the launch has ended.
        if not unmirrored and (
            unmirrored := wait_for_mirror(self.open_run, self._worker_group, code)
        ):
            code, summary = unmirrored
            self.say(summary)
        return code, summary

    def _close_finished(self) -> str:
        record = self.folder.record
        steps = f" at step {record.step}" if record.saved_step is not None else ""
        restarts = f", with {counted(self._restarts, 'restart')}" if self._restarts else ""
        took = format_duration(time.monotonic() - self._began_at)
        summary = f"finished{steps} in {took}{restarts}: {self._folder_argument()}"
        state = self._own_state() or RunState.FINISHED
        states = list((self.open_run.states | {self.open_run.place: state}).values())
        if states != [RunState.FINISHED]:
            failed = len(states) - states.count(RunState.FINISHED)
            but = f"; {failed} more failed, and the script went on" if failed else ""
            summary = f"finished {counted(len(states) - failed, 'run')} in {took}{restarts}{but}"
        self.say(summary)
        self.open_run.close(state)
        return summary

    def _own_state(self) -> str | None:
        """Return how the open run has ended, if that is apart from how the script has."""
        worker = self._worker_group.workers[0]
        said = None if worker.status.is_passing else worker.run_state
        return said or self.open_run.states.get(self.open_run.place)

    def _close_stopped(self) -> str:
        saved_step, stop = self.folder.record.saved_step, self._worker_group.stopper.stop
        saved = f" and saved at step {saved_step}" if saved_step is not None else ""
        summary = f"stopped{saved}; go on with: onward resume {self._folder_argument()}"
        self.say(summary)
        unasked = "a faulty device" if self.has_faulty_device else "a signal, or its own exit code"
        cause = stop.reason if stop else unasked
        self.open_run.close(RunState.STOPPED, cause=cause)
        return summary

    def _close_failed(self, failure: Failure, tries: int) -> str:
        cause = self._cause(failure)
        if failure.report:
            self._worker_group.print(failure.report)
        is_explained = failure.exit_code is not None and failure.report
        if not is_explained:
            where = f" at step {failure.step}" if failure.training else ""
            after = f" after {tries} tries" if tries > 1 else ""
            self.say(f"failed{where}{after}: {cause}" if failure.signature else failure.cause)
        state = self._own_state() or RunState.FAILED  # It may have failed for an earlier job.
        if failure.training and state == RunState.FAILED and not self.open_run.has_moved_on:
            saved_step, folder = self.folder.record.saved_step, self._folder_argument()
            saved = f"step {saved_step} is saved. " if saved_step is not None else ""
            self.say(f"{saved}To debug: onward replay {folder} --step {failure.step} --pdb")
        self.open_run.close(state, cause=failure.cause)
        return f"failed: {cause}"

    def _folder_argument(self) -> str:
        """Return the shortest spelling of the run folder, quoted for a shell."""
        root = self.folder.paths.root
        with contextlib.suppress(OSError):  # The working folder may have been deleted.
            return shlex.quote(min(os.fspath(root), os.path.relpath(root), key=len))
        return shlex.quote(os.fspath(root))
