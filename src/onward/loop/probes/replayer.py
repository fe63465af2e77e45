"""For `onward replay`: ends the script after one step, and opens the debugger where it helps."""

import bdb
import inspect
import pdb
import sys
from types import FrameType, TracebackType
from typing import Any, NoReturn

from onward.errors import FAILED, FINISHED, announce
from onward.loop.engine import Engine
from onward.loop.joining.crash import explain
from onward.loop.probes import script
from onward.protocol.probing import REPLAYED, ReplayOrders


class Replayer:
    def __init__(self, engine: Engine, orders: ReplayOrders) -> None:
        self._engine, self._orders = engine, orders
        self._position = engine.attempt.position
        self._wants_debugger = orders.debug_step
        engine.on_crash.append(self._on_crash)

    def at_safe_point(self) -> None:
        step = self._orders.step
        if self._engine.attempt.catching_up_to or self._position.step < step:
            return
        if self._position.step > step:
            if weight := next(self._engine.tracked.nonfinite_weights(), None):
                announce(f"{weight} is non-finite after step {step}")
            self._end(FINISHED, is_done=True)
        if self._wants_debugger:
            # Onward's own frames lie between here and the step, so wait for one of the script's.
            for frame in script.own_frames():
                frame.f_trace = self._await_step
            sys.settrace(self._await_step)

    def _await_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # such as a loader's wrapper
        if not self._wants_debugger or is_generator or not script.is_own(frame):
            return None
        if event != "line" or self._engine.clock.leader is None:
            return self._await_step
        self._wants_debugger = False
        announce(f"at the start of step {self._position.step}; c runs it, q quits")
        debugger = pdb.Pdb(nosigint=True)
        debugger.set_trace(frame)
        return debugger.trace_dispatch(frame, event, argument)

    def _on_crash(self, error: BaseException) -> None:
        if isinstance(error, bdb.BdbQuit):
            self._end(FINISHED, is_done=False)
        crash = explain(error, self._engine.tracked.frozen, catching_up=False)
        if self._orders.debug_exception and isinstance(error, Exception) and not crash.planned:
            sys.settrace(None)
            print(crash.report, file=sys.stderr)
            announce("post mortem; u and d move between the frames, q quits")
            debugger = _PostMortem(nosigint=True)
            debugger.reset()
            debugger.interaction(None, error.__traceback__)
            self._end(FAILED, is_done=False)

    def _end(self, exit_code: int, is_done: bool) -> NoReturn:
        self._engine.logbook.flush()
        facts = {"done": is_done, "exit_code": exit_code}
        self._engine.attempt.keeper.note(REPLAYED, facts)
        script.end(self._engine.attempt.board)


class _PostMortem(pdb.Pdb):
    """Begins in the script's innermost frame, and not deep inside torch."""

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, innermost = super().get_stack(f, t)
        own = [depth for depth, (frame, _) in enumerate(stack) if script.is_own(frame)]
        return (stack[own[0] :], own[-1] - own[0]) if own else (stack, innermost)
