"""Runs tasks to their end in one run folder: launch, watch, diagnose, and restart or give up."""

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from onward.config.settings import Settings
from onward.config.units import counted, format_duration
from onward.errors import FAILED, FINISHED, INTERRUPTED, STOPPED, OnwardError
from onward.protocol.board import Phase, shared_file
from onward.protocol.messages import STOP_SIGNALS
from onward.runs.launch import Launch
from onward.store.keeper import Poisoned
from onward.store.room import kernel_kills
from onward.supervisor import policy
from onward.supervisor.crew import Crew, Ending, WrongCrew
from onward.supervisor.diagnosis import blame_memory, diagnose
from onward.supervisor.display import Display
from onward.supervisor.home import Home
from onward.supervisor.policy import Failure
from onward.supervisor.roster import gpu_environment, local_roster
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
    with contextlib.closing(Crew(display)) as crew:
        supervisor = Supervisor(crew, Home(launch, crew.workers[0].board, crew.say))
        over = RunOver(FINISHED)
        try:
            job(supervisor)
        except RunOver as early:
            over = early
        except OnwardError as error:
            over = RunOver(error.exit_code, Failure(str(error), 0, (), exit_code=error.exit_code))
        return supervisor.conclude(over)


class Supervisor:
    def __init__(self, crew: Crew, home: Home) -> None:
        self._crew, self.home = crew, home
        self.say = crew.say
        self._began_at = time.monotonic()
        self._restarts = 0
        self._settings: Settings | None = None  # if the script's own ask for other processes
        self._loss: _Loss | None = None
        self._working_since = time.time()

    def run(self, task: Task) -> int:
        """Run a task until it exits with one of its accepted codes, and return that code."""
        history: list[Failure] = []
        failure = None
        try:
            while True:
                if code := self._crew.stop_code(self.home):
                    raise RunOver(code)
                kills = kernel_kills()
                # If a fork did not even reach the loop, the process it came from may be at fault.
                cold = failure is None or (not failure.training and len(history) > 1)
                ending = self._attempt(task, failure, cold)
                self._tell_loss()
                if (code := self._outcome(ending, task)) is not None:
                    return code
                failure = self._diagnose(ending, task, history, kernel_kills() > kills)
                history = self._prepare_restart([*history, failure], ending)
        finally:
            self._crew.end_programs()

    def _attempt(self, task: Task, failure: Failure | None, cold: bool) -> Ending:
        program = task.program(failure)
        while True:
            settings, meeting = self._settings or self.home.folder.settings, shared_file()
            try:
                roster = local_roster(settings, meeting)
                self._crew.start(self.home, program, roster, gpu_environment(settings), cold)
                self.home.plan()
                return self._crew.watch(self.home, task.accepted, self._on_began)
            except WrongCrew as wrong:
                self._settings = wrong.settings
            finally:
                os.close(meeting)

    def _outcome(self, ending: Ending, task: Task) -> int | None:
        """The task's exit code if it is done, or None if it has failed. A stop raises."""
        worker, how, board = ending.worker, ending.how, ending.worker.board
        stop = self._crew.stop_code(self.home)
        is_whole = board.phase == Phase.DONE or not worker.pid
        # A plain program that is told to stop may well exit with 0, half done.
        if isinstance(how, int) and how in task.accepted and is_whole and (worker.pid or not stop):
            return how
        if worker.crash and worker.crash.exit_code:
            return None
        if isinstance(how, int) and not worker.crash:
            by_signal = next((code for n, code in STOP_SIGNALS.items() if n == -how), None)
            stop = stop or by_signal or (how if how in (STOPPED, INTERRUPTED) else None)
        if stop:
            raise RunOver(stop)
        return None

    def _diagnose(
        self, ending: Ending, task: Task, history: list[Failure], kernel_counted: bool
    ) -> Failure:
        assert ending.how is not None
        journal = self.home.folder.journal
        failure = diagnose(ending.worker, ending.how, (len(journal.lessons), task.progress()))
        if ending.how == -signal.SIGKILL and not ending.worker.crash:
            failure = blame_memory(failure, ending.worker, history, kernel_counted, journal)
        journal.write(
            "failure",
            step=failure.step,
            rank=failure.rank,
            cause=failure.cause,
            report=failure.report,
        )
        return failure

    def _prepare_restart(self, history: list[Failure], ending: Ending) -> list[Failure]:
        failure, home = history[-1], self.home
        if not policy.should_restart(history, home.folder.settings.max_restarts):
            raise RunOver(failure.exit_code or FAILED, failure, policy.tries_in_vain(history))
        if failure.report and not failure.planned:
            ending.worker.relay.record(f"{failure.report}\n".encode(errors="replace"))
        home.suspect_until = max(home.suspect_until, failure.suspect_until)
        saved = home.replan().saved
        self._restarts += 1
        since = max(saved.time if saved else 0.0, self._working_since)
        self._loss = _Loss(failure, saved.step if saved else 0, since)
        if not ending.worker.began:  # There is no moment to wait for at which it trains again.
            self._tell_loss()
        return policy.still_relevant(history, saved.step) if saved and failure.training else history

    def _on_began(self) -> None:
        if not self._loss and (saved := self.home.plan().saved):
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
        self.home.folder.update(restarts=self.home.folder.record.restarts + 1)
        self.home.folder.journal.write(
            "restart", step=loss.resumed_at, steps_lost=steps, seconds_lost=round(seconds, 3)
        )
        where = f" at step {failure.step}" if failure.training else ""
        lost = f"{counted(steps, 'step')} and " if failure.training else ""
        self.say(f"restart{where}: {self._cause(failure)}; lost {lost}{format_duration(seconds)}")

    def _cause(self, failure: Failure) -> str:
        is_alone = len(self._crew.workers) == 1 and not failure.rank
        return failure.cause if is_alone else f"rank {failure.rank}: {failure.cause}"

    def conclude(self, over: RunOver) -> int:
        """Put the last sound state on disk, say how the run has ended, and free its folder."""
        home, code, failure = self.home, over.exit_code, over.failure
        if self._crew.signals.interrupts > 1:
            self.say("ended at once; the run goes on from its newest checkpoint")
            home.folder.close("stopped")
            return code
        home.pulse.write()
        trouble = None
        with contextlib.suppress(Poisoned):
            trouble = home.keeper.drain()
        if trouble and not failure:
            code, failure = FAILED, Failure(f"The last save failed: {trouble}", 0, ())
        root, record = shlex.quote(_shortest(home.folder.paths.root)), home.folder.record
        if failure:
            self._report(failure, over.tries, root)
            home.close("failed", cause=failure.cause)
        elif code == FINISHED:
            steps = f" at step {record.step}" if record.saved_step is not None else ""
            restarts = f", with {counted(self._restarts, 'restart')}" * bool(self._restarts)
            took = format_duration(time.monotonic() - self._began_at)
            self.say(f"finished{steps} in {took}{restarts}: {root}")
            home.close("finished")
        else:
            saved = f" and saved at step {record.saved_step}" * (record.saved_step is not None)
            self.say(f"stopped{saved}; go on with: onward resume {root}")
            home.close("stopped")
        return code

    def _report(self, failure: Failure, tries: int, root: str) -> None:
        is_explained = failure.exit_code is not None and failure.report
        if failure.report:
            self._crew.print(failure.report)
        if not is_explained:
            where = f" at step {failure.step}" if failure.training else ""
            after = f" after {tries} tries" if tries > 1 else ""
            cause = self._cause(failure)
            self.say(f"failed{where}{after}: {cause}" if failure.spot else failure.cause)
        if failure.training:
            saved_step = self.home.folder.record.saved_step
            saved = f"step {saved_step} is saved. " * (saved_step is not None)
            self.say(f"{saved}To debug: onward replay {root} --step {failure.step} --pdb")


def _shortest(path: os.PathLike[str]) -> str:
    return min(os.fspath(path), os.path.relpath(path), key=len)
