"""Warm restarts. The script's process waits at `onward.start`, and each attempt is its fork."""

import contextlib
import fcntl
import gc
import os
import random
import select
import signal
import stat
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch

from onward.importing import import_quickly
from onward.tensors import openmp, torch_private
from onward.worker.frameworks import Framework, frameworks

# Building an optimizer or a loader imports these, which takes longer than all else in a restart.
_PRELOADED = (
    "torch.profiler",
    "multiprocessing.popen_fork",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
    "multiprocessing.resource_sharer",
)
_PROBE_SECONDS = 5


def obstacle(early: str) -> str | None:
    """Say why a fork of this process would not work. `early` says before what, and the remedy."""
    if sys.platform != "linux":
        return "forking is only safe on Linux"
    for framework in frameworks():
        if used := framework.fork_obstacle():
            return f"the script uses {used} {early}"
    if names := [t.name for t in threading.enumerate() if t is not threading.current_thread()]:
        return f"the script starts the thread {names[0]!r} {early}"
    openmp.end_threads()
    if not _fork_can_compute():
        return f"torch no longer works in a fork, after something that the script does {early}"
    return None


def _fork_can_compute() -> bool:
    """Try a fork, since a thread pool or a driver that will hang there does not show otherwise."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            torch.ones(1 << 17).sum()
            if not torch_private.is_in_bad_fork():
                os.write(writer, b"!")
        finally:
            os._exit(0)
    os.close(writer)
    works = bool(select.select([reader], [], [], _PROBE_SECONDS)[0] and os.read(reader, 1))
    os.close(reader)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return works


def fork_attempts(supervisor: Connection, framework: Framework) -> Connection:
    """Fork whenever the supervisor asks. This returns only in a fork, with its own connection."""
    for name in _PRELOADED:
        import_quickly(name)
    with contextlib.suppress(ImportError):  # The attempt will be the one to say so.
        import_quickly(framework.slow_import)
    offsets, draws = _read_offsets(), random.getstate()
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # Or each fork's first collection would copy every page that holds an object.
    with contextlib.suppress(EOFError, OSError):
        while True:
            descriptor = recv_handle(supervisor)
            for number, offset in offsets.items():
                os.lseek(number, offset, os.SEEK_SET)
            if not (pid := os.fork()):
                supervisor.close()
                random.setstate(draws)  # Python has seeded it anew.
                return Connection(descriptor)
            os.close(descriptor)
            supervisor.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _read_offsets() -> dict[int, int]:
    """Note the offsets of open files. Forks share them, so each attempt needs them put back."""
    offsets = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if number > 2 and is_read and stat.S_ISREG(os.fstat(number).st_mode):
                offsets[number] = os.lseek(number, 0, os.SEEK_CUR)
    return offsets
