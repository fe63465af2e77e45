"""Notices a request to stop, passes it to the workers, and knows how long to wait for them."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onward.errors import INTERRUPTED, STOPPED
from onward.protocol.board import Phase
from onward.protocol.messages import REGROUP, STOP_SIGNALS
from onward.supervisor.signals import Signals
from onward.supervisor.worker import Worker

if TYPE_CHECKING:
    from onward.supervisor.cluster.remote_home import AnyHome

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

    def code(self, home: "AnyHome") -> int | None:
        """The exit code, once anything has asked for a stop. The first call passes the word on."""
        if not self.stop and (stop := self._look(home)):
            self.begin(home, stop)
        return self.stop.code if self.stop else None

    def _look(self, home: "AnyHome") -> Stop | None:
        if asked := self._signals.stop:
            code = self._signals.exit_code or STOPPED
            return Stop(code, "Ctrl-C" if code == INTERRUPTED else asked.name)
        if home.stop_requested:
            return Stop(STOPPED, "onward stop")
        if (code := max(worker.board.stop for worker in self._workers)) not in (0, REGROUP):
            return Stop(code, "Ctrl-C" if code == INTERRUPTED else "a signal")
        limit = home.settings.time_limit
        if limit and time.monotonic() - self._began_at >= limit:
            return Stop(STOPPED, "the time limit")
        return None

    def begin(self, home: "AnyHome", stop: Stop) -> None:
        """Only the first stop counts."""
        if self.stop:
            return
        self.stop, self._stopped_at = stop, time.monotonic()
        for worker in self._workers:
            worker.board.stop = stop.code
            if not worker.pid:
                asked = self._signals.stop
                worker.signal(asked if asked in STOP_SIGNALS else signal.SIGTERM)
        home.keeper.hurry()  # in case a SIGKILL follows before the next safe point
        advice = "; a second Ctrl-C ends it at once" * (stop.code == INTERRUPTED)
        self._say(f"stopping for {stop.reason}{advice}")

    @property
    def is_urgent(self) -> bool:
        """After a second Ctrl-C, nothing is waited for."""
        return self._signals.interrupts > 1

    def is_past_waiting(self, grace: float) -> bool:
        if self.is_urgent:
            return True
        if any(w.board.in_loop or w.board.phase == Phase.SAVE for w in self._workers):
            return False
        has_joined = all(worker.pid or worker.can_fork for worker in self._workers)
        return time.monotonic() - self._stopped_at > (_LAST_WORDS if has_joined else grace)
