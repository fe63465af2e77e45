"""Turns stop signals into a request to stop, whatever handlers the script has for them."""

import contextlib
import os
import signal
import threading
from typing import Any

from onward.errors import INTERRUPTED
from onward.loop.attempt import Attempt
from onward.loop.signal_handlers import install, is_onwards
from onward.protocol.messages import (
    STOP_SIGNALS,
    WARNING_SIGNALS,
    exit_code_after,
    stop_signals_with,
)

# If the script handles one of these, it asks for a stop only if the script quits on it.
_HINTS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU, *WARNING_SIGNALS)


class StopSignals:
    """Holds the handlers during a loop, and hears the signals that go to the script's own.

    The usual handler calls `sys.exit(0)`, or sets a flag for a `break`. Either would pass for the
    end of the training. So such handlers are set aside in a loop, where there are safe points to
    stop at. They still run outside the loops, or if the script has only just installed them. Python
    writes the number of every signal that it handles to a pipe, which tells of those.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._status = attempt, attempt.status
        self._earlier: dict[int, Any] = {}
        self._passed_over: signal.Signals | None = None  # whose handler was the script's
        self._code: int | None = None
        self._pipe: tuple[int, int] | None = None
        self.listen()

    def listen(self) -> None:
        """Get a pipe of this process's own, in place of any that a fork has inherited."""
        self._pid = os.getpid()
        for descriptor in self._pipe or ():
            os.close(descriptor)
        self._pipe = _listen() if self._attempt.host and _is_main_thread() else None

    def catch(self, on: bool) -> None:
        """Install the handlers, or put the script's own back."""
        if not _is_main_thread():
            return
        self.heard_by_script()
        others = [] if self._attempt.supervised else [signal.SIGHUP, signal.SIGXCPU]
        for number in stop_signals_with([*WARNING_SIGNALS, *others]) if on else ():
            if signal.getsignal(number) != self._ask_to_stop:
                self._earlier[number] = install(number, self._ask_to_stop)
        while self._earlier and not on:
            number, handler = self._earlier.popitem()
            if signal.getsignal(number) == self._ask_to_stop:
                signal.signal(number, handler or signal.SIG_DFL)
        if self._passed_over and not on:
            name, self._passed_over = self._passed_over.name, None
            self._attempt.say(
                f"in a loop {name} stops the run, and the script's own handler is not called. "
                "To clean up, use `finally` or atexit."
            )

    def heard_by_script(self, is_leaving: bool = False) -> int | None:
        """Return the exit code of a stop signal that has gone to a handler of the script's.

        `is_leaving` says that the script is leaving a pass or a loop early, or calls `sys.exit`.
        """
        numbers = b""
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self._pipe[0], 1 << 16) if self._pipe else b""
        for number in set(numbers):
            is_stop = number in STOP_SIGNALS or (is_leaving and number in _HINTS)
            if is_stop and not is_onwards(signal.getsignal(number)):
                self._code = self._status.stop = exit_code_after(number)
        return self._code

    def close(self) -> None:
        self.catch(False)
        if self._pipe and _is_main_thread():
            if (other := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                signal.set_wakeup_fd(other)
            for descriptor in self._pipe:
                os.close(descriptor)
            self._pipe = None

    def _ask_to_stop(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            return
        named = signal.Signals(number)
        is_second = named == signal.SIGINT and self._status.stop == INTERRUPTED
        if is_second and not self._attempt.supervised:  # A supervisor counts them itself.
            raise KeyboardInterrupt
        earlier = self._earlier.get(named)
        if callable(earlier) and earlier != signal.default_int_handler and not is_onwards(earlier):
            self._passed_over = named
        self._status.stop = max(self._status.stop, exit_code_after(number))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _listen() -> tuple[int, int] | None:
    """Have Python write the signals that it handles to a new pipe, unless an event loop has one."""
    pipe = os.pipe()
    for descriptor in pipe:
        os.set_blocking(descriptor, False)
    if (other := signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False)) == -1:
        # The signals that a child gets are not this run's.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        return pipe
    signal.set_wakeup_fd(other)
    for descriptor in pipe:
        os.close(descriptor)
    return None
