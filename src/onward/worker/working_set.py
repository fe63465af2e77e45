"""Takes a fork's page faults ahead of need. They are a third of a small restart's time.

A fork shares its template's memory, and copies a page when it first writes to it, which counting a
reference does. It also has to map the libraries' code anew. The pages that the next attempt will
need are much those that the running one has, and Linux lists them in `/proc/PID/pagemap`.
"""

import contextlib
import mmap
import os
from collections.abc import Iterator

import numpy

from onward.tensors.pages import fault_in, mappings

_ENTRY = numpy.dtype(numpy.uint64)  # one for each page, with these bits:
_PRESENT, _OF_FILE, _EXCLUSIVE = (numpy.uint64(1 << bit) for bit in (63, 61, 56))
_LARGEST_MAPPING = 1 << 30  # bytes; a larger one is data
_LONGEST_COPY, _MOST_COPIED = 1 << 20, 1 << 26  # bytes in a row, and in all: tensors stay shared


def fault_in_like(pid: int) -> Iterator[None]:
    """Give this process the pages that its sibling has taken. It yields, so as to be cut short."""
    copied = 0
    with contextlib.suppress(OSError), open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for start, end, is_code in _private_mappings():
            offset, size = (n // mmap.PAGESIZE * _ENTRY.itemsize for n in (start, end - start))
            entries = numpy.frombuffer(os.pread(pagemap.fileno(), size, offset), _ENTRY)
            wanted = _PRESENT | (_OF_FILE if is_code else _EXCLUSIVE)
            is_taken = entries & (wanted | _OF_FILE) == wanted
            edges = numpy.flatnonzero(numpy.diff(is_taken, prepend=False, append=False))
            for first, last in (edges * mmap.PAGESIZE).reshape(-1, 2).tolist():
                if is_code:
                    fault_in(start + first, last - first, for_writing=False)
                elif last - first <= min(_LONGEST_COPY, _MOST_COPIED - copied):
                    fault_in(start + first, last - first, for_writing=True)
                    copied += last - first
                yield


def _private_mappings() -> Iterator[tuple[int, int, bool]]:
    """Yield the bounds of this process's writable memory, and of its libraries' constant parts."""
    for start, end, mode, file in mappings():
        is_code = mode in ("r--p", "r-xp") and ".so" in file
        if (is_code or mode == "rw-p") and end - start <= _LARGEST_MAPPING:
            yield start, end, is_code
