"""After the save: put the job back in the queue, once, when all its runs are ready for that."""

import math
import time
from pathlib import Path

from onward.errors import announce
from onward.runs.folder import RunFolder
from onward.runs.journal import append_event
from onward.runs.status import read_status
from onward.slurm.commands import Allocation, JobStatus, SlurmError, job_status, requeue
from onward.slurm.notes import Notes
from onward.slurm.watch import ReceivedSignals, Stop, judge

_LAST_CALL = 10.0  # before the job's end, when there is no more waiting for other runs
_FAREWELL = 30.0  # for Slurm's SIGTERM to follow a requeue
_TRIES = 3
_POLL = 1.0


def requeue_if_due(
    allocation: Allocation, stop: Stop, folder: RunFolder, notes: Notes, signals: ReceivedSignals
) -> None:
    job = allocation.job
    try:
        status = _status(job)
        verdict = judge(stop, status, allocation.turn, time.time())
        if verdict.requeue and _wait_for_others(notes, status, signals):
            status = _status(job)  # It may have been cancelled meanwhile.
            verdict = judge(stop, status, allocation.turn, time.time())
        if not verdict.requeue:
            if verdict.why:
                announce(f"not requeueing Slurm job {job}: {verdict.why}")
            return
        facts = {"step": folder.record.saved_step, "job": job, "cause": verdict.why}
        append_event(folder.paths.journal, "requeue", facts)
        announce(f"Slurm job {job} goes back in the queue, for {verdict.why}")
        if notes.claim_requeue():
            requeue(job, only_if_running=not status.is_over)
    except SlurmError as error:
        announce(f"{error} To have the job go on: scontrol requeue {job}")
        return
    if not status.is_over:  # The rest of the batch script must not run as if this were done.
        signals.take(_FAREWELL)


def _status(job: str) -> JobStatus:
    for _ in range(_TRIES - 1):
        try:
            return job_status(job)
        except SlurmError:
            time.sleep(_POLL)
    return job_status(job)


def _wait_for_others(notes: Notes, status: JobStatus, signals: ReceivedSignals) -> bool:
    """A requeue would kill the job's other runs while they save. Says whether there were any."""
    deadline, has_waited = (status.ends or math.inf) - _LAST_CALL, False
    while time.time() < deadline and _others_are_running(notes):
        if not has_waited:
            announce("waiting for the job's other runs to stop")
        has_waited = True
        if signals.take(_POLL):
            break
    return has_waited


def _others_are_running(notes: Notes) -> bool:
    folders = (note.folder for note in notes.others() if note.turn == notes.own.turn)
    return any(folder and read_status(Path(folder)).state == "running" for folder in folders)
