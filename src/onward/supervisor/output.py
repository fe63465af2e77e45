"""Carries a worker's output to the user and into `logs/`."""

import contextlib
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onward.runs.secrets import Blanker

# Seconds for which a worker's output is held up for a slow reader, after each read. It then goes
# on, so that a reader that has stalled holds up neither the training nor a stop.
_BACK_PRESSURE = 0.1


@dataclass(frozen=True)
class ProgressReport:
    """Where the training stands, for the progress line."""

    step: int
    last_step: int | None  # where the current loop will end, if that is known
    epoch: int
    metrics: Mapping[str, object]


class Display(Protocol):
    """What the supervisor needs from whoever shows a run to the user."""

    def write(self, descriptor: int, data: bytes) -> None:
        """Pass output on to standard output (1) or standard error (2), without blocking.

        Any thread may call this.
        """

    def wait(self, timeout: float) -> bool:
        """Wait for the reader to take all that was written, and return whether it has."""

    def show(self, status: ProgressReport | None) -> str | None:
        """Show the progress, or with None clear it. Return a line when one is due for the log.

        It is called several times a second.
        """


class Relay:
    """Copies one worker's output to the display and to its log, on a thread.

    The worker gets a terminal wherever the supervisor has one, so it behaves as if run directly.
    """

    def __init__(self, display: Display) -> None:
        self._display = display
        self._lock = threading.RLock()
        self._log: int | None = None
        self._blanker = Blanker()
        self._targets: dict[int, int] = {}  # by our end: the descriptor that it goes on to
        self.heard_at = time.monotonic()
        self.stdout = self._channel(1)
        # One channel keeps the order of the two streams where they end up together anyway.
        self.stderr = self.stdout if is_same_file(1, 2) else self._channel(2)
        self._closing, self._close = os.pipe()
        self._thread = threading.Thread(target=self._forward, name="onward-relay", daemon=True)
        self._thread.start()

    def _channel(self, target: int) -> int:
        if os.isatty(target):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            termios.tcsetwinsize(theirs, termios.tcgetwinsize(target))
        else:
            ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._targets[ours] = target
        return theirs

    def log_to(self, path: Path) -> None:
        """Append to this file from now on."""
        with self._lock:
            self._close_log()
            self._blanker = Blanker()
            with contextlib.suppress(OSError):  # Training goes on without its log.
                self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _close_log(self) -> None:
        self.record(b"", is_last=True)
        if self._log is not None:
            os.close(self._log)
        self._log = None

    def record(self, data: bytes, is_last: bool = False) -> None:
        """Write to the log alone, without secrets."""
        with self._lock, contextlib.suppress(OSError):
            if self._log is not None:
                os.write(self._log, self._blanker.feed(data, is_last))

    def flush(self) -> None:
        """Pass on what has been written so far, so that our own next line comes after it."""
        self._pass_on(reads=64)  # A worker that never stops writing must not hold us here.

    def _pass_on(self, reads: int) -> None:
        with self._lock:
            for ours, target in self._targets.items():
                with contextlib.suppress(OSError):
                    for _ in range(reads):
                        data = os.read(ours, 1 << 16)
                        self.heard_at = time.monotonic()
                        self.record(data)
                        self._display.write(target, data)

    def _forward(self) -> None:
        while self._closing not in select.select([*self._targets, self._closing], [], [])[0]:
            self._pass_on(reads=1)
            self._display.wait(_BACK_PRESSURE)

    def close(self) -> None:
        os.close(self._close)
        self._thread.join()
        self.flush()
        self._close_log()
        for descriptor in {*self._targets, self.stdout, self.stderr, self._closing}:
            os.close(descriptor)
        self._targets.clear()


def is_same_file(first: int, second: int) -> bool:
    """Tell whether two descriptors lead to the same file, pipe or terminal."""
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False
