"""Notices memory that grows step by step, and restarts before it runs out."""

import time
from dataclasses import dataclass

from onward.config.units import format_size
from onward.errors import OnwardError, announce
from onward.frameworks.memory import Gauge, give_back, holes_in_heap, used_by_children
from onward.loop.attempt import Attempt
from onward.loop.faults import Restart
from onward.loop.saver import Saver

_WARM_UP = 2  # steps in which optimizers and caches take their memory
_RISES = 4  # So many new highs make a trend, where one or two are just a larger batch.
_SMALLEST_RISE = 1 << 20
# In seconds. While memory grows it is read at every step, and otherwise ever more rarely.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _READ_CHILDREN_EVERY = 0.0005, 0.05, 1.0
# Growth as a share of the room that there was: when to restart, and when it explains a failure.
_RESTART_AT, _BLAME_AT = 0.7, 0.25


@dataclass
class _Trend:
    first: int
    highest: int
    rises: int = 0


class LeakWatch:
    def __init__(self, attempt: Attempt, saver: Saver) -> None:
        self._attempt, self._saver = attempt, saver
        self._gauge = Gauge(attempt.device, attempt.settings.memory_cap)
        self._trends: dict[str, _Trend] = {}
        self._first_step: int | None = None
        self._read_at = self._children_read_at = 0.0
        self._children, self._pause = 0, _SHORTEST_PAUSE
        self._on = attempt.settings.on_leak != "ignore"

    def at_safe_point(self) -> None:
        now = time.monotonic()
        if not self._on or now < self._read_at:
            return
        step = self._attempt.position.step
        if self._first_step is None:
            self._first_step = step
        if step - self._first_step < _WARM_UP:
            return
        if now >= self._children_read_at:
            self._children, self._children_read_at = used_by_children(), now + _READ_CHILDREN_EVERY
        rose = False
        for kind, used in self._used().items():
            trend = self._trends.get(kind) or self._trends.setdefault(kind, _Trend(used, used))
            if used >= trend.highest + _SMALLEST_RISE:
                trend.highest, trend.rises, rose = used, trend.rises + 1, True
        self._pause = _SHORTEST_PAUSE if rose else min(2 * self._pause, _LONGEST_PAUSE)
        self._read_at = now + self._pause
        if rose and self._growth(_RESTART_AT) and self._saver.can_take():
            give_back(self._attempt.device)
            if cause := self._growth(_RESTART_AT):
                if self._attempt.group.size == 1:  # Other ranks do not know of this.
                    self._saver.take_waiting()
                self._act(cause)

    def restart_if_to_blame(self) -> None:
        """A batch has not fitted. Splitting would change the result, and a restart would not."""
        if self._on and (cause := self._growth(_BLAME_AT)):
            self._act(cause)

    def _used(self) -> dict[str, int]:
        used = self._gauge.used()
        if "host" in used:
            used["host"] += self._children
        return used

    def _growth(self, share: float) -> str | None:
        for kind, used in self._used().items():
            trend = self._trends.get(kind)
            if trend and trend.rises >= _RISES:
                used -= holes_in_heap() if kind == "capped" else 0
                grown, free = used - trend.first, max(self._gauge.free(kind, used), 0)
                if grown > 0 and grown >= share * (grown + free):
                    return (
                        f"{'GPU memory' if kind == 'device' else 'memory'} has grown by "
                        f"{format_size(grown)} since step {self._first_step}, "
                        f"with {format_size(free)} left"
                    )
        return None

    def _act(self, cause: str) -> None:
        if self._attempt.settings.on_leak == "fail":
            raise OnwardError(f"Leak: {cause}, and --on-leak is fail. Look for what keeps growing.")
        if self._attempt.supervised:
            raise Restart(cause)
        announce(f"{cause}. Under `onward run`, a restart would now win it back.")
        self._on = False

    def close(self) -> None:
        self._gauge.close()
