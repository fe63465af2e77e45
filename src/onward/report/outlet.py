"""Writes to standard output or error without ever waiting for whoever reads it."""

import collections
import contextlib
import os
import select
import threading

from onward.config.units import format_size

_MOST_BACKLOG = 16 << 20  # bytes


class Outlet:
    """Queues output for one descriptor, which a thread then writes.

    A pager, a frozen ssh or a log shipper may stop reading at any time. The descriptor cannot be
    made non-blocking, as it is shared with the shell. Beyond `_MOST_BACKLOG`, the oldest output
    makes way for the newest, and a line in its place says so.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: collections.deque[bytes] = collections.deque()
        self._backlog = 0  # bytes in the queue or being written
        self._dropped = 0  # bytes, from before the queue's first
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name="onward-outlet", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._changed:
            self._queue.append(data)
            self._backlog += len(data)
            while self._backlog > _MOST_BACKLOG and len(self._queue) > 1:
                size = len(self._queue.popleft())
                self._backlog -= size
                self._dropped += size
            self._changed.notify_all()

    def wait(self, timeout: float) -> bool:
        """Wait for the reader to take all that was written, and return whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._backlog, timeout)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data, dropped, self._dropped = self._queue.popleft(), self._dropped, 0
            if dropped:
                size = format_size(dropped)
                self._write_all(f"\nonward: {size} was not read in time; it is in logs/\n".encode())
            self._write_all(data)
            with self._changed:
                self._backlog -= len(data)
                self._changed.notify_all()

    def _write_all(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # A reader that has gone must not end the training.
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
