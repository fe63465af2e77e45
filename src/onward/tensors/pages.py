"""This process's memory as Linux sees it: its mappings, and faulting their pages in."""

import ctypes
from pathlib import Path
from typing import NamedTuple

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # of `madvise`, from Linux 5.14 on
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Mapping(NamedTuple):
    """One line of `/proc/self/maps`."""

    start: int
    end: int
    mode: str  # such as `rw-p`; it ends in `s` if a fork would share the memory
    file: str


def mappings() -> list[Mapping]:
    """List this process's mappings, in the order of their addresses."""
    found = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        bounds, mode, *_, file = line.split(maxsplit=5)
        start, end = bounds.split("-")
        found.append(Mapping(int(start, 16), int(end, 16), mode, file))
    return found


def fault_in(address: int, size: int, for_writing: bool) -> int:
    """Take the page faults of some memory now, and leave its content. Return 0, or the `errno`."""
    has_failed = _madvise(address, size, _POPULATE_WRITE if for_writing else _POPULATE_READ)
    return ctypes.get_errno() if has_failed else 0
