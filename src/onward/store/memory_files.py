"""Creates nameless files in memory, which are not bound by the size of `/dev/shm`."""

import ctypes
import os

# Not `os.memfd_create`: a Python built for old systems, as conda's is, lacks it.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
_CLOSE_ON_EXEC = 1

HAS_MEMORY_FILES = _memfd_create is not None


def memory_file(label: str) -> int:
    """Create an empty memory file, and return its descriptor."""
    assert _memfd_create
    if (descriptor := int(_memfd_create(label.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
