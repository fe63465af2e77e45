"""Watches the job from beside a supervisor, and stops the run before Slurm does."""

import contextlib
import math
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from onward.slurm.commands import JobStatus, SlurmError, job_status
from onward.slurm.notes import Notes
from onward.supervisor.open_run import OpenRun
from onward.supervisor.supervisor import Supervisor

# When to stop a run for Slurm's sake, and whether to requeue its job: pure functions.

TIME_LIMIT = "the job's time limit"
PREEMPTION = "pre-emption"
JOB_ENDED = "the end of the job"

_SAVING = 90.0  # on top of --grace: for the step in hand, the checkpoint and the requeue
# Slurm does not tell what `--signal` a job has asked for. A SIGTERM this near the end is that.
_WARNING = 900.0
_MOST_IDLE_TURNS = 2


@dataclass(frozen=True)
class Stop:
    """What is known of why a launch has saved and stopped."""

    cause: str | None = None  # if we stopped it
    signals: frozenset[int] = frozenset()  # those that it received
    by_user: bool = False  # `onward stop`
    at_terminal: bool = False
    idle_turns: int = 0  # how many in a row, this one included, used up their time in vain


@dataclass(frozen=True)
class Verdict:
    requeue: bool
    why: str = ""  # the cause of a requeue; else what the user should know, if anything


def stop_time(status: JobStatus, grace: float) -> float:
    return _ahead_of_end(status, grace + _SAVING)


def _ahead_of_end(status: JobStatus, seconds: float) -> float:
    """A short job keeps half its time."""
    if status.ends is None:
        return math.inf
    return status.ends - min(seconds, (status.ends - (status.began or 0)) / 2)


def cause_to_stop(status: JobStatus, grace: float, now: float) -> str | None:
    if status.is_preempted:
        return PREEMPTION
    if status.is_over:
        return JOB_ENDED
    return TIME_LIMIT if now >= stop_time(status, grace) else None


def judge(stop: Stop, status: JobStatus, turn: int, now: float) -> Verdict:
    """`status` is from after the save, and `turn` is the one that this launch belongs to."""
    if status.turn > turn:
        return Verdict(False, "it has been requeued already")
    cause = None if stop.by_user else _cause_to_requeue(stop, status, now)
    if not cause or not status.is_batch:
        return Verdict(False)
    if stop.at_terminal:
        return Verdict(False, "this command was typed at a terminal, and would not be run again")
    if not status.may_requeue:
        return Verdict(False, "it does not allow that; submit it with --requeue")
    if cause == TIME_LIMIT and stop.idle_turns >= _MOST_IDLE_TURNS:
        return Verdict(
            False,
            f"its time has run out {stop.idle_turns} times with no step saved; ask for more time",
        )
    return Verdict(True, cause)


def _cause_to_requeue(stop: Stop, status: JobStatus, now: float) -> str | None:
    if status.is_over:
        # Its state is COMPLETING, whatever has ended it. A pre-emption's time is set to the moment
        # of the kill, so one that lies further back was overtaken by scancel.
        if status.preempted and status.ends and abs(status.ends - status.preempted) <= 1:
            return PREEMPTION
        return TIME_LIMIT if status.reason == "TimeLimit" else None
    if not stop.cause and not stop.signals & {signal.SIGTERM, signal.SIGUSR1}:
        return None  # the run's own --time-limit, or a program that chose to stop
    if status.is_preempted:
        return PREEMPTION
    if stop.cause == TIME_LIMIT or now >= _ahead_of_end(status, _WARNING):
        return TIME_LIMIT
    return "SIGUSR1" if signal.SIGUSR1 in stop.signals else None


# Which signals a launch has received: they tell why Slurm has stopped it.


class ReceivedSignals:
    """The signals that this process receives, whoever handles them."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def take(self, patience: float = 0.0) -> frozenset[int]:
        """Those since the last call. If there are none, wait so long for one."""
        if select.select([self._pipe], [], [], patience)[0]:
            return frozenset(os.read(self._pipe, 1 << 16))
        return frozenset()


@contextlib.contextmanager
def overhearing() -> Iterator[ReceivedSignals]:
    """Also keeps Slurm's signals from killing this process between the save and the requeue."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier_pipe = signal.set_wakeup_fd(writing)
    earlier = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield ReceivedSignals(reading)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(reading)
        os.close(writing)


# Watches the job from beside a supervisor, and stops the run before Slurm does.

# A time limit can be changed, and a batch script gets no signal when its grace time begins.
_ASK_EVERY = 30.0
_TICK = 0.2


class SlurmWatcher:
    def __init__(self, job: str, status: JobStatus, notes: Notes) -> None:
        self._job, self._notes = job, notes
        self.status = status
        self.cause: str | None = None  # once it has stopped the run
        self.open_run: OpenRun | None = None
        self._ended = threading.Event()

    @contextlib.contextmanager
    def watching(self, supervisor: Supervisor) -> Iterator[None]:
        self.open_run = supervisor.open_run
        self._note_folder(supervisor.open_run)
        watcher = threading.Thread(target=self._watch, args=[supervisor], daemon=True)
        watcher.start()
        threading.Thread(target=self._ask, daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()
            watcher.join()
            self._note_folder(supervisor.open_run)

    def _ask(self) -> None:
        """In a thread of its own, as a controller that is down must not delay the save."""
        while not self._ended.wait(_ASK_EVERY):
            with contextlib.suppress(SlurmError):
                self.status = job_status(self._job)

    def _watch(self, supervisor: Supervisor) -> None:
        while not self._ended.wait(_TICK):
            self._note_folder(supervisor.open_run)
            grace = supervisor.open_run.folder.settings.grace
            if not self.cause and (cause := cause_to_stop(self.status, grace, time.time())):
                self.cause = cause
                supervisor.say(f"Slurm job {self._job}: saving ahead of {cause}")
                os.kill(os.getpid(), signal.SIGTERM)

    def _note_folder(self, open_run: OpenRun) -> None:
        """It changes if the script gives `start` a name or a folder."""
        if (folder := str(open_run.folder.paths.root)) != self._notes.own.folder:
            self._notes.update(folder=folder)
