"""The processes that descend from this one, orphans included. No other is ever signalled."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_ROOT = Path(__file__).parents[2]
# What the command lines of a supervisor's own helpers contain.
WRITER, REAPER = "onward.store.writer", "onward-reaper"


def adopt_orphans() -> None:
    """A process whose parent dies becomes a child of this one, so that none slips out of sight."""
    if ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("This system does not let a process adopt orphans; Linux does.")


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def environment(temporary: Path) -> dict[str, str]:
    """For a child that imports the benchmarks, computes on one core and keeps to loopback."""
    paths = filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TMPDIR": str(temporary),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def children(process: psutil.Process, recursive: bool = False) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child for child in process.children(recursive) if is_alive(child)]
    return []


def helpers(supervisor: psutil.Process, mark: str) -> list[psutil.Process]:
    """The supervisor's children that are a `WRITER`, or a `REAPER`."""
    found = []
    for child in children(supervisor):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(mark in word for word in child.cmdline()):
                found.append(child)
    return found


def send(processes: Iterable[psutil.Process], number: int) -> bool:
    """Whether any of them was there to receive the signal."""
    reached = False
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            reached = True
    return reached


def orphans(launched: int | None = None) -> list[psutil.Process]:
    """The live children other than `launched`. The dead ones are buried on the way."""
    adopted = [child for child in psutil.Process().children() if child.pid != launched]
    return [child for child in adopted if not os.waitpid(child.pid, os.WNOHANG)[0]]


def end_all() -> None:
    while left := orphans():
        send(left, signal.SIGKILL)
        time.sleep(0.01)


def wait_for(condition: Callable[[], object], seconds: float, pause: float = 0.005) -> bool:
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
