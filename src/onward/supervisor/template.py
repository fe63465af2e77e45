"""A late template, as the supervisor sees it. `worker/fork.py` has the process's side."""

import contextlib
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil

from onward.protocol.messages import RETIRE_SIGNAL, Greeting
from onward.supervisor.channel import Channel

# A template is given up once the free memory is less than so many times what it alone holds.
_SPARE_MEMORY = 3
_NEGLIGIBLE = 128 << 20  # bytes


class Template:
    """A copy of an attempt from late in its set-up, which forks later attempts.

    It is *idle* until `fork`, and then *busy* until it has reported that fork's end. `retire` frees
    its memory in either state. If it dies while it is busy, the attempt counts as killed.
    """

    def __init__(self, connection: Connection, on_exit: Callable[[int], None]) -> None:
        self._on_exit = on_exit
        self.is_usable = True
        self._is_busy = False
        self._process: psutil.Process | None = None
        self._lock = threading.Lock()
        self._channel = Channel(connection, self._hear, self._hear_of_death)

    def _hear(self, message: Greeting | int) -> None:
        if isinstance(message, Greeting):
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(message.pid)
        else:
            self._report(message)

    def _hear_of_death(self) -> None:
        self.is_usable = False
        self._report(-signal.SIGKILL)

    def _report(self, code: int) -> None:
        with self._lock:
            was_busy, self._is_busy = self._is_busy, False
        if was_busy:
            self._on_exit(code)

    def fork(self, attempt: Connection) -> None:
        """Have it fork an attempt, with this connection."""
        self._is_busy = True
        self._channel.hand_over(attempt)
        if not self.is_usable:
            self._report(-signal.SIGKILL)

    def is_too_large(self, free: int) -> bool:
        """Tell whether it holds memory that the run may soon need."""
        with contextlib.suppress(psutil.Error):
            # The first figure is quickly read, and never less than the second.
            if self._process and free < _SPARE_MEMORY * self._process.memory_info().rss:
                held = self._process.memory_full_info().uss
                return bool(held > _NEGLIGIBLE and free < _SPARE_MEMORY * held)
        return False

    def retire(self) -> None:
        """Have it give back its memory. It still reports the end of a fork that runs."""
        self.is_usable = False
        if self._is_busy:
            self.signal(RETIRE_SIGNAL)
        else:
            self._channel.hang_up()

    def signal(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            if self._process:
                self._process.send_signal(number)

    def close(self) -> None:
        self._is_busy = self.is_usable = False
        self.signal(signal.SIGKILL)
        self._channel.close()
