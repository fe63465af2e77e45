"""Watches the job from beside a supervisor, and stops the run before Slurm does."""

import contextlib
import enum
import math
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from onward.slurm.commands import JobStatus, SlurmError, job_status
from onward.slurm.notes import LaunchNotes
from onward.supervisor.supervisor import Supervisor

_SAVING = 90.0  # on top of --grace: for the step in hand, the checkpoint and the requeue
# A time limit can be changed, and a batch script gets no signal when its grace time begins.
_ASK_EVERY = 30.0
# Where SIGTERM may not arrive, squeue has to tell of the job's end well within `KillWait`.
_ASK_EVERY_UNDER_A_SHELL = 5.0
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}
_TICK = 0.2


class StopCause(enum.StrEnum):
    """Why a run stops or is requeued for Slurm's sake. The value is what the user reads."""

    TIME_LIMIT = "the job's time limit"
    PREEMPTION = "pre-emption"
    JOB_ENDED = "the end of the job"
    SIGUSR1 = "SIGUSR1"
    SIGUSR2 = "SIGUSR2"
    DEVICE = "a faulty device"


def stop_time(status: JobStatus, grace: float) -> float:
    """Return when to begin the save that has to be done by the job's end."""
    return ahead_of_end(status, grace + _SAVING)


def ahead_of_end(status: JobStatus, seconds: float) -> float:
    """Return the time so many seconds before the job's end, but not before half of it is over."""
    if status.ends is None:
        return math.inf
    return status.ends - min(seconds, (status.ends - (status.began or 0)) / 2)


def cause_to_stop(status: JobStatus, grace: float, now: float) -> StopCause | None:
    """Return why the run has to stop now, or None."""
    if status.is_preempted:
        return StopCause.PREEMPTION
    if status.is_over:
        return StopCause.JOB_ENDED
    return StopCause.TIME_LIMIT if now >= stop_time(status, grace) else None


class ReceivedSignals:
    """The signals that this process receives, whoever handles them."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def take(self, patience: float = 0.0) -> frozenset[int]:
        """Return the signals since the last call. If there are none, wait `patience` for one."""
        if select.select([self._pipe], [], [], patience)[0]:
            return frozenset(os.read(self._pipe, 1 << 16))
        return frozenset()


@contextlib.contextmanager
def recording_signals() -> Iterator[ReceivedSignals]:
    """Record the signals that arrive during a block, as they tell why Slurm has stopped a run.

    It also keeps them from killing this process between the save and the requeue.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier_pipe = signal.set_wakeup_fd(writing)
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    earlier = {n: signal.signal(n, lambda *_: None) for n in numbers}
    try:
        yield ReceivedSignals(reading)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(reading)
        os.close(writing)


def is_under_a_shell() -> bool:
    """Tell whether a shell stands between Slurm and this process.

    Slurm's default tracking, `proctrack/cgroup`, signals only the processes that it has started.
    """
    with contextlib.suppress(psutil.Error):
        # Its name is that of the script, if it was started by a `#!` line.
        return bool((parent := psutil.Process().parent()) and Path(parent.exe()).name in _SHELLS)
    return False


class SlurmWatcher:
    """Follows the job's status, and sends this process SIGTERM when it is time to save."""

    def __init__(self, job: str, status: JobStatus, notes: LaunchNotes) -> None:
        self._job, self._notes = job, notes
        self.status = status
        self.cause: StopCause | None = None  # once it has stopped the run
        self.supervisor: Supervisor | None = None
        self._ended = threading.Event()
        self._may_miss_signals = status.is_batch and not os.isatty(0) and is_under_a_shell()

    @contextlib.contextmanager
    def watching(self, supervisor: Supervisor) -> Iterator[None]:
        """Watch for the length of a block, in which the supervisor runs its job."""
        self.supervisor = supervisor
        self._note_folder(supervisor)
        if self._may_miss_signals:
            supervisor.say(
                "a shell stands between Slurm and this command, so on scancel or a pre-emption it "
                "may be killed before it has saved. Put `exec` or `srun` right before `onward`."
            )
        watcher = threading.Thread(target=self._watch, args=[supervisor], daemon=True)
        watcher.start()
        threading.Thread(target=self._ask, daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()
            watcher.join()
            self._note_folder(supervisor)

    def _ask(self) -> None:
        """Poll squeue. This has its own thread, so that a slow answer cannot delay the save."""
        pause = _ASK_EVERY_UNDER_A_SHELL if self._may_miss_signals else _ASK_EVERY
        while not self._ended.wait(pause):
            with contextlib.suppress(SlurmError):
                self.status = job_status(self._job)

    def _watch(self, supervisor: Supervisor) -> None:
        while not self._ended.wait(_TICK):
            self._note_folder(supervisor)
            grace = supervisor.folder.settings.grace
            if not self.cause and (cause := cause_to_stop(self.status, grace, time.time())):
                self.cause = cause
                supervisor.say(f"Slurm job {self._job}: saving ahead of {cause}")
                os.kill(os.getpid(), signal.SIGTERM)

    def _note_folder(self, supervisor: Supervisor) -> None:
        """Keep the run folder in the launch's note. It changes if the script names one."""
        if (folder := str(supervisor.folder.paths.root)) != self._notes.own.folder:
            self._notes.update(folder=folder)
