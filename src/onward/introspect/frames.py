"""The script's own frames, as against Onward's and libraries', and their variables."""

import contextlib
import ctypes
import functools
import glob
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any

import onward
from onward.introspect.bytecode import EVERYTHING, flow_of, read_by_closures

OUR_FOLDER = os.path.join(onward.__path__[0], "")
_CELL = "<ipython-input-"  # in a terminal; a kernel names its cells like files
_NOT_THE_SCRIPT = tuple(
    os.path.join(folder, "")
    for folder in (
        *onward.__path__,
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


@functools.lru_cache(maxsize=4096)
def is_own_file(file: str) -> bool:
    """Tell whether a file is the user's code, as against Python's, Onward's or a library's."""
    if file.startswith(_CELL):
        return True
    if file.startswith(("<", *_NOT_THE_SCRIPT)):
        return False
    # A library may also lie anywhere on the path, as after `pip install --target`.
    folders = (os.path.join(os.path.abspath(folder), "") for folder in sys.path)
    return not any(
        file.removeprefix(folder).partition(os.sep)[0] in _installed_in(folder)
        for folder in folders
        if file.startswith(folder)
    )


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """Name the packages and modules that an installer has put into a folder."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, errors="replace") as lines:
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return names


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


def has_handlers() -> bool:
    """Tell whether an exception from this call would run any more of the user's code."""
    return any(flow_of(frame.f_code).is_handled(frame.f_lasti) for frame in own_frames())


def running_modules() -> list[object]:
    """Return the user's modules whose code has led to this call."""
    names = {frame.f_globals.get("__name__") for frame in own_frames()}
    return [module for name, module in list(sys.modules.items()) if name in names]


def is_function(frame: FrameType) -> bool:
    """Tell whether a frame has locals of its own, where a module's has only its globals."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def live_names(frame: FrameType) -> Collection[str]:
    """Return the names of the frame's variables that it, or a closure of its, may read again."""
    code = frame.f_code
    names = flow_of(code).live(frame.f_lasti)
    if EVERYTHING in names:
        own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return own if is_function(frame) else list(frame.f_globals)
    return names | read_by_closures(code) if code.co_cellvars or code.co_freevars else names


def read_locals(frame: FrameType, names: Collection[str]) -> dict[str, Any]:
    """Return those of a function's variables that have a value."""
    variables = frame.f_locals
    found = {name: variables[name] for name in sorted(names) if name in variables}
    _drop_copy(variables)
    return found


def write_locals(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Assign a running function's variables, those that closures share included."""
    variables = frame.f_locals
    for name, value in values.items():
        variables[name] = value
    if sys.version_info < (3, 13):  # Until then, `f_locals` is only a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _drop_copy(variables)


def _drop_copy(variables: Any) -> None:
    """Empty the frame's copy of its locals, which would keep dead tensors and iterators alive."""
    is_copy = sys.version_info < (3, 13) and sys.gettrace() is None
    # The frame, the caller, this function and the call refer to it, unless the script does too.
    if is_copy and sys.getrefcount(variables) <= 4:
        variables.clear()
