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

from onward.debug.fingerprints import extra_attributes, fingerprints, unsaved_iterators, untracked
from onward.debug.later_loops import may_loop_again
from onward.debug.orders import (
    AFTER_LOOP,
    END_OF_SCRIPT,
    EPOCHS,
    MOST_LOOPS,
    Point,
    Reading,
    ReplayOrders,
    Shortcut,
    TraceOrders,
    longest_epoch,
    parse_orders,
    pass_length,
)
from onward.errors import FAILED, FINISHED, announce
from onward.format import Event
from onward.introspect import frames
from onward.introspect.iterators import is_supported
from onward.introspect.variables import Variables
from onward.loop.core import Core, Probe, Scope
from onward.protocol.status import Phase
from onward.runs.lines import LineWriter, read_entries
from onward.state.objects import state_of
from onward.worker.crash import explain
from onward.worker.open_files import write_out_open_files
from onward.worker.stage_end import end_script

# While gradients wait for an optimizer step, a pass may go on to so many times its length.
_PATIENCE_FOR_GRADIENTS = 8
# Under `--resume-at epoch`, a kill comes so many steps into the epoch.
_STEPS_INTO_EPOCH = 2


class Replayer(Probe):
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
        end_script(self._core.attempt.status)


class _PostMortem(pdb.Pdb):
    """Begins in the script's innermost frame, and not deep inside torch."""

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, innermost = super().get_stack(f, t)
        own = [depth for depth, (frame, _) in enumerate(stack) if frames.is_own(frame)]
        return (stack[own[0] :], own[-1] - own[0]) if own else (stack, innermost)


class Tracer(Probe):
    """Notes the state at every safe point, and kills the worker where told to: `onward check`.

    It cuts passes and loops short, so that a few steps lead over the ends of both. The code after a
    loop that it has ended early runs only if another loop may follow: otherwise that code would
    export a model that is hardly trained.
    """

    def __init__(self, core: Core, orders: TraceOrders) -> None:
        self._core, self._orders, self._position = core, orders, core.attempt.position
        self._trace = LineWriter(Path(orders.file))
        self._shortcuts = LineWriter(Path(orders.shortcuts_file))
        self._last_shortcut: Shortcut | None = None
        earlier = map(Reading.of, read_entries(self._trace.path))
        self._struck = [reading.back_to for reading in earlier if reading.back_to]
        self._doomed_at: Point | None = None  # of the snapshot that the next attempt is to load
        self._pass_length = pass_length(orders.steps)
        self._has_ended_loop = False
        self._variables: dict[int, Variables] = {}  # of the latest loop, by its number

    def at_safe_point(self) -> None:
        core, position = self._core, self._position
        if core.attempt.is_resuming:
            return
        is_after_loop = core.scope == Scope.OUTSIDE
        reading = self._record(AFTER_LOOP if is_after_loop else position.within)
        if position.loop >= MOST_LOOPS:
            self._end(Shortcut.MANY_LOOPS)
        steps_in_epoch = position.step - position.epoch_began_at
        if core.scope == Scope.EPOCH and steps_in_epoch >= longest_epoch(self._orders.steps):
            self._end(Shortcut.LONG_EPOCH)
        is_planned = reading.point in self._orders.kills and reading.point not in self._struck
        if is_planned and reading.resumable and not self._doomed_at:
            # Left to the clock, the restart would go on from a different point each time.
            if not is_after_loop:
                core.snapshots.take_waiting()
            self._doomed_at = reading.point

    def after_loop(self) -> None:
        has_ended_loop, self._has_ended_loop = self._has_ended_loop, False
        if not has_ended_loop:
            return
        if may_loop_again(frames.own_frames()) and self._take(Shortcut.LOOP):
            return
        if self._doomed_at:
            self._record(AFTER_LOOP)
        self._end(Shortcut.LAST_LOOP)

    def at_end(self) -> None:
        if self._core.loops_entered and not self._core.attempt.is_resuming:
            self._record(END_OF_SCRIPT)

    def ends_pass(self, done: int, drives: bool) -> bool:
        if not drives:
            is_in_loop = self._core.scope != Scope.OUTSIDE
            return is_in_loop and done >= self._pass_length and self._take(Shortcut.SIDE_PASS)
        if not done or (done < self._pass_length and not self._has_enough_epochs()):
            return False
        is_waiting = self._core.tracked.hand_written.waiting()
        if is_waiting and done < _PATIENCE_FOR_GRADIENTS * self._pass_length:
            return False
        return self._take(Shortcut.PASS)

    def ends_validation(self, done: int) -> bool:
        return done >= self._pass_length and self._take(Shortcut.VALIDATION)

    def ends_loop(self) -> bool:
        counts_in_steps = not self._position.loop_epoch
        has_steps = self._position.loop_step >= self._orders.steps
        self._has_ended_loop = has_steps if counts_in_steps else self._has_enough_epochs()
        return self._has_ended_loop

    def _has_enough_epochs(self) -> bool:
        position, steps = self._position, self._orders.steps
        has_steps = position.loop_step >= steps or position.loop_epoch >= steps
        return has_steps and position.loop_epoch >= EPOCHS

    def _take(self, shortcut: Shortcut) -> bool:
        """Note that a shortcut is taken, and return True, unless it is forbidden."""
        if shortcut in self._orders.forbidden:
            return False
        if shortcut != self._last_shortcut and self._core.attempt.group.is_rank_zero:
            self._shortcuts.append([{"shortcut": shortcut}], wait=False)
        self._last_shortcut = shortcut
        return True

    def _end(self, reason: Shortcut) -> NoReturn:
        self._take(reason)
        self._core.attempt.group.exchange(None, "a safe point")
        write_out_open_files()
        end_script(self._core.attempt.status)

    def _record(self, within: str | None) -> Reading:
        """Add a reading to the trace, and die if a kill is due."""
        attempt, position = self._core.attempt, self._position
        point = Point(position.step, position.loop, position.epoch, within)
        with attempt.status.during(Phase.SAVE):  # It takes about as long, and is no hang.
            reading = _of_all(attempt.group.exchange(self._read(point), "a safe point"))
        if attempt.group.is_rank_zero:
            self._trace.append([asdict(reading)], wait=False)
        # No rank may end the attempt before that is written.
        attempt.group.exchange(None, "a safe point")
        if reading.back_to:
            os.kill(os.getpid(), signal.SIGKILL)
        return reading

    def _is_kill_due(self, point: Point) -> bool:
        if not self._doomed_at:
            return False
        if self._core.attempt.settings.resume_at == "epoch" and self._core.scope == Scope.EPOCH:
            return point.step >= self._doomed_at.step + _STEPS_INTO_EPOCH
        return True

    def _read(self, point: Point) -> Reading:
        core = self._core
        reading = Reading(
            point=point,
            kills=len(self._struck),
            resumable=core.scope == Scope.OUTSIDE or core.snapshots.can_take(),
            tracked={},
            back_to=self._doomed_at if self._is_kill_due(point) else None,
            keeps_variables=core.state.script.keeps_variables,
        )
        if point.within == END_OF_SCRIPT:
            with contextlib.suppress(Exception):  # The script may have taken its objects apart.
                reading = replace(reading, tracked=self._read_tracked())
            return reading
        finder = self._find_variables()
        live = finder.read() if finder else {}
        skipped = {*core.tracked.elsewhere, id(core.state.values)}
        variables = untracked(frames.own_frames(), skipped, live)
        variables |= extra_attributes(core.tracked.objects, skipped)
        if finder and not reading.keeps_variables and core.scope != Scope.OUTSIDE:
            iterators = unsaved_iterators(live, finder.iterators()) if reading.resumable else {}
            reading = replace(reading, iterators=iterators)
        return replace(reading, tracked=self._read_tracked(), variables=variables)

    def _read_tracked(self) -> dict[str, dict[str, str]]:
        tracked = self._core.tracked
        states = {name: state_of(item, tracked.elsewhere) for name, item in tracked.objects.items()}
        states["run.state"] = self._core.state.values
        return {name: fingerprints(state, name) for name, state in states.items()}

    def _find_variables(self) -> Variables | None:
        """Return the reader of this loop's variables. One cannot be made during a `break`."""
        loop = self._position.loop
        if loop not in self._variables and self._core.scope != Scope.OUTSIDE and is_supported():
            self._variables = {loop: Variables()}
        return self._variables.get(loop)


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


def make_probe(core: Core, text: str) -> Probe:
    """Make the probe that these orders ask for. `onward.start` calls this in each attempt."""
    orders = parse_orders(text)
    return Tracer(core, orders) if isinstance(orders, TraceOrders) else Replayer(core, orders)
