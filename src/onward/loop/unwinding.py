"""Tells a `for` loop that an exception tears down from one that `break` ends.

Python closes the loop's generator in the same way in both cases. But the script's frame still
shows the instruction that it is at, and only a few instructions drop an iterator on purpose.
"""

import dis
import enum
import inspect
import sys
from types import FrameType

# None of these can raise.
_DROPPING = frozenset(
    {"POP_TOP", "POP_ITER", "END_FOR", "RETURN_VALUE", "RETURN_CONST"}
    | {f"{verb}_{scope}" for verb in ("STORE", "DELETE") for scope in ("FAST", "NAME", "GLOBAL")}
)


class Cause(enum.Enum):
    BREAK = enum.auto()
    EXCEPTION = enum.auto()
    UNKNOWN = enum.auto()


class Caller:
    """The function whose `for` statement drives the generator that makes this object."""

    def __init__(self) -> None:
        frame = _driving_frame()
        self._frame = frame and (id(frame), frame.f_code)
        self._instruction = frame and frame.f_lasti
        self.site = frame and (frame.f_code.co_filename, frame.f_lineno)

    def cause_of_closing(self) -> Cause:
        """To be asked while the generator is being closed."""
        frame = _driving_frame()
        if frame is None or (id(frame), frame.f_code) != self._frame:
            return Cause.UNKNOWN  # The script held on to the iterator, and drops it only now.
        if frame.f_lasti == self._instruction:
            return Cause.UNKNOWN  # A wrapper, such as `zip`, has come to its end or has raised.
        is_dropped = dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPPING
        return Cause.BREAK if is_dropped else Cause.EXCEPTION


def _driving_frame() -> FrameType | None:
    """The first frame outside this module that is no generator: wrappers such as tqdm are."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame
