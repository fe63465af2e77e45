"""Decides whether a stopped run's job goes back in the queue, and puts it there, once."""

import math
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from onward.errors import announce
from onward.format import Event, RunState
from onward.runs.folder import RunFolder
from onward.runs.journal import append_event
from onward.runs.status import read_status
from onward.slurm.commands import Allocation, JobStatus, SlurmError, job_status, requeue
from onward.slurm.notes import LaunchNotes
from onward.slurm.watch import ReceivedSignals, StopCause, ahead_of_end

_LAST_CALL = 10.0  # before the job's end, when there is no more waiting for other runs
_SIGTERM_PATIENCE = 30.0  # for Slurm's SIGTERM to follow a requeue
_TRIES = 3
_POLL = 1.0
# Slurm does not tell what `--signal` a job has asked for. A SIGTERM this near the end is that.
_WARNING = 900.0
_MOST_IDLE_TURNS = 2
_MOST_FAULTY_TURNS = 3
_WARNINGS = {signal.SIGUSR1: StopCause.SIGUSR1, signal.SIGUSR2: StopCause.SIGUSR2}


@dataclass(frozen=True)
class StopFacts:
    """What is known of why a launch has saved and stopped."""

    cause: StopCause | None = None  # if the watcher or a faulty device stopped it
    signals: frozenset[int] = frozenset()  # those that it received
    by_user: bool = False  # `onward stop`
    at_terminal: bool = False
    idle_turns: int = 0  # how many in a row, this one included, used up their time in vain
    faulty_turns: int = 0  # likewise, that ended for a faulty device with no step saved


@dataclass(frozen=True)
class RequeueDecision:
    """Whether to requeue the job, and what to tell the user."""

    requeue: bool
    why: str = ""  # the cause of a requeue; else what the user should know, if anything


def requeue_if_due(
    allocation: Allocation,
    stop: StopFacts,
    folder: RunFolder,
    notes: LaunchNotes,
    signals: ReceivedSignals,
) -> None:
    """Requeue the job if the stop calls for that, once all of the job's runs have saved."""
    job = allocation.job
    try:
        status = _status(job)
        decision = decide_requeue(stop, status, allocation.turn, time.time())
        if decision.requeue and _wait_for_others(notes, status, signals):
            status = _status(job)  # It may have been cancelled meanwhile.
            decision = decide_requeue(stop, status, allocation.turn, time.time())
        if not decision.requeue:
            if decision.why:
                announce(f"not requeueing Slurm job {job}: {decision.why}")
            return
        facts = {"step": folder.record.saved_step, "job": job, "cause": decision.why}
        append_event(folder.paths.journal, Event.REQUEUE, facts)
        announce(f"Slurm job {job} goes back in the queue, for {decision.why}")
        if notes.claim_requeue():
            requeue(job, only_if_running=not status.is_over)
    except SlurmError as error:
        announce(f"{error} To have the job go on: scontrol requeue {job}")
        return
    if not status.is_over:  # The rest of the batch script must not run as if this were done.
        signals.take(_SIGTERM_PATIENCE)


def decide_requeue(stop: StopFacts, status: JobStatus, turn: int, now: float) -> RequeueDecision:
    """Decide on a requeue. `status` is from after the save; `turn` is this launch's own."""
    if status.turn > turn:
        return RequeueDecision(False, "it has been requeued already")
    cause = None if stop.by_user else _cause_to_requeue(stop, status, now)
    if not cause or not status.is_batch:
        return RequeueDecision(False)
    if stop.at_terminal:
        return RequeueDecision(
            False, "this command was typed at a terminal, and would not be run again"
        )
    if not status.may_requeue:
        return RequeueDecision(False, "it does not allow that; submit it with --requeue")
    if cause == StopCause.TIME_LIMIT and stop.idle_turns >= _MOST_IDLE_TURNS:
        return RequeueDecision(
            False,
            f"its time has run out {stop.idle_turns} times with no step saved; ask for more time",
        )
    if cause == StopCause.DEVICE and stop.faulty_turns >= _MOST_FAULTY_TURNS:
        return RequeueDecision(
            False,
            f"its device has failed in {stop.faulty_turns} turns with no step saved; "
            "submit it again with --exclude for the machines at fault",
        )
    return RequeueDecision(True, cause)


def _cause_to_requeue(stop: StopFacts, status: JobStatus, now: float) -> StopCause | None:
    """Work out whether Slurm's limits caused the stop, as against scancel or the run itself."""
    if status.is_over:
        # Its state is COMPLETING, whatever has ended it. A pre-emption's time is set to the moment
        # of the kill, so one that lies further back was overtaken by scancel.
        if status.preempted and status.ends and abs(status.ends - status.preempted) <= 1:
            return StopCause.PREEMPTION
        return StopCause.TIME_LIMIT if status.reason == "TimeLimit" else None
    if not stop.cause and not stop.signals & {signal.SIGTERM, *_WARNINGS}:
        return None  # the run's own --time-limit, or a program that chose to stop
    if status.is_preempted:
        return StopCause.PREEMPTION
    if stop.cause == StopCause.DEVICE:
        return StopCause.DEVICE
    if stop.cause == StopCause.TIME_LIMIT or now >= ahead_of_end(status, _WARNING):
        return StopCause.TIME_LIMIT
    return next((cause for number, cause in _WARNINGS.items() if number in stop.signals), None)


def _status(job: str) -> JobStatus:
    """Ask Slurm about the job, with a few tries."""
    for _ in range(_TRIES - 1):
        try:
            return job_status(job)
        except SlurmError:
            time.sleep(_POLL)
    return job_status(job)


def _wait_for_others(notes: LaunchNotes, status: JobStatus, signals: ReceivedSignals) -> bool:
    """Wait for the job's other runs, as a requeue would kill them. Return if there were any."""
    deadline, has_waited = (status.ends or math.inf) - _LAST_CALL, False
    while time.time() < deadline and _others_are_running(notes):
        if not has_waited:
            announce("waiting for the job's other runs to stop")
        has_waited = True
        if signals.take(_POLL):
            break
    return has_waited


def _others_are_running(notes: LaunchNotes) -> bool:
    folders = (note.folder for note in notes.others() if note.turn == notes.own.turn)
    return any(folder and read_status(Path(folder)).state == RunState.RUNNING for folder in folders)
