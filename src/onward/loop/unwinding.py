"""Tells a `for` loop that an exception tears down from one that `break` ends.

Python closes the loop's generator in the same way in both cases. But the script's frame still
shows the instruction that it is at, and only a few instructions drop an iterator on purpose.
"""

import dis
import inspect
import sys
from types import FrameType

_DROPPING = ("POP_", "FOR_ITER", "END_FOR", "STORE_", "DELETE_", "RETURN_", "INSTRUMENTED_")


class Caller:
    """The function whose `for` statement drives the generator that makes this object."""

    def __init__(self) -> None:
        frame = _driving_frame()
        self._frame = frame and (id(frame), frame.f_code)
        self.site = frame and (frame.f_code.co_filename, frame.f_lineno)

    def is_unwinding(self) -> bool:
        """To be asked while the generator is being closed."""
        frame = _driving_frame()
        if frame is None or (id(frame), frame.f_code) != self._frame:
            return False  # The script held on to the iterator, and drops it only now.
        return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_DROPPING)


def _driving_frame() -> FrameType | None:
    """The first frame outside this module that is no generator: wrappers such as tqdm are."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame
