"""One launch at a time in a run folder. The kernel frees the lock when its holder dies."""

import contextlib
import os
import shlex
import socket
import sys
import time

import filelock

from onward.errors import UsageError
from onward.runs.paths import RunPaths

# A holder that was just killed keeps the lock until the kernel has taken it apart.
_PATIENCE = 1.0


class RunLock:
    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._lock = filelock.FileLock(paths.lock, thread_local=False)
        try:
            self._lock.acquire(timeout=_PATIENCE)
        except filelock.Timeout:
            raise UsageError(
                f"{paths.root} is in use by {self._holder()}. "
                "Wait for that launch, stop it, or choose another --dir."
            ) from None
        with contextlib.suppress(OSError):  # A full disk is no reason to refuse a resume.
            paths.holder.write_text(
                f"process {os.getpid()} on {socket.gethostname()}, "
                f"since {time.strftime('%Y-%m-%d %H:%M:%S')} ({shlex.join(sys.argv)})",
                errors="replace",
            )

    def _holder(self) -> str:
        with contextlib.suppress(OSError):
            return self._paths.holder.read_text(errors="replace")
        return "another launch"

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._paths.holder.unlink()
        self._lock.release()
