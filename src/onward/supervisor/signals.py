"""The signals that the supervisor acts on. The handlers only set flags."""

import os
import signal
from collections.abc import Callable
from typing import Any

from onward.errors import STOPPED
from onward.protocol.messages import STOP_SIGNALS

_EXIT_CODES = {**STOP_SIGNALS, signal.SIGHUP: STOPPED}


class Signals:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.stop: signal.Signals | None = None
        self.interrupts = 0
        self.suspend = False
        self._wake = wake
        numbers = [*STOP_SIGNALS, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` is to be respected
            numbers.append(signal.SIGHUP)
        self._earlier: dict[int, Any] = {n: signal.signal(n, self._handle) for n in numbers}

    @property
    def exit_code(self) -> int | None:
        return self.stop and _EXIT_CODES[self.stop]

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGTSTP:
            self.suspend = True
        else:
            self.stop = self.stop or signal.Signals(number)
            self.interrupts += number == signal.SIGINT
        self._wake()

    def sleep_until_continued(self) -> None:
        """What Ctrl-Z would have done to this process."""
        self.suspend = False
        os.kill(os.getpid(), signal.SIGSTOP)

    def close(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
