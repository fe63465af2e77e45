"""Admits one launch at a time to a run folder, also where the file system has no locks."""

import contextlib
import errno
import fcntl
import os
import re
import shlex
import socket
import sys
import time
import weakref
from pathlib import Path

import psutil

from onward.errors import UsageError
from onward.runs.handle import is_same_file
from onward.runs.paths import RunPaths
from onward.runs.secrets import References

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)
# A holder that was just killed keeps the lock until the kernel has taken it apart.
_PATIENCE = 1.0
# Seconds without a new `run.json`, which a live launch writes every three, to count it as dead.
_SILENCE = 12.0
_POLL = 0.05
_HOLDER = re.compile(r"process ([0-9]{1,9}) on (\S+), since ")

_held: "weakref.WeakSet[RunLock]" = weakref.WeakSet()


class RunLock:
    """Holds a `flock` on the folder's `.lock`, which the kernel frees when the holder dies.

    Where there is no `flock`, as on Lustre with `noflock`, `is_enforced` is false and the file
    `.holder` is the lock. One that a dead launch has left is taken over. The taker makes a new
    `.lock`, so a holder that was only silent sees from `is_held` that it must write no more.
    """

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._descriptor: int | None = None
        _held.add(self)
        try:
            self.is_enforced = self._lock_by_kernel()
            if not self.is_enforced:
                self._lock_by_marker()
            elif self._is_held_from_afar():
                raise self._in_use()
        except BaseException:
            self._close()
            raise
        command = shlex.join(References(os.environ).in_words(sys.argv))
        with contextlib.suppress(OSError):  # It only tells others who is in their way.
            paths.holder.write_text(
                f"process {os.getpid()} on {socket.gethostname()}, "
                f"since {time.strftime('%Y-%m-%d %H:%M:%S')} ({command})",
                errors="replace",
            )

    def _open(self) -> int:
        self._close()
        self._descriptor = os.open(self._paths.lock, os.O_RDWR | os.O_CREAT, 0o666)
        return self._descriptor

    def _lock_by_kernel(self) -> bool:
        """Take the `flock`, or return False if the file system has none."""
        descriptor, deadline = self._open(), time.monotonic() + _PATIENCE
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise self._in_use() from None
                time.sleep(_POLL)
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    return False
                raise
            else:
                return True

    def _lock_by_marker(self) -> None:
        try:
            self._paths.holder.touch(exist_ok=False)
        except FileExistsError:
            if self._is_holder_alive():
                raise self._in_use() from None
            self._close()
            self._paths.lock.unlink(missing_ok=True)
            self._open()

    def _is_holder_alive(self) -> bool:
        """Look for the holder's process, or else watch for signs of life: clocks may differ."""
        holder = _HOLDER.match(self._holder())
        is_here = holder and holder[2] == socket.gethostname()
        if holder and is_here and not _is_running(int(holder[1])):
            return False
        return self._shows_life(_SILENCE)

    def _is_held_from_afar(self) -> bool:
        """Look for a live holder on another host, as some mounts keep a lock to one machine."""
        holder = _HOLDER.match(self._holder())
        if not holder or holder[2] == socket.gethostname() or not self._paths.record.exists():
            return False
        silent_for = max(time.time() - self._paths.record.stat().st_mtime, 0)
        return self._shows_life(_SILENCE - silent_for)

    def _shows_life(self, seconds: float) -> bool:
        signs = self._paths.record, self._paths.holder
        before, deadline = list(map(_read, signs)), time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(5 * _POLL)
            if list(map(_read, signs)) != before:
                return True
        return False

    def _holder(self) -> str:
        return _read(self._paths.holder) or "another launch"

    def _in_use(self) -> UsageError:
        return UsageError(
            f"{self._paths.root.resolve()} is in use by {self._holder()}. "
            "Wait for that launch, stop it, or choose another --dir."
        )

    @property
    def is_held(self) -> bool:
        """Tell whether the folder's `.lock` is still the file that this launch has locked."""
        return self._descriptor is not None and is_same_file(self._descriptor, self._paths.lock)

    def release(self) -> None:
        if self.is_held:
            with contextlib.suppress(OSError):
                self._paths.holder.unlink()
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _close_in_child() -> None:
    """Keep a fork, such as a loader worker, from holding the folder after its parent has died."""
    for lock in _held:
        lock._close()


os.register_at_fork(after_in_child=_close_in_child)
