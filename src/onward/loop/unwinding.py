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
        frame = _driving_frame()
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


def _driving_frame() -> FrameType | None:
    """The first frame outside this module that is no generator: wrappers such as tqdm are."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame
