"""Tells while a batch is being read whether memory will hold it.

Most systems do not refuse memory, but kill the process that has taken too much. So where samples
are large, the reader looks after each of them.
"""

import resource

import psutil

from onward.store.free_memory import available_memory
from onward.tensors.trees import byte_size

# Bytes. Data below this size is never what keeps other data from fitting.
LARGE = 1 << 22
_TIGHT = 0.25  # of the free memory


class Room:
    """Adds up the samples of one read after another, until they have proved to be small."""

    def __init__(self, is_copied: bool) -> None:
        """`is_copied` says that collating is known to take as much memory again as the samples."""
        self.is_watching = True  # If not, a read need not be counted.
        self._is_copied, self._held, self._most = is_copied, 0, 0

    def begin(self) -> None:
        """Begin a read, with no sample held."""
        self._held = 0

    def add(self, sample: object) -> bool:
        """Count a sample that has been read. False if the rest, or the collation, cannot fit."""
        size = byte_size(sample)
        self._held += size
        if self._held < LARGE:
            return True
        self._most = max(self._most, self._held)
        return _free() >= size + (self._held if self._is_copied else size)

    def end(self) -> None:
        """End a whole lane or batch."""
        self.is_watching = self._most > 0

    def is_tight(self) -> bool:
        """Tell whether batches are so large that an earlier one may be in a sample's way."""
        return self._most > 0 and self._most >= _TIGHT * _free()


def _free() -> int:
    cap = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if cap < 0 or not psutil.LINUX:
        return available_memory()
    return min(available_memory(), cap - int(psutil.Process().memory_info().data))
