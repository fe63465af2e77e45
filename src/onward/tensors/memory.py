"""Running out of memory: how each allocator says so, how to recover, and how to rehearse it."""

import contextlib
import ctypes
import errno
import gc
import multiprocessing
import os
import resource

import psutil
import torch

from onward.config.units import format_size
from onward.errors import UsageError
from onward.store.free_memory import available_memory

# Known by its name, so that TensorFlow need not be imported.
TENSORFLOW_ERROR = "ResourceExhaustedError"
# In lower case.
_PHRASES = (
    "out of memory",  # CUDA, MPS and their runtimes
    "can't allocate memory",  # torch's CPU allocator
    "cannot allocate memory",  # mmap, as for a loader worker's shared tensors
    "not enough memory",
    "bad_alloc",
    "could not create a primitive",  # oneDNN, when its scratch memory is refused
    "could not allocate memory",
    "_alloc_failed",  # cuDNN, cuBLAS, cuFFT, cuSPARSE, cuSOLVER
    "_allocation_failed",  # cuDNN 9
    "unable to find a valid cudnn algorithm",  # when no workspace fits
    "invalid buffer size",  # MPS, for one tensor beyond its largest buffer
)
# The same words with more after them mean that oneDNN does not support the operation.
_NOT_MEMORY = "could not create a primitive descriptor"


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is any allocator's way to say that memory has run out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if type(error).__name__ == TENSORFLOW_ERROR:
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return any(phrase in text for phrase in _PHRASES) and _NOT_MEMORY not in text


def give_back(device: torch.device) -> None:
    """Return to the system what is free but still held by an allocator."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def apply_cap(cap: int, device: torch.device) -> None:
    """Let allocations beyond the cap fail: on the GPU if one trains, else in this process."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), device)
        return
    if device.type == "mps":
        torch.mps.set_per_process_memory_fraction(min(1, cap / torch.mps.recommended_max_memory()))
        return
    # Threads take memory when they first run, and OpenMP aborts if it cannot start one.
    torch.ones(1 << 17).sum()
    used = psutil.Process().memory_info().data
    if cap <= used:
        raise UsageError(
            f"--memory-cap is {format_size(cap)}, but Python and the script's imports take "
            f"{format_size(used)} before anything is trained. Raise the cap above that."
        )
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (cap if hard < 0 else min(cap, hard), hard))


class _HeapInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


def holes_in_heap() -> int:
    """Count the bytes that glibc holds free for later. A cap counts them, but they are no leak."""
    if not (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    ask.restype = _HeapInfo
    return int(ask().free)


class Gauge:
    """Reads this process's use of memory, cheaply enough for every step."""

    def __init__(self, device: torch.device, cap: int | None) -> None:
        self._device, self._cap = device, cap
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if psutil.LINUX else None
        self._data_limit = resource.getrlimit(resource.RLIMIT_DATA)[0]

    def used(self) -> dict[str, int]:
        """Return the bytes in use, by kind of memory."""
        used = {}
        if self._statm is not None:
            pages = [int(word) for word in os.pread(self._statm, 200, 0).split()]
            # Shared pages are left out: snapshots and mapped data sets are no leak.
            used["host"] = (pages[1] - pages[2]) * resource.getpagesize()
            if self._data_limit >= 0:
                used["capped"] = pages[5] * resource.getpagesize()
        if self._device.type == "cuda":
            used["device"] = torch.cuda.memory_allocated(self._device)
        return used

    def free(self, kind: str, used: int) -> int:
        """Return how many more bytes of that kind can be had."""
        if kind == "capped":
            return self._data_limit - used
        if kind == "device":
            cached = torch.cuda.memory_reserved(self._device) - used
            free = torch.cuda.mem_get_info(self._device)[0] + cached
            return min(free, self._cap - used) if self._cap else free
        return available_memory()

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None


def used_by_children() -> int:
    """Count the loader workers' bytes. What they inherited counts too, but does not grow."""
    total = 0
    for child in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error):
            info = psutil.Process(child.pid).memory_info()
            total += info.rss - getattr(info, "shared", 0)
    return total
