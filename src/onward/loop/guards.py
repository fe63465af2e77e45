"""The guards that check a run at each safe point: for non-finite values, and for leaks."""

import contextlib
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
from onward.protocol.messages import Leak
from onward.state.tracked import Tracked
from onward.store.free_memory import available_memory
from onward.store.snapshots import Poisoned
from onward.tensors.memory import give_back, holes_in_heap, map_large_blocks, room_in_address_space


class NonFiniteGuard:
    """Leaves out an update whose loss or gradient is non-finite, and a step that spoils weights.

    Checking every weight after every step would be slow, so the store checks each snapshot
    instead. If one is spoilt, the run goes back, and only then checks each step up to there.
    """

    def __init__(self, attempt: Attempt, tracked: Tracked, skips: Skips) -> None:
        self._attempt, self._tracked, self._skips = attempt, tracked, skips
        self._is_unscaled = attempt.settings.precision == "fp16"  # by hand, and not yet said
        self._skipped_updates = attempt.decisions(Event.NONFINITE_UPDATE)

    def journalled(self, step: int, update: int) -> str | None:
        """Return what was non-finite, if the journal says to leave this update out."""
        for decision in self._skipped_updates.get(step, ()):
            if decision["work"] == update:
                return str(decision["cause"])
        return None

    def skip(self, step: int, update: int, what: str, together: bool) -> None:
        """Journal that an update is left out, or raise if spoilt weights are what explains it.

        All ranks call this. If they do so `together`, each hears about the others' weights.
        """
        attempt = self._attempt
        own = next(self._tracked.nonfinite_weights(), None)
        for weight in attempt.group.exchange(own, "run.update") if together else [own]:
            if weight:
                raise attempt.end_with(Poisoned(weight, attempt.position.step + 1))
        event = Event.NONFINITE_UPDATE
        attempt.record_decision(event, all_know=True, step=step, work=update, cause=what)
        self._skips.nonfinite(what.capitalize(), step)
        attempt.say(f"skipped: an update of step {step}, as {what} is non-finite")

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
        if not 0 < attempt.position.step <= attempt.resume_point.suspect_until:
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
        raise Restart(f"step {step} has to be undone", attempt.resume_point.suspect_until)

    def count_skipped_step(self) -> None:
        # What was accumulated for this step may be the very poison, and the step would clear it.
        self._tracked.hand_written.load_state_dict({})
        self._skips.steps_left_out += 1
        self._attempt.backlog.work_off(wait=True)  # Skips are counted in their order.
        self._skips.nonfinite("A weight", self._attempt.position.step)


_WARM_UP = 2  # steps in which optimizers and caches take their memory
_RISES = 4  # So many new highs make a trend, where one or two are just a larger batch.
_SMALLEST_RISE = 1 << 20
# In seconds. While memory grows it is read at every step, and otherwise ever more rarely.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _READ_CHILDREN_EVERY = 0.0005, 0.05, 1.0
# Shares of the room that there was. So much growth explains a failure, and a restart has helped if
# it has won back as much of the growth.
_BLAME_AT = 0.25
_BLAME_HOLES_AT = 0.1  # So much in the heap's holes explains a failure too.
_HOLES = "holes"  # as the kind of a `Leak`
_MEASURE_EVERY = 0.04  # of growth, between two measurements of the state
# A restart is due with this much left: the first, and any later one. Or with a few rises left.
_RESERVE, _LATER_RESERVE, _RISES_LEFT = 0.1, 0.03, 2.5


@dataclass
class _Trend:
    first: int
    highest: int
    rises: int = 0
    last_rise: int = 0
    measured_at: int = 0  # the growth at which the state was last measured


@dataclass(frozen=True)
class _Growth:
    """How one kind of memory has grown, less what the saved state accounts for."""

    kind: str
    grown: int
    free: int
    last_rise: int


class LeakGuard:
    """Notices memory that grows step by step, and restarts just before it runs out.

    A cache or a replay buffer looks like a leak until it levels off, so the guard waits for as long
    as it can. It does not count growth that is part of the state, as a restart brings that back. It
    does not restart twice for one step, nor again after a restart that has won nothing back.

    Holes in the heap are won back in the same way, and the next attempt keeps them from forming.
    """

    def __init__(self, attempt: Attempt, snapshots: Snapshots) -> None:
        self._attempt, self._snapshots = attempt, snapshots
        self._gauge = _Gauge(attempt.device, attempt.settings.memory_cap)
        self._trends: dict[str, _Trend] = {}
        self._first_step: int | None = None
        self._read_at = self._children_read_at = 0.0
        self._children, self._pause = 0, _SHORTEST_PAUSE
        self._on = attempt.settings.on_leak != "ignore"
        self._may_blame = True
        self._is_mapping = False  # whether large blocks are kept out of the heap
        self._first_size: int | None = None  # of the state
        self._saved_growth = 0

    @property
    def _earlier(self) -> Leak | None:
        return self._attempt.resume_point.leak

    def at_safe_point(self) -> None:
        now = time.monotonic()
        if not self._on or now < self._read_at:
            return
        step = self._attempt.position.step
        if self._first_step is None:
            self._first_step = step
            self._prevent_holes()
        if step - self._first_step < _WARM_UP:
            return
        if now >= self._children_read_at:
            self._children, self._children_read_at = _used_by_children(), now + _READ_CHILDREN_EVERY
        if not self._trends:
            self._check_earlier_restart()
        rose = False
        for kind, used in self._used().items():
            trend = self._trends.get(kind) or self._trends.setdefault(kind, _Trend(used, used))
            if used >= trend.highest + _SMALLEST_RISE:
                trend.last_rise, trend.highest = used - trend.highest, used
                trend.rises, rose = trend.rises + 1, True
                self._measure_state(trend, self._gauge.free(kind, used))
        self._pause = _SHORTEST_PAUSE if rose else min(2 * self._pause, _LONGEST_PAUSE)
        self._read_at = now + self._pause
        if rose and self._on:
            self._restart_if_due()

    def restart_if_to_blame(self) -> None:
        """Restart if a leak or the heap is why a batch has not fitted: a split alters results."""
        earlier = self._earlier
        if earlier and earlier.kind != _HOLES and earlier.step == self._attempt.position.step:
            self._may_blame = self._attempt.status.is_leaking = False  # It has not helped.
        if self._on and self._may_blame and (growth := self._growth()):
            self._act(growth)
        self._prevent_holes()
        if not self._is_mapping and (room := room_in_address_space()) is not None:
            holes = holes_in_heap()
            if holes > _BLAME_HOLES_AT * (holes + room):
                self._win_back_holes(holes, room)

    def _prevent_holes(self) -> None:
        """Keep large blocks out of the heap, if holes in it have ended the attempt before."""
        if self._earlier and self._earlier.kind == _HOLES:
            map_large_blocks()
            self._is_mapping = True

    def _win_back_holes(self, holes: int, room: int) -> None:
        """Restart with a whole heap, or else at least keep this one from getting worse."""
        attempt = self._attempt
        cause = f"holes in the heap hold {format_size(holes)}, with {format_size(room)} left"
        if attempt.supervised and attempt.settings.on_leak == "restart":
            raise attempt.end_with(Restart(cause, leak=Leak(attempt.position.step, _HOLES)))
        map_large_blocks()
        self._is_mapping = True
        announce(
            f"{cause}, so a batch or a sample that would fit may not. Under `onward run`, with "
            "--on-leak restart, a restart wins them back."
        )

    def _restart_if_due(self) -> None:
        attempt, growth = self._attempt, self._growth()
        may_restart = self._may_blame and attempt.settings.on_leak == "restart"
        attempt.status.is_leaking = bool(growth and may_restart)
        if growth and self._is_due(growth) and self._snapshots.can_take():
            give_back(attempt.device)
            if (growth := self._growth()) and self._is_due(growth):
                if attempt.group.size == 1:  # Other ranks do not know of this.
                    self._snapshots.take_waiting()
                self._act(growth)

    def _is_due(self, growth: _Growth) -> bool:
        reserve = (_LATER_RESERVE if self._earlier else _RESERVE) * (growth.grown + growth.free)
        return growth.free < max(reserve, _RISES_LEFT * growth.last_rise)

    def _check_earlier_restart(self) -> None:
        earlier = self._earlier
        used = self._used().get(earlier.kind) if earlier else None
        if earlier and used and self._gauge.free(earlier.kind, used) < earlier.free_if_cured:
            self._on = False
            announce("the restart has not won the memory back, so its growth is now left alone")

    def _measure_state(self, trend: _Trend, free: int) -> None:
        """Find out how much the state has grown, once memory has grown enough to matter."""
        grown = trend.highest - trend.first
        if grown - trend.measured_at >= _MEASURE_EVERY * (grown + free):
            trend.measured_at, size = grown, self._snapshots.own_size()
            if self._first_size is None:
                self._first_size = size
            self._saved_growth = max(size - self._first_size, 0)

    def _used(self) -> dict[str, int]:
        used = self._gauge.used()
        if "host" in used:
            used["host"] += self._children
        return used

    def _growth(self) -> _Growth | None:
        """Return the growth that a restart would win back, if it is enough to explain a failure."""
        if self._earlier and self._attempt.position.step <= self._earlier.step:
            return None
        found = []
        for kind, used in self._used().items():
            trend = self._trends.get(kind)
            if trend and trend.rises >= _RISES:
                holes = holes_in_heap() if kind == "capped" else 0
                grown, free = used - holes - trend.first, max(self._gauge.free(kind, used), 0)
                leaked = grown - self._saved_growth
                # A restore holds a second copy of the state's growth for a moment.
                can_restore = leaked + free >= self._saved_growth
                if leaked > 0 and leaked >= _BLAME_AT * (grown + holes + free) and can_restore:
                    found.append(_Growth(kind, leaked, free, trend.last_rise))
        return min(found, key=lambda growth: growth.free / growth.grown, default=None)

    def _act(self, growth: _Growth) -> None:
        attempt = self._attempt
        cause = (
            f"{'GPU memory' if growth.kind == 'device' else 'memory'} has grown by "
            f"{format_size(growth.grown)} since step {self._first_step}, "
            f"with {format_size(growth.free)} left"
        )
        if attempt.settings.on_leak == "fail":
            text = f"Leak: {cause}, and --on-leak is fail. Look for what keeps growing."
            raise attempt.end_with(OnwardError(text))
        if attempt.supervised:
            free_if_cured = growth.free + int(_BLAME_AT * growth.grown)
            leak = Leak(attempt.position.step, growth.kind, free_if_cured)
            raise attempt.end_with(Restart(cause, leak=leak))
        announce(f"{cause}. Under `onward run`, a restart would now win it back.")
        self._on = False

    def close(self) -> None:
        self._gauge.close()


class _Gauge:
    """Reads this process's use of memory, cheaply enough for every step."""

    def __init__(self, device: torch.device, cap: int | None) -> None:
        self._device, self._cap = device, cap
        self._module = torch.get_device_module(device)
        self._statm: int | None = None  # opened in the loop, and so by the process that trains

    def used(self) -> dict[str, int]:
        """Return the bytes in use, by kind of memory."""
        used = {}
        if psutil.LINUX:
            self._statm = self._statm or os.open("/proc/self/statm", os.O_RDONLY)
            pages = [int(word) for word in os.pread(self._statm, 200, 0).split()]
            # Shared pages are left out: snapshots and mapped data sets are no leak.
            used["host"] = (pages[1] - pages[2]) * resource.getpagesize()
            if _data_limit() >= 0:
                used["capped"] = pages[5] * resource.getpagesize()
        if hasattr(self._module, "mem_get_info"):
            used["device"] = self._module.memory_allocated(self._device)
        return used

    def free(self, kind: str, used: int) -> int:
        """Return how many more bytes of that kind can be had."""
        if kind == "capped":
            return _data_limit() - used
        if kind == "device":
            cached = self._module.memory_reserved(self._device) - used
            free = self._module.mem_get_info(self._device)[0] + cached
            return min(free, self._cap - used) if self._cap else free
        return available_memory()

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None


def _data_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_DATA)[0]


def _used_by_children() -> int:
    """Count the loader workers' bytes. What they inherited counts too, but does not grow."""
    total = 0
    for child in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error):
            info = psutil.Process(child.pid).memory_info()
            total += info.rss - getattr(info, "shared", 0)
    return total
