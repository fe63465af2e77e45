"""Shares a page of memory where a worker shows what it is doing. It outlasts the worker."""

import contextlib
import ctypes
import enum
import mmap
import os
import struct
import tempfile
from collections.abc import Iterator
from typing import Any, Self

from onward.store.memory_files import HAS_MEMORY_FILES, memory_file

# What a step has computed: the step, a number for which part of it, and a loss or a hash.
FINGERPRINT = struct.Struct("<qqd")
RING_SIZE = 1 << 14  # fingerprints; far more than a worker makes between two looks at them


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

    The fields have five uses:

    - `stop` and `forking` are orders to the worker, and the only fields that it acts on.
    - `heartbeat` to `is_passing` are for monitoring only: the watchdog, the progress line,
      `run.json`, the wait after a stop, and telling how and where an attempt has ended.
    - `knows_dir` decides whether the attempt can go on after the run folder has been moved.
    - `work_step` to `size` describe the piece in flight. If the kernel kills the worker for
      memory, the supervisor journals them as a decision to split it.
    - `varies` to `ring` are for `SelfCheck`, which compares redone steps with the attempt before.

    The worker writes the rest for others to read. What it computes must not depend on them.
    """

    _fields_ = (
        ("stop", ctypes.c_int64),  # the exit code to stop with; anyone may set it
        ("forking", ctypes.c_int64),  # a `Forking`
        ("heartbeat", ctypes.c_int64),  # rises with each sign of life
        ("loop_at", ctypes.c_double),  # when the first loop was entered, by `time.monotonic`
        ("began", ctypes.c_int64),  # whether the state is loaded and the training has begun
        ("phase", ctypes.c_int64),
        ("waiting", ctypes.c_int64),  # for the step's batch
        ("awaits_device", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("epoch", ctypes.c_int64),
        ("last_step", ctypes.c_int64),  # where this loop is expected to end; 0 if unknown
        ("validated", ctypes.c_int64),  # batches since the last step
        ("steps_here", ctypes.c_int64),  # steps that this attempt has made
        ("validated_here", ctypes.c_int64),
        ("in_loop", ctypes.c_int64),  # whether a safe point will come, or has led to a stop
        ("is_passing", ctypes.c_int64),  # through a finished run, on its way to the open one
        ("knows_dir", ctypes.c_int64),  # whether the script has read `run.dir`, and may keep it
        # The piece of a batch that is being computed, in case the kernel kills the worker for it.
        ("work_step", ctypes.c_int64),
        ("work", ctypes.c_int64),
        ("first_sample", ctypes.c_int64),
        ("samples", ctypes.c_int64),  # 0 when nothing that could be split is in flight
        ("backward", ctypes.c_int64),
        ("on_device", ctypes.c_int64),  # whether pieces take a GPU's memory, and not the host's
        ("is_leaking", ctypes.c_int64),  # whether growth would explain it better than the piece
        ("size", ctypes.c_double),
        ("varies", ctypes.c_int64),  # whether the device may give other bits for the same step
        ("fingerprints", ctypes.c_int64),  # how many have been written to the ring
        ("ring", ctypes.c_ubyte * (RING_SIZE * FINGERPRINT.size)),
    )

    @classmethod
    def open(cls, descriptor: int) -> Self:
        """Map the page in this shared file."""
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))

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

    @contextlib.contextmanager
    def awaiting_device(self) -> Iterator[None]:
        """Show for the length of a block that the worker only waits for its GPU."""
        self.awaits_device = True
        try:
            yield
        finally:
            self.awaits_device = False

    def piece_in_flight(self) -> dict[str, Any] | None:
        """Return the facts for an out-of-memory decision, if a piece takes the host's memory."""
        if self.on_device or not (self.samples and self.phase in (Phase.STEP, Phase.VALIDATION)):
            return None
        names = ("work", "first_sample", "samples", "size")
        return {"step": self.work_step, **{name: getattr(self, name) for name in names}}

    def fingerprints_since(self, first: int) -> tuple[bytes, int]:
        """Return those fingerprints from this number on that the ring still holds, and the next."""
        ring, end, size = memoryview(self.ring), self.fingerprints, FINGERPRINT.size
        first = max(first, end - RING_SIZE)
        start, length = first % RING_SIZE * size, (end - first) * size
        data = bytes(ring[start : start + length])
        data += bytes(ring[: length - len(data)])
        overwritten = max(self.fingerprints + 1 - RING_SIZE - first, 0)  # while they were copied
        return data[overwritten * size :], end

    def clear(self) -> None:
        """Forget an attempt. The orders stay."""
        self.put_back(bytes(len(self.copy())))

    def copy(self) -> bytes:
        """Return what the worker has written, but for the fingerprints."""
        start = WorkerStatus.heartbeat.offset
        return ctypes.string_at(ctypes.addressof(self) + start, WorkerStatus.ring.offset - start)

    def put_back(self, copy: bytes) -> None:
        ctypes.memmove(ctypes.addressof(self) + WorkerStatus.heartbeat.offset, copy, len(copy))


def shared_file(size: int = 0) -> int:
    """Open a file with no name, in memory where the system allows, and return its descriptor."""
    if HAS_MEMORY_FILES:
        descriptor = memory_file("onward")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
