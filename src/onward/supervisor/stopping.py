"""Notices a request to stop, passes it to the workers, and knows how long to wait for them."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onward.errors import INTERRUPTED, STOPPED
from onward.protocol.messages import (
    OTHER_STOP_SIGNALS,
    REGROUP,
    STOP_SIGNALS,
    WARNING_SIGNALS,
    exit_code_after,
    stop_signals_with,
)
from onward.protocol.status import Phase
from onward.supervisor.open_run import RunView
from onward.supervisor.worker import Worker

_PASSED_ON = (*STOP_SIGNALS, *WARNING_SIGNALS)  # to a program; for any other it gets SIGTERM
# Outside its loops a script has nothing unsaved. After a stop, it gets this long to end by itself.
_EXIT_PATIENCE = 1.0


class Signals:
    """Catches the signals that the supervisor acts on. A handler only sets flags and wakes it."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.stop: int | None = None
        self.interrupts = 0
        self.suspend = False
        self._wake = wake
        numbers = [*stop_signals_with(OTHER_STOP_SIGNALS), signal.SIGTSTP]
        self._earlier: dict[int, Any] = {n: signal.signal(n, self._handle) for n in numbers}

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGTSTP:
            self.suspend = True
        else:
            self.stop = self.stop or number
            if number == signal.SIGINT:
                self.interrupts += 1
        self._wake()

    def sleep_until_continued(self) -> None:
        """Suspend this process, as Ctrl-Z would have done without the handler."""
        self.suspend = False
        os.kill(os.getpid(), signal.SIGSTOP)

    def close(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class StopRequest:
    """A request to save and exit: the exit code, and the reason to show."""

    code: int
    reason: str

    def on(self, machine: int) -> "StopRequest":
        """Return the same request, with the machine that it came from in its reason."""
        return StopRequest(self.code, f"{self.reason} on machine {machine}")


class Stopper:
    """Turns signals, `onward stop` and the time limit into one request to the workers.

    `stop` is None until something asks, and then stays set. Workers that have joined save at their
    next safe point; other programs get a signal.
    """

    def __init__(self, workers: list[Worker], signals: Signals, say: Callable[[str], None]) -> None:
        self._workers, self._signals, self._say = workers, signals, say
        self._began_at = time.monotonic()
        self._stopped_at = 0.0
        self.stop: StopRequest | None = None

    def poll(self, open_run: RunView) -> int | None:
        """Look for a request to stop and pass it on. Return its exit code, if there is one."""
        if not self.stop and (stop := self._find_request(open_run)):
            self.begin(open_run, stop)
        return self.stop.code if self.stop else None

    def is_asked(self, open_run: RunView) -> bool:
        """Tell whether there is a request to stop, without passing it on."""
        return bool(self.stop or self._find_request(open_run))

    def signalled(self) -> StopRequest | None:
        """Return the request that a signal has made, if one has."""
        if not (asked := self._signals.stop):
            return None
        code = exit_code_after(asked)
        return StopRequest(code, "Ctrl-C" if code == INTERRUPTED else _name_of(asked))

    def _find_request(self, open_run: RunView) -> StopRequest | None:
        if stop := self.signalled():
            return stop
        if open_run.has_lost_lease:
            return StopRequest(STOPPED, "another launch, which has taken over the mirror")
        if open_run.stop_requested:
            return StopRequest(STOPPED, "onward stop")
        if (code := max(worker.status.stop for worker in self._workers)) not in (0, REGROUP):
            return StopRequest(code, "Ctrl-C" if code == INTERRUPTED else "a signal")
        limit = open_run.settings.time_limit
        if limit and time.monotonic() - self._began_at >= limit:
            return StopRequest(STOPPED, "the time limit")
        return None

    def begin(self, open_run: RunView, stop: StopRequest) -> None:
        """Pass a request on to the workers. Only the first one counts."""
        if self.stop:
            return
        self.stop, self._stopped_at = stop, time.monotonic()
        for worker in self._workers:
            worker.status.stop = stop.code
            if not worker.pid:
                asked = self._signals.stop
                worker.signal(asked if asked and asked in _PASSED_ON else signal.SIGTERM)
        open_run.flush_async()  # in case a SIGKILL follows before the next safe point
        advice = "; a second Ctrl-C ends it at once" if stop.code == INTERRUPTED else ""
        self._say(f"stopping for {stop.reason}{advice}")

    @property
    def is_urgent(self) -> bool:
        """Whether there has been a second Ctrl-C, after which nothing is waited for."""
        return self._signals.interrupts > 1

    def is_past_waiting(self, grace: float) -> bool:
        """Decide whether to kill the workers now. One in a loop or a save is waited for."""
        if self.is_urgent:
            return True
        if any(w.status.in_loop or w.status.phase == Phase.SAVE for w in self._workers):
            return False
        has_joined = all(worker.has_started for worker in self._workers)
        return time.monotonic() - self._stopped_at > (_EXIT_PATIENCE if has_joined else grace)


def _name_of(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
