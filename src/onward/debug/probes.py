"""Lets `onward check` and `onward replay` look into a worker's loop."""

import bdb
import contextlib
import inspect
import os
import pdb
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

from onward.debug.fingerprints import fingerprints, untracked
from onward.debug.orders import (
    Point,
    Reading,
    ReplayOrders,
    TraceOrders,
    parse_orders,
)
from onward.errors import FAILED, FINISHED, announce
from onward.format import Event
from onward.introspect import frames
from onward.loop.core import Core, Probe
from onward.protocol.status import Phase, WorkerStatus
from onward.runs.lines import LineWriter, read_entries
from onward.state.objects import state_of
from onward.worker.crash import explain


class Replayer:
    """Ends the script after one step, and opens the debugger where it helps: `onward replay`."""

    def __init__(self, core: Core, orders: ReplayOrders) -> None:
        self._core, self._orders = core, orders
        self._position = core.attempt.position
        self._wants_debugger = orders.debug_step

    def at_safe_point(self) -> None:
        step = self._orders.step
        if self._core.attempt.is_resuming or self._position.step < step:
            return
        if self._position.step > step:
            if weight := next(self._core.tracked.nonfinite_weights(), None):
                announce(f"{weight} is non-finite after step {step}")
            self._end(FINISHED, is_done=True)
        if self._wants_debugger:
            # Onward's own frames lie between here and the step, so wait for one of the script's.
            for frame in frames.own_frames():
                frame.f_trace = self._await_step
            sys.settrace(self._await_step)

    def _await_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # such as a loader's wrapper
        if not self._wants_debugger or is_generator or not frames.is_own(frame):
            return None
        if event != "line" or self._core.step_owner is None:
            return self._await_step
        self._wants_debugger = False
        announce(f"at the start of step {self._position.step}; c runs it, q quits")
        debugger = pdb.Pdb(nosigint=True)
        debugger.set_trace(frame)
        return debugger.trace_dispatch(frame, event, argument)

    def on_crash(self, error: BaseException) -> None:
        if isinstance(error, bdb.BdbQuit):
            self._end(FINISHED, is_done=False)
        crash = explain(error, self._core.tracked.frozen, resuming=False)
        if self._orders.debug_exception and isinstance(error, Exception) and not crash.planned:
            sys.settrace(None)
            print(crash.report, file=sys.stderr)
            announce("post mortem; u and d move between the frames, q quits")
            debugger = _PostMortem(nosigint=True)
            debugger.reset()
            debugger.interaction(None, error.__traceback__)
            self._end(FAILED, is_done=False)

    def _end(self, exit_code: int, is_done: bool) -> NoReturn:
        self._core.metrics.flush()
        facts = {"done": is_done, "exit_code": exit_code}
        self._core.attempt.store.log_event(Event.REPLAYED, facts)
        _end_script(self._core.attempt.status)


class _PostMortem(pdb.Pdb):
    """Begins in the script's innermost frame, and not deep inside torch."""

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, innermost = super().get_stack(f, t)
        own = [depth for depth, (frame, _) in enumerate(stack) if frames.is_own(frame)]
        return (stack[own[0] :], own[-1] - own[0]) if own else (stack, innermost)


class Tracer:
    """Notes the state at every safe point, and kills the worker where told to: `onward check`."""

    def __init__(self, core: Core, orders: TraceOrders) -> None:
        self._core, self._orders = core, orders
        self._trace = LineWriter(Path(orders.file))
        self._kills = sum(entry["killed"] for entry in read_entries(self._trace.path))
        self._is_doomed = False

    def at_safe_point(self) -> None:
        attempt = self._core.attempt
        if attempt.is_resuming:
            return
        with attempt.status.during(Phase.SAVE):  # It takes about as long, and is no hang.
            reading = _of_all(attempt.group.exchange(self._read(), "a safe point"))
        if attempt.group.is_rank_zero:
            self._trace.append([asdict(reading)], wait=False)
        # No rank may end the attempt before that is written.
        attempt.group.exchange(None, "a safe point")
        if self._is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        if reading.point.step >= self._orders.steps:
            _end_script(attempt.status)
        if reading.resumable and reading.point in self._orders.kills[self._kills :]:
            # Left to the clock, the restart would go on from a different point each time.
            self._core.snapshots.take_waiting()
            self._is_doomed = True

    def on_crash(self, error: BaseException) -> None:
        """Leave the crash to the supervisor."""

    def _read(self) -> Reading:
        core, position = self._core, self._core.attempt.position
        elsewhere = core.tracked.elsewhere
        states = {name: state_of(item, elsewhere) for name, item in core.tracked.objects.items()}
        states["run.state"] = core.state.values
        return Reading(
            point=Point(position.step, position.loop, position.epoch, position.within),
            kills=self._kills,
            resumable=core.snapshots.can_take(),
            tracked={name: fingerprints(state, name) for name, state in states.items()},
            variables=untracked(frames.own_frames(), {*elsewhere, id(core.state.values)}),
            killed=self._is_doomed,
        )


def _of_all(readings: list[Reading]) -> Reading:
    """Join the ranks' readings: rank 0's, and under a path of its own whatever differs."""
    first, *others = readings
    tracked = {name: dict(parts) for name, parts in first.tracked.items()}
    for rank, reading in enumerate(others, 1):
        for name, parts in reading.tracked.items():
            for path, found in parts.items():
                if found != first.tracked[name].get(path):
                    tracked[name][f"{path}/(rank {rank})"] = found
    return replace(first, tracked=tracked, resumable=all(each.resumable for each in readings))


def _end_script(status: WorkerStatus) -> NoReturn:
    """Exit, but not by an exception: the script might catch it, and export half-trained weights."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    status.alive(Phase.DONE)
    os._exit(0)


def make_probe(core: Core, text: str) -> Probe:
    """Make the probe that these orders ask for. `onward.start` calls this in each attempt."""
    orders = parse_orders(text)
    return Tracer(core, orders) if isinstance(orders, TraceOrders) else Replayer(core, orders)
