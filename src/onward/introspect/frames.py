"""Tells the user's own code from Onward's and from libraries'."""

import os
import site
import sys
import sysconfig
from types import FrameType

import onward

_NOT_THE_SCRIPT = tuple(
    os.path.join(folder, "")
    for folder in (
        *onward.__path__,
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def is_own_file(file: str) -> bool:
    return not file.startswith(("<", *_NOT_THE_SCRIPT))


def is_own(frame: FrameType) -> bool:
    """Tell whether a frame runs the user's code, as against Onward's or a library's."""
    file = frame.f_code.co_filename
    return is_own_file(file) or file == getattr(sys.modules["__main__"], "__file__", None)


def own_frames() -> list[FrameType]:
    """Return the user's frames that have led to this call, innermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        if is_own(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames
