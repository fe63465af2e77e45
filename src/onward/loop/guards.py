"""The guards that check a run at each safe point: for non-finite values, and for leaks."""

import contextlib
import ctypes
import multiprocessing
import os
import resource
import time
from dataclasses import dataclass

import psutil
import torch

from onward.config.units import format_size
from onward.errors import OnwardError, announce
from onward.format import Event
from onward.loop.attempt import Attempt
from onward.loop.errors import Diverged, Restart
from onward.loop.skips import Skips
from onward.loop.snapshots import Snapshots
from onward.state.tracked import Tracked
from onward.store.free_memory import available_memory
from onward.store.snapshots import Poisoned
from onward.tensors.memory import give_back


class NonFiniteGuard:
    """Leaves out an update whose loss or gradient is non-finite, and a step that spoils weights.

    Checking every weight after every step would be slow, so the store checks each snapshot
    instead. If one is spoilt, the run goes back, and only then checks each step up to there.
    """

    def __init__(self, attempt: Attempt, tracked: Tracked, skips: Skips) -> None:
        self._attempt, self._tracked, self._skips = attempt, tracked, skips
        self._suspect_until = attempt.resume_point.suspect_until
        self._is_unscaled = attempt.settings.precision == "fp16"  # by hand, and not yet said
        self._skipped_updates = attempt.decisions(Event.NONFINITE_UPDATE)

    def was_skipped(self, update: int) -> bool:
        """Tell whether the journal says to leave this update out, and count it if so."""
        for decision in self._skipped_updates.get(self._attempt.position.step, ()):
            if decision["work"] == update:
                self._skips.nonfinite(decision["cause"].capitalize())
                return True
        return False

    def skip(self, update: int, what: str) -> None:
        """Leave out an update on all ranks, or raise if spoilt weights are what explains it."""
        attempt = self._attempt
        own = next(self._tracked.nonfinite_weights(), None)
        for weight in attempt.group.exchange(own, "run.update"):
            if weight:
                raise attempt.end_with(Poisoned(weight, attempt.position.step + 1))
        attempt.record_decision(Event.NONFINITE_UPDATE, all_know=True, work=update, cause=what)
        self._skips.nonfinite(what.capitalize())
        attempt.say(f"skipped: an update of step {attempt.position.step}, as {what} is non-finite")

    def at_safe_point(self) -> None:
        attempt = self._attempt
        if self._is_unscaled and self._tracked.hand_written.ever_by_hand:
            self._is_unscaled = False
            attempt.say(
                "--precision fp16 scales the loss only in run.update. "
                "For a hand-written backward, use bf16, or track a GradScaler of your own."
            )
        if self._tracked.hand_written.stepped:
            self._skips.steps_left_out = 0
        if not 0 < attempt.position.step <= self._suspect_until:
            return
        if not (weight := next(self._tracked.nonfinite_weights(), None)):
            return
        step = attempt.position.step - 1
        if not attempt.settings.max_nonfinite:
            raise Diverged(f"Step {step} made {weight} non-finite, and --max-nonfinite is 0.", step)
        if step in attempt.decisions(Event.SKIPPED_STEP):
            raise OnwardError(
                f"{weight} is non-finite after step {step} even with that step left out. "
                "Look at the code that changes weights between steps."
            )
        attempt.record_decision(Event.SKIPPED_STEP, step=step, weight=weight)
        announce(f"skipped: step {step}, which made {weight} non-finite")
        raise Restart(f"step {step} has to be undone", self._suspect_until)

    def count_skipped_step(self) -> None:
        # What was accumulated for this step may be the very poison, and the step would clear it.
        self._tracked.hand_written.load_state_dict({})
        self._skips.steps_left_out += 1
        self._skips.nonfinite("A weight")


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


class LeakGuard:
    """Notices memory that grows step by step, and restarts before it runs out."""

    def __init__(self, attempt: Attempt, snapshots: Snapshots) -> None:
        self._attempt, self._snapshots = attempt, snapshots
        self._gauge = _Gauge(attempt.device, attempt.settings.memory_cap)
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
            self._children, self._children_read_at = _used_by_children(), now + _READ_CHILDREN_EVERY
        rose = False
        for kind, used in self._used().items():
            trend = self._trends.get(kind) or self._trends.setdefault(kind, _Trend(used, used))
            if used >= trend.highest + _SMALLEST_RISE:
                trend.highest, trend.rises, rose = used, trend.rises + 1, True
        self._pause = _SHORTEST_PAUSE if rose else min(2 * self._pause, _LONGEST_PAUSE)
        self._read_at = now + self._pause
        if rose and self._growth(_RESTART_AT) and self._snapshots.can_take():
            give_back(self._attempt.device)
            if cause := self._growth(_RESTART_AT):
                if self._attempt.group.size == 1:  # Other ranks do not know of this.
                    self._snapshots.take_waiting()
                self._act(cause)

    def restart_if_to_blame(self) -> None:
        """Restart if a leak is why a batch has not fitted, as a split would change the result."""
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
                used -= _holes_in_heap() if kind == "capped" else 0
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
            text = f"Leak: {cause}, and --on-leak is fail. Look for what keeps growing."
            raise self._attempt.end_with(OnwardError(text))
        if self._attempt.supervised:
            raise self._attempt.end_with(Restart(cause))
        announce(f"{cause}. Under `onward run`, a restart would now win it back.")
        self._on = False

    def close(self) -> None:
        self._gauge.close()


class _HeapInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


def _holes_in_heap() -> int:
    """Count the bytes that glibc holds free for later. A cap counts them, but they are no leak."""
    if not (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    ask.restype = _HeapInfo
    return int(ask().free)


class _Gauge:
    """Reads this process's use of memory, cheaply enough for every step."""

    def __init__(self, device: torch.device, cap: int | None) -> None:
        self._device, self._cap = device, cap
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if psutil.LINUX else None
        self._data_limit = resource.getrlimit(resource.RLIMIT_DATA)[0]

    def used(self) -> dict[str, int]:
        """Return the bytes in use, by kind of memory."""
        used = {}
        if self._statm is not None:
            pages = [int(word) for word in os.pread(self._statm, 200, 0).split()]
            # Shared pages are left out: snapshots and mapped data sets are no leak.
            used["host"] = (pages[1] - pages[2]) * resource.getpagesize()
            if self._data_limit >= 0:
                used["capped"] = pages[5] * resource.getpagesize()
        if self._device.type == "cuda":
            used["device"] = torch.cuda.memory_allocated(self._device)
        return used

    def free(self, kind: str, used: int) -> int:
        """Return how many more bytes of that kind can be had."""
        if kind == "capped":
            return self._data_limit - used
        if kind == "device":
            cached = torch.cuda.memory_reserved(self._device) - used
            free = torch.cuda.mem_get_info(self._device)[0] + cached
            return min(free, self._cap - used) if self._cap else free
        return available_memory()

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None


def _used_by_children() -> int:
    """Count the loader workers' bytes. What they inherited counts too, but does not grow."""
    total = 0
    for child in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error):
            info = psutil.Process(child.pid).memory_info()
            total += info.rss - getattr(info, "shared", 0)
    return total
