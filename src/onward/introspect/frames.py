"""The script as a probe sees it: which frames are its own, and how to end it early."""

import contextlib
import os
import site
import sys
import sysconfig
from types import FrameType
from typing import NoReturn

import onward
from onward.protocol.status import Phase, WorkerStatus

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
    """Whether it runs the user's code, as against Onward's or a library's."""
    file = frame.f_code.co_filename
    return is_own_file(file) or file == getattr(sys.modules["__main__"], "__file__", None)


def own_frames() -> list[FrameType]:
    """Those that have led to this call, innermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        if is_own(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames


def end(status: WorkerStatus) -> NoReturn:
    """Not by an exception: the script might catch it, and go on to export half-trained weights."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    status.alive(Phase.DONE)
    os._exit(0)
