"""Turns stop signals into a request to stop, for a worker that has no supervisor to do so."""

import signal
import threading
from typing import Any

from onward.errors import INTERRUPTED
from onward.loop.attempt import Attempt
from onward.protocol.messages import WARNING_SIGNALS, exit_code_after, stop_signals_with


class StopSignals:
    """Holds the handlers only during a loop: elsewhere there is no safe point to stop at."""

    def __init__(self, attempt: Attempt) -> None:
        self._status, self._is_needed = attempt.status, not attempt.supervised
        self._earlier: dict[int, Any] = {}

    def catch(self, on: bool) -> None:
        """Install the handlers, or put the script's own back."""
        if not self._is_needed or threading.current_thread() is not threading.main_thread():
            return
        if on and not self._earlier:
            numbers = stop_signals_with([*WARNING_SIGNALS, signal.SIGHUP, signal.SIGXCPU])
            self._earlier = {n: signal.signal(n, self._ask_to_stop) for n in numbers}
        while self._earlier and not on:
            number, handler = self._earlier.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def _ask_to_stop(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._status.stop == INTERRUPTED:
            raise KeyboardInterrupt
        self._status.stop = exit_code_after(number)
