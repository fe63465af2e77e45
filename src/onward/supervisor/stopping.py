"""Notices a request to stop, passes it to the workers, and knows how long to wait for them."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onward.errors import INTERRUPTED, STOPPED
from onward.protocol.messages import REGROUP, STOP_SIGNALS
from onward.protocol.status import Phase
from onward.supervisor.open_run import RunView
from onward.supervisor.worker import Worker

# The signals that the supervisor acts on. The handlers only set flags.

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


# Notices a request to stop, passes it to the workers, and knows how long to wait for them.


# Outside its loops a script has nothing unsaved. After a stop, it gets this long to end by itself.
_LAST_WORDS = 1.0


@dataclass(frozen=True)
class Stop:
    code: int
    reason: str

    def on(self, machine: int) -> "Stop":
        return Stop(self.code, f"{self.reason} on machine {machine}")


class Stopper:
    def __init__(self, workers: list[Worker], signals: Signals, say: Callable[[str], None]) -> None:
        self._workers, self._signals, self._say = workers, signals, say
        self._began_at = time.monotonic()
        self._stopped_at = 0.0
        self.stop: Stop | None = None

    def code(self, open_run: RunView) -> int | None:
        """The exit code, once anything has asked for a stop. The first call passes the word on."""
        if not self.stop and (stop := self._look(open_run)):
            self.begin(open_run, stop)
        return self.stop.code if self.stop else None

    def _look(self, open_run: RunView) -> Stop | None:
        if asked := self._signals.stop:
            code = self._signals.exit_code or STOPPED
            return Stop(code, "Ctrl-C" if code == INTERRUPTED else asked.name)
        if open_run.stop_requested:
            return Stop(STOPPED, "onward stop")
        if (code := max(worker.status.stop for worker in self._workers)) not in (0, REGROUP):
            return Stop(code, "Ctrl-C" if code == INTERRUPTED else "a signal")
        limit = open_run.settings.time_limit
        if limit and time.monotonic() - self._began_at >= limit:
            return Stop(STOPPED, "the time limit")
        return None

    def begin(self, open_run: RunView, stop: Stop) -> None:
        """Only the first stop counts."""
        if self.stop:
            return
        self.stop, self._stopped_at = stop, time.monotonic()
        for worker in self._workers:
            worker.status.stop = stop.code
            if not worker.pid:
                asked = self._signals.stop
                worker.signal(asked if asked in STOP_SIGNALS else signal.SIGTERM)
        open_run.flush_async()  # in case a SIGKILL follows before the next safe point
        advice = "; a second Ctrl-C ends it at once" * (stop.code == INTERRUPTED)
        self._say(f"stopping for {stop.reason}{advice}")

    @property
    def is_urgent(self) -> bool:
        """After a second Ctrl-C, nothing is waited for."""
        return self._signals.interrupts > 1

    def is_past_waiting(self, grace: float) -> bool:
        if self.is_urgent:
            return True
        if any(w.status.in_loop or w.status.phase == Phase.SAVE for w in self._workers):
            return False
        has_joined = all(worker.pid or worker.can_fork for worker in self._workers)
        return time.monotonic() - self._stopped_at > (_LAST_WORDS if has_joined else grace)
