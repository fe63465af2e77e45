"""Finds a run's status from outside, without taking its lock or writing anything."""

import contextlib
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from onward.errors import OnwardError
from onward.format import RunState
from onward.runs.paths import RunPaths
from onward.runs.record import STORED_STATES, Command, Record, read_record

DEAD = "dead"  # The record says "running", but the launch is gone.
DAMAGED = "damaged"  # The record cannot be read.
STATES = (*STORED_STATES, DEAD, DAMAGED)

# A live launch rewrites its record every few seconds. The rest allows for clocks and file caches.
_SILENCE = 120.0
_CLOCK_SLACK = 2.0


@dataclass(frozen=True)
class RunStatus:
    paths: RunPaths
    state: str
    record: Record  # a blank one if the state is "damaged"
    trouble: str | None = None  # why the record cannot be used


def read_status(folder: Path) -> RunStatus:
    """Read a run's record, and check that a launch which it calls running is alive."""
    paths = RunPaths(folder)
    try:
        record = read_record(paths.record)
        if record.state == RunState.RUNNING and not _is_alive(paths, record):
            # It may have ended in good order, or been launched again, since the first reading.
            before, record = record, read_record(paths.record)
            if record == before:
                return RunStatus(paths, DEAD, record)
    except OnwardError as error:
        return RunStatus(paths, DAMAGED, Record(Command("", [], ""), 0.0), str(error))
    return RunStatus(paths, record.state, record)


def _is_alive(paths: RunPaths, record: Record) -> bool:
    is_fresh = time.time() - (record.updated or record.created) < _SILENCE
    if record.host != socket.gethostname():
        return is_fresh
    with contextlib.suppress(psutil.Error, OverflowError):
        process = psutil.Process(record.pid)
        # A younger process has only inherited the number.
        if process.create_time() <= record.updated + _CLOCK_SLACK:
            return process.status() != psutil.STATUS_ZOMBIE
    # A container may share the host's name and yet number its processes by itself.
    return is_fresh and _is_listed_as_locked(paths.lock)


def _is_listed_as_locked(path: Path) -> bool:
    try:
        return f":{path.stat().st_ino} " in Path("/proc/locks").read_text()
    except OSError:
        return False
