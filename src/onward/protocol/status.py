"""Shares a page of memory where a worker shows what it is doing. It outlasts the worker."""

import contextlib
import ctypes
import enum
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import Any, Self

from onward.store.memory_files import HAS_MEMORY_FILES, memory_file


class Phase(enum.IntEnum):
    """What a worker is doing. Each phase has its own limit for a hang."""

    STARTUP = 0
    STEP = 1
    VALIDATION = 2
    SAVE = 3
    SCRIPT = 4  # the script's own code between steps, epochs and loops
    DONE = 5  # the last save is on disk


class WorkerStatus(ctypes.Structure):
    """A worker's status page, which costs no system call to write and survives a SIGKILL.

    The fields have three uses:

    - `stop` is a request to the worker, and the only field that it acts on.
    - `heartbeat` to `in_loop` are for monitoring only: the watchdog, the progress line, `run.json`,
      the wait after a stop, and telling how and where an attempt has ended.
    - `work_step` to `size` describe the piece in flight. If the kernel kills the worker for
      memory, the supervisor journals them as a decision to split it.

    The worker writes all but `stop` for others to read. What it computes must not depend on them.
    """

    _fields_ = (
        ("stop", ctypes.c_int64),  # the exit code to stop with; anyone may set it
        ("heartbeat", ctypes.c_int64),  # rises with each sign of life
        ("began", ctypes.c_int64),  # whether the state is loaded and the training has begun
        ("phase", ctypes.c_int64),
        ("waiting", ctypes.c_int64),  # for the step's batch
        ("step", ctypes.c_int64),
        ("epoch", ctypes.c_int64),
        ("last_step", ctypes.c_int64),  # where this loop is expected to end; 0 if unknown
        ("validated", ctypes.c_int64),  # batches since the last step
        ("steps_here", ctypes.c_int64),  # steps that this attempt has made
        ("validated_here", ctypes.c_int64),
        ("in_loop", ctypes.c_int64),  # whether a safe point will come, or has led to a stop
        # The piece of a batch that is being computed, in case the kernel kills the worker for it.
        ("work_step", ctypes.c_int64),
        ("work", ctypes.c_int64),
        ("first_sample", ctypes.c_int64),
        ("samples", ctypes.c_int64),  # 0 when nothing that could be split is in flight
        ("backward", ctypes.c_int64),
        ("size", ctypes.c_double),
    )

    @classmethod
    def open(cls, descriptor: int) -> Self:
        """Map the page in this shared file."""
        return cls.from_buffer(mmap.mmap(descriptor, mmap.PAGESIZE))

    def alive(self, phase: Phase) -> None:
        """Enter a phase, with a heartbeat."""
        self.phase = phase
        self.heartbeat += 1

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Show a phase for the length of a block, and then the one before."""
        before = self.phase
        self.alive(phase)
        try:
            yield
        finally:
            self.alive(before)

    def piece_in_flight(self) -> dict[str, Any]:
        """Return the facts for an out-of-memory decision about what is being computed."""
        names = ("work", "first_sample", "samples", "size")
        return {"step": self.work_step, **{name: getattr(self, name) for name in names}}

    def clear(self) -> None:
        """Forget an attempt. A request to stop stays."""
        start = WorkerStatus.heartbeat.offset
        ctypes.memset(ctypes.addressof(self) + start, 0, ctypes.sizeof(self) - start)


def shared_file(size: int = 0) -> int:
    """Open a file with no name, in memory where the system allows, and return its descriptor."""
    if HAS_MEMORY_FILES:
        descriptor = memory_file("onward")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
