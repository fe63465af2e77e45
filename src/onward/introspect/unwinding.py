"""Tells a `for` loop that an exception tears down from one that `break` ends.

Python closes the loop's generator in the same way in both cases, and hides the exception
meanwhile. But the script's frame still shows the instruction that it is at. Only a few drop an
iterator on purpose, and one that has raised has a traceback pointing at it.
"""

import dis
import enum
import gc
import inspect
import sys
import traceback
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType

from onward.introspect.cells import site_of
from onward.introspect.stack import can_read_stacks

_DROPPING = ("POP_TOP", "POP_ITER", "RETURN_VALUE", "RETURN_CONST")  # None of these can raise.
_RAISING_AGAIN = ("RERAISE", "RAISE_VARARGS")  # These may add nothing to the traceback.
_SUSPENDED = ("YIELD_VALUE", "RESUME")  # where a wrapper that is closed gets its `GeneratorExit`


class Cause(enum.Enum):
    BREAK = enum.auto()
    EXCEPTION = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Lines:
    """The lines of a function from a `for` statement to where an exception has left it."""

    code: CodeType
    first: int
    last: int

    def have_raised(self, error: BaseException) -> bool:
        """Tell whether it was this exception, and not one that the script has caught since."""
        return any(
            frame.f_code is self.code and self.first <= line <= self.last
            for frame, line in traceback.walk_tb(error.__traceback__)
        )


class Caller:
    """The function whose `for` statement drives the generator that makes this object."""

    def __init__(self) -> None:
        _, frame = _driving_frames()
        self._frame = frame and (id(frame), frame.f_code)
        self.site = frame and site_of(frame)
        self._line = frame.f_lineno if frame else 0
        # False for a call of `next`, which leaves the generator to whoever holds it.
        self.is_for_statement = bool(frame and _instruction(frame) == "FOR_ITER")
        self.left: Lines | None = None  # once `cause_of_closing` has found an exception

    def cause_of_closing(self) -> Cause:
        """Tell why the generator is being closed. Call this while it is."""
        wrappers, frame = _driving_frames()
        if frame is None or (id(frame), frame.f_code) != self._frame:
            return Cause.UNKNOWN  # The script held on to the iterator, and drops it only now.
        if not can_read_stacks():
            return Cause.UNKNOWN  # On an unknown Python, the instructions may mean anything.
        if (_instruction(frame, back=1), _instruction(frame)) == ("END_FOR", "POP_ITER"):
            return Cause.UNKNOWN  # A wrapper such as `zip` has ended.
        if _instruction(frame) in _DROPPING:
            return Cause.BREAK
        running = [frame, *(each for each in wrappers if _instruction(each) not in _SUSPENDED)]
        if _instruction(frame) in _RAISING_AGAIN or _has_raised(running):
            self.left = Lines(frame.f_code, self._line, frame.f_lineno or sys.maxsize)
            return Cause.EXCEPTION
        return Cause.UNKNOWN  # A wrapper such as `zip` has ended, or a variable has let go.


def _driving_frames() -> tuple[list[FrameType], FrameType | None]:
    """Return the generators that wrap the asking one, and the first frame that is none."""
    generators = []
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        generators.append(frame)
        frame = frame.f_back
    return generators[1:], frame


def _instruction(frame: FrameType, back: int = 0) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti - 2 * back]]


def _has_raised(frames: list[FrameType]) -> bool:
    return any(
        isinstance(trace, TracebackType) and trace.tb_lasti == trace.tb_frame.f_lasti
        for trace in gc.get_referrers(*frames)
    )
