"""The cells of a notebook: which is running, and which code is a cell's."""

import linecache
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class Cell:
    """One execution of a cell."""

    count: int
    source: str


def running_cell() -> Cell | None:
    """Return the cell that IPython is running, if this is its process."""
    shell, frame = _shell(), sys._getframe().f_back
    source = None
    while shell and frame:
        if frame.f_globals is shell.user_global_ns and source is None:
            is_top = frame.f_code.co_name == "<module>"
            source = "".join(linecache.getlines(frame.f_code.co_filename)) if is_top else None
        frame = frame.f_back
    return None if source is None else Cell(shell.execution_count, source)


def site_of(frame: FrameType) -> tuple[str, object]:
    """Return what tells a frame's line from all others.

    In a cell that is its text, as each execution or edit may give the cell another file's name.
    """
    code, shell = frame.f_code, _shell()
    if shell and frame.f_globals is shell.user_global_ns:
        return code.co_qualname, linecache.getline(code.co_filename, frame.f_lineno).strip()
    return code.co_filename, frame.f_lineno


def _shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None
