"""Tells the epoch of RITM's `last_checkpoint.pth`, which neither its name nor its content says.

RITM's trainer writes that file once after every epoch, so the supervisor counts the writes.
"""

import contextlib
import ctypes
import os
import re
import select
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

from onward.format import Event
from onward.runs.journal import read_journal
from onward.store.checkpoints import file_checksum
from onward.supervisor.supervisor import Supervisor

LAST = "last_checkpoint.pth"
_NUMBERED = re.compile(r"([0-9]+)\.pth")

# From <sys/inotify.h>. The standard library has no binding, and polling would miss a quick epoch.
_CLOSE_WRITE, _OPEN, _MOVED_TO = 0x8, 0x20, 0x80
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the length of the name that follows


def epochs_by_name(name: str) -> int | None:
    """Return how many epochs a numbered file holds. RITM counts from 0, so `004.pth` holds five."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) + 1 if match else None


class EpochCounter:
    """Counts an attempt's writes of `last_checkpoint.pth`, on from its `start_epoch`.

    Each count is journalled with the file's checksum, so it holds for later launches, and for that
    very content only. Each numbered file checks the count. If one disagrees, the function saves in
    some other rhythm, and the run counts no more: a count that is too high would skip epochs.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._folder = supervisor, supervisor.folder.pinned.checkpoints
        self._lock = threading.Lock()
        self._inotify: int | None = None
        self._attempt = self._start_epoch = self._epochs = 0
        self._by_checksum: dict[object, int] = {}
        self._has_given_up = False
        self.furthest = 0  # the most epochs that this launch has seen saved
        for entry in read_journal(supervisor.folder.pinned.journal):
            self._has_given_up |= entry["event"] == Event.MISCOUNTED
            if entry["event"] == Event.TRAINED and isinstance(entry.get("epoch"), int):
                self._by_checksum[entry.get("checksum")] = entry["epoch"]

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count in a thread, so that the journal is up to date if the supervisor is killed too."""
        with contextlib.ExitStack() as stack:
            if (inotify := _watch(self._folder)) is not None:
                self._inotify, (ended, end) = inotify, os.pipe()
                thread = threading.Thread(target=self._follow, args=(inotify, ended), daemon=True)
                thread.start()
                stack.callback(os.close, inotify)
                stack.callback(os.close, ended)
                stack.callback(self.catch_up)
                stack.callback(thread.join)
                stack.callback(os.close, end)
            yield

    def _follow(self, inotify: int, ended: int) -> None:
        while ended not in select.select([inotify, ended], [], [])[0]:
            self.catch_up()

    def next_attempt_starts_at(self, start_epoch: int) -> None:
        self._start_epoch = start_epoch

    def catch_up(self) -> None:
        """Count and journal the writes so far."""
        with self._lock:
            names = [] if self._inotify is None else _written(self._inotify)
            for name in names:
                self._count(name)
            if LAST in names and not self._has_given_up and (checksum := self._checksum()):
                self._by_checksum[checksum] = self._epochs
                self.furthest = max(self.furthest, self._epochs)
                self._supervisor.log_event(Event.TRAINED, epoch=self._epochs, checksum=checksum)

    def _count(self, name: str) -> None:
        if (attempt := self._supervisor.folder.journal.attempts) != self._attempt:
            self._attempt, self._epochs = attempt, self._start_epoch
        if name == LAST:
            self._epochs += 1
        named = epochs_by_name(name)
        # An epoch's numbered file may come before its `last_checkpoint.pth`, or after.
        if named and self._epochs not in (named - 1, named) and not self._has_given_up:
            self._has_given_up = True
            self._supervisor.log_event(Event.MISCOUNTED, file=name, epoch=self._epochs)

    def epochs_in(self, path: Path) -> int | None:
        """Return how many finished epochs a checkpoint holds, if that is known."""
        if path.name != LAST:
            return epochs_by_name(path.name)
        return None if self._has_given_up else self._by_checksum.get(self._checksum() or "")

    def _checksum(self) -> str | None:
        with contextlib.suppress(OSError):
            return file_checksum(self._folder / LAST)
        return None


def _watch(folder: Path) -> int | None:
    """Return an inotify descriptor for a folder's files, or None where the system gives none."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "inotify_init1"):
        return None
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
    if (descriptor := int(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))) < 0:
        return None
    # The kernel merges like events in a row. The openings keep two writes apart.
    mask = _OPEN | _CLOSE_WRITE | _MOVED_TO
    if libc.inotify_add_watch(descriptor, os.fsencode(folder), mask) < 0:
        os.close(descriptor)
        return None
    return descriptor


def _written(inotify: int) -> list[str]:
    """List, in order, the files that were written or renamed into place since the last call."""
    events, names, at = b"", [], 0
    with contextlib.suppress(BlockingIOError):
        while True:
            events += os.read(inotify, 1 << 16)
    while at < len(events):
        _, mask, _, length = _EVENT.unpack_from(events, at)
        at += _EVENT.size + length
        if mask & (_CLOSE_WRITE | _MOVED_TO):
            names.append(os.fsdecode(events[at - length : at].rstrip(b"\0")))
    return names
