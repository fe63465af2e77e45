"""When to stop a run for Slurm's sake, and whether to requeue its job: pure functions."""

import math
import signal
from dataclasses import dataclass

from onward.jobs.slurm.commands import JobStatus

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
