"""Arrays that NumPy maps from files. A snapshot holds their place, and never reads a large one."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import Any

import numpy

_LARGEST_COPIED = 16 << 20  # bytes; up to this size, a snapshot also holds the values

Place = tuple[str, int, bool]  # the file, the offset in it, and whether it is mapped for writing


def place_of(array: object) -> Place | None:
    """Tell where an array's values lie, if it is one stretch of a mapped file."""
    if not isinstance(array, numpy.ndarray):
        return None
    whole: Any = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap)
    # In mode `c`, what is written stays in memory.
    if not (is_mapped and whole.filename and whole.mode != "c" and array.flags.c_contiguous):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return os.fspath(whole.filename), offset, array.flags.writeable


def is_large(array: Any) -> bool:
    return bool(array.nbytes > _LARGEST_COPIED)


def is_written_since(array: object, moment: float) -> bool:
    """Tell whether an array is mapped for writing, and its file has changed since `moment`."""
    if not (place := place_of(array)):
        return False
    file, _, is_writable = place
    with contextlib.suppress(OSError):
        return is_writable and os.stat(file).st_mtime > moment
    return False


def within(folder: Path, place: Place) -> Place:
    """Make the name of a file in the run's folder relative, so that no fork writes to it."""
    file, offset, is_writable = place
    real, root = Path(file).resolve(), folder.resolve()
    return str(real.relative_to(root) if real.is_relative_to(root) else file), offset, is_writable


def map_again(folder: Path, place: Place, dtype: Any, shape: list[int]) -> Any:
    """Map the array that `place_of` has told of. Raises if its file is gone or too short."""
    name, offset, is_writable = place
    file = folder / name
    array = numpy.memmap(file, dtype, "r", offset, tuple(shape))  # Mode `r+` would lengthen it.
    return numpy.memmap(file, dtype, "r+", offset, array.shape) if is_writable else array
