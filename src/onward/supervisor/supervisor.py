"""Runs tasks to their end in one run folder: launch, watch, diagnose, and restart or give up."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from onward.config.settings import Settings
from onward.config.units import counted, format_duration
from onward.errors import FAILED, FINISHED, OnwardError
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.store.snapshots import Poisoned
from onward.supervisor import failures as policy
from onward.supervisor.cluster.coordinator import Leader
from onward.supervisor.cluster.member import Member
from onward.supervisor.diagnosis import blame_memory
from onward.supervisor.failures import Failure, FailureKind, Outcome
from onward.supervisor.group import WorkerGroup
from onward.supervisor.machine import Machine
from onward.supervisor.open_run import OpenRun
from onward.supervisor.output import Display
from onward.supervisor.ranks import meeting_place
from onward.supervisor.task import Task


class RunOver(Exception):
    """The run ends before its job does: it was asked to stop, or has failed for good."""

    def __init__(self, exit_code: int, failure: Failure | None = None, tries: int = 1) -> None:
        self.exit_code, self.failure, self.tries = exit_code, failure, tries


@dataclass(frozen=True)
class _Loss:
    """What a failure has cost, to be told once the run is going again."""

    failure: Failure
    resumed_at: int
    since: float  # when the work that is lost began


def supervise(launch: Launch, display: Display, job: Callable[["Supervisor"], object]) -> int:
    """Open the run's folder, let `job` run its tasks, and return the run's exit code."""
    settings = Settings.of(launch.given({}))
    place = meeting_place(settings)
    with contextlib.ExitStack() as stack:
        worker_group = stack.enter_context(contextlib.closing(WorkerGroup(display)))
        if place and settings.node_rank:
            return Member(worker_group, launch, *place).serve()
        leader = place and stack.enter_context(
            contextlib.closing(Leader(worker_group, settings, *place))
        )
        supervisor = Supervisor(
            worker_group, OpenRun(launch, worker_group.workers[0].status, worker_group.say), leader
        )
        over = RunOver(FINISHED)
        try:
            job(supervisor)
        except RunOver as early:
            over = early
        except OnwardError as error:
            over = RunOver(error.exit_code, Failure(str(error), 0, (), exit_code=error.exit_code))
        code, words = supervisor.conclude(over)
        if leader:
            leader.announce_end(code, words)
        return code


class Supervisor:
    def __init__(
        self, worker_group: WorkerGroup, open_run: OpenRun, leader: Leader | None = None
    ) -> None:
        self._worker_group, self.open_run = worker_group, open_run
        self._machine = Machine(worker_group)
        self._machines = leader or self._machine
        self.say = worker_group.say
        self._began_at = time.monotonic()
        self._restarts = 0
        self._loss: _Loss | None = None
        self._working_since = time.time()

    @property
    def folder(self) -> RunFolder:
        """The run folder, with paths, settings and record. `start(dir=...)` may replace it."""
        return self.open_run.folder

    def log_event(self, event: str, **facts: object) -> None:
        """Add an event, one of `format.Event`, to the run's journal."""
        self.folder.journal.write(event, **facts)

    def run(self, task: Task) -> int:
        """Run a task until it exits with one of its accepted codes, and return that code."""
        history: list[Failure] = []
        failure = None
        try:
            while True:
                outcome = self._attempt(task, failure, _must_be_cold(failure, history))
                self._tell_loss()
                if outcome.done is not None:
                    return outcome.done
                if not outcome.failure:
                    raise RunOver(outcome.stop or FAILED)
                failure = self._diagnose(outcome.failure, task, history)
                history = self._prepare_restart(failure, history)
        finally:
            self._worker_group.end_programs()
            self._machine.close()

    def _attempt(self, task: Task, failure: Failure | None, cold: bool) -> Outcome:
        """This goes on through changes of the processes, as those are no failures."""
        program = None
        while not (code := self._worker_group.stopper.code(self.open_run)):
            program = program or task.program(failure)
            outcome = self._machines.attempt(
                self.open_run, program, task.accepted, cold, self._on_began
            )
            if outcome.done is not None or outcome.stop or outcome.failure:
                return outcome
            self.open_run.replan()
        raise RunOver(code)

    def _diagnose(self, failure: Failure, task: Task, history: list[Failure]) -> Failure:
        journal = self.open_run.folder.journal
        if failure.signature:  # What tells this failure from an earlier one, beyond the step.
            progress = len(journal.decisions), task.progress()
            failure = replace(failure, signature=(*failure.signature, progress))
        failure = blame_memory(failure, history, journal)
        journal.write(
            "failure",
            step=failure.step,
            rank=failure.rank,
            cause=failure.cause,
            report=failure.report,
        )
        return failure

    def _prepare_restart(self, failure: Failure, history: list[Failure]) -> list[Failure]:
        open_run = self.open_run
        if failure.kind is not FailureKind.MACHINE_LOST:
            history = [*history, failure]
            if not policy.should_restart(history, open_run.folder.settings.max_restarts):
                raise RunOver(
                    failure.exit_code or FAILED, failure, policy.repeats_without_progress(history)
                )
        self._worker_group.record(failure)
        open_run.suspect_until = max(open_run.suspect_until, failure.suspect_until)
        saved = open_run.replan().saved
        self._restarts += 1
        since = max(saved.time if saved else 0.0, self._working_since)
        self._loss = _Loss(failure, saved.step if saved else 0, since)
        # There may be no moment at which it trains again, or none for a long time.
        if not failure.training or failure.kind is FailureKind.MACHINE_LOST:
            self._tell_loss()
        return policy.still_relevant(history, saved.step) if saved and failure.training else history

    def _on_began(self) -> None:
        if not self._loss and (saved := self.open_run.plan().saved):
            self.say(f"going on from step {saved.step}")
        self._tell_loss()
        self._working_since = time.time()

    def _tell_loss(self) -> None:
        loss, self._loss = self._loss, None
        if not loss:
            return
        failure, seconds = loss.failure, time.time() - loss.since
        steps = max(failure.step - loss.resumed_at, 0)
        self._working_since = time.time()
        self.open_run.folder.update(restarts=self.open_run.folder.record.restarts + 1)
        self.open_run.folder.journal.write(
            "restart", step=loss.resumed_at, steps_lost=steps, seconds_lost=round(seconds, 3)
        )
        where = f" at step {failure.step}" if failure.training else ""
        lost = f"{counted(steps, 'step')} and " if failure.training else ""
        self.say(f"restart{where}: {self._cause(failure)}; lost {lost}{format_duration(seconds)}")

    def _cause(self, failure: Failure) -> str:
        is_plain = self._worker_group.rank_layout.size == 1 or not failure.signature
        return failure.cause if is_plain else f"rank {failure.rank}: {failure.cause}"

    def conclude(self, over: RunOver) -> tuple[int, str]:
        """Put the last sound state on disk, say how the run has ended, and free its folder.

        Returns the exit code, and one line for the other machines.
        """
        open_run, code, failure = self.open_run, over.exit_code, over.failure
        if self._worker_group.stopper.is_urgent:
            self.say(words := "ended at once; the run goes on from its newest checkpoint")
            open_run.folder.close("stopped")
            return code, words
        open_run.status_writer.write()
        trouble = None
        with contextlib.suppress(Poisoned):
            trouble = open_run.store.flush()
        if trouble and not failure:
            code, failure = FAILED, Failure(f"The last save failed: {trouble}", 0, ())
        root, record = shlex.quote(_shortest(open_run.folder.paths.root)), open_run.folder.record
        if failure:
            self._report(failure, over.tries, root)
            words = f"failed: {self._cause(failure)}"
            open_run.close("failed", cause=failure.cause)
        elif code == FINISHED:
            steps = f" at step {record.step}" if record.saved_step is not None else ""
            restarts = f", with {counted(self._restarts, 'restart')}" * bool(self._restarts)
            took = format_duration(time.monotonic() - self._began_at)
            self.say(words := f"finished{steps} in {took}{restarts}: {root}")
            open_run.close("finished")
        else:
            saved = f" and saved at step {record.saved_step}" * (record.saved_step is not None)
            self.say(words := f"stopped{saved}; go on with: onward resume {root}")
            stop = self._worker_group.stopper.stop
            open_run.close(
                "stopped", cause=stop.reason if stop else "a signal, or its own exit code"
            )
        return code, words

    def _report(self, failure: Failure, tries: int, root: str) -> None:
        is_explained = failure.exit_code is not None and failure.report
        if failure.report:
            self._worker_group.print(failure.report)
        if not is_explained:
            where = f" at step {failure.step}" if failure.training else ""
            after = f" after {tries} tries" if tries > 1 else ""
            cause = self._cause(failure)
            self.say(f"failed{where}{after}: {cause}" if failure.signature else failure.cause)
        if failure.training:
            saved_step = self.open_run.folder.record.saved_step
            saved = f"step {saved_step} is saved. " * (saved_step is not None)
            self.say(f"{saved}To debug: onward replay {root} --step {failure.step} --pdb")


def _must_be_cold(failure: Failure | None, history: list[Failure]) -> bool:
    """If a fork did not even reach the loop, the process that it came from may be at fault."""
    return failure is None or (
        not failure.training and failure.kind is not FailureKind.MACHINE_LOST and len(history) > 1
    )


def _shortest(path: os.PathLike[str]) -> str:
    return min(os.fspath(path), os.path.relpath(path), key=len)
