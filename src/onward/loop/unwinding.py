"""Tells a `for` loop that an exception tears down from one that `break` ends.

Python closes the loop's generator in the same way in both cases. But an exception has left a
traceback that points at the script's present instruction, and `break` has its own instruction.
"""

import dis
import enum
import gc
import inspect
import sys
from types import FrameType, TracebackType

_BREAKING = ("POP_TOP", "POP_ITER")


class Cause(enum.Enum):
    BREAK = enum.auto()
    EXCEPTION = enum.auto()
    UNKNOWN = enum.auto()


class Caller:
    """The function whose `for` statement drives the generator that makes this object."""

    def __init__(self) -> None:
        _, frame = _driving_frames()
        self._frame = frame and (id(frame), frame.f_code)
        self.site = frame and (frame.f_code.co_filename, frame.f_lineno)

    def cause_of_closing(self) -> Cause:
        """To be asked while the generator is being closed."""
        frame = _driving_frame()
        if frame is None:
            return Cause.UNKNOWN
        traces = (found for found in gc.get_referrers(frame) if isinstance(found, TracebackType))
        if any(trace.tb_lasti == frame.f_lasti for trace in traces):
            return Cause.EXCEPTION
        is_own = (id(frame), frame.f_code) == self._frame
        if is_own and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _BREAKING:
            return Cause.BREAK
        # A wrapper such as `zip` has ended or raised, or the script held on to the iterator.
        return Cause.UNKNOWN


def _driving_frames() -> tuple[list[FrameType], FrameType | None]:
    """The generators that wrap the asking one, such as tqdm's, and the first frame that is none."""
    generators = []
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        generators.append(frame)
        frame = frame.f_back
    return generators[1:], frame


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _has_raised(frames: list[FrameType]) -> bool:
    return any(
        isinstance(trace, TracebackType) and trace.tb_lasti == trace.tb_frame.f_lasti
        for trace in gc.get_referrers(*frames)
    )
