"""Finds what would not work in a fork of this process. Each function names the first such thing.

The answers complete the words "the script".
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import select
import signal
import stat
import sys
import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from onward.tensors import openmp, torch_private
from onward.tensors.pages import Mapping, mappings
from onward.worker.frameworks import frameworks

_PROBE_SECONDS = 5
_DRIVER = "libcuda.so.1"
_NOT_INITIALISED = 3  # what the driver answers until `cuInit` has been called
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
# Threads whose libraries do without them in a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


@dataclass(frozen=True)
class Holdings:
    """What this process has of the kernel's at one moment, and a fork cannot have a copy of."""

    files: frozenset[tuple[int, str]]  # descriptors, each with what it refers to
    mappings: frozenset[Mapping]  # those that are writable and shared
    threads: frozenset[str]

    @classmethod
    def now(cls) -> Self:
        shared = frozenset(mapping for mapping in mappings() if mapping.mode == "rw-s")
        return cls(frozenset(open_files()), shared, frozenset(threads()))


def open_files() -> list[tuple[int, str]]:
    """List the open descriptors, each with what it refers to."""
    files = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # That of the listing itself is closed by now.
            files.append((int(number), os.readlink(f"/proc/self/fd/{number}")))
    return files


def is_semaphore(mapping: Mapping) -> bool:
    """Tell whether it is a lock of `multiprocessing`'s, which no stranger can open."""
    return mapping.file.startswith("/dev/shm/sem.") and mapping.file.endswith("(deleted)")


def has_child() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def threads() -> list[str]:
    """List this process's threads, with those that Python does not know of."""
    return os.listdir("/proc/self/task")


def obstacle_to_any_fork() -> str | None:
    """Name a driver or a thread that a fork would be without."""
    for framework in frameworks():
        if used := framework.fork_obstacle():
            return f"uses {used}"
    if is_driver_started():
        return "starts the CUDA driver, as some imports and any backward pass do,"
    _end_progress_monitors()
    if names := [t.name for t in threading.enumerate() if t is not threading.current_thread()]:
        return f"starts the thread {names[0]!r}"
    openmp.end_threads()
    return None


def is_driver_started() -> bool:
    """Tell whether anything has started CUDA's driver. Torch knows only of its own calls."""
    try:
        driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALISED)


def _end_progress_monitors() -> None:
    """End the thread that tqdm leaves behind after any bar. Its next bar starts another."""
    monitor = getattr(sys.modules.get("tqdm"), "TMonitor", ())
    for thread in threading.enumerate():
        if isinstance(thread, monitor):
            thread.exit()


def obstacle_by_trial() -> str | None:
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
    return None if works else "does something after which torch no longer works in a fork,"


def obstacle_in_set_up(before: Holdings, now: Holdings) -> str | None:
    """Name something that the set-up has made, and that each attempt needs one of its own of."""
    if has_child():
        return "starts a child process"
    if any(signal.getitimer(timer)[0] for timer in _TIMERS):
        return "sets a timer"
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # No fork's end could be waited for.
        return "ignores SIGCHLD"
    for number, name in sorted(now.files - before.files):
        if "\nlock:" in Path(f"/proc/self/fdinfo/{number}").read_text(errors="replace"):
            return f"holds a lock on {name}"  # A template would never let go of it.
        mode = os.fstat(number).st_mode
        if stat.S_ISCHR(mode) or stat.S_ISDIR(mode):  # such as /dev/urandom; they hold no state
            continue
        if not stat.S_ISREG(mode) or name.startswith("/proc/") or not name.startswith("/"):
            return "opens a socket" if stat.S_ISSOCK(mode) else f"opens {name}"
        if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            return f"opens {name} for writing"
    for mapping in sorted(now.mappings - before.mappings):
        if not is_semaphore(mapping):
            return f"maps {mapping.file} as shared memory"
    if any(type(each) is psutil.Process and each.pid == os.getpid() for each in gc.get_objects()):
        return "keeps a psutil.Process of itself"
    return None


def has_library_threads(known: Collection[str]) -> bool:
    """Tell whether there is a thread that Python does not know of, beside the `known` ones.

    Call it just after a fork, which makes the libraries that are ready for one end their threads.
    """
    for thread in set(threads()).difference(known):
        with contextlib.suppress(OSError):
            if Path(f"/proc/self/task/{thread}/comm").read_text().strip() not in _HARMLESS_THREADS:
                return True
    return False


def obstacle_in_libraries(before: Holdings) -> str | None:
    return "has a library start threads" if has_library_threads(before.threads) else None
