"""Running out of memory: how each allocator says so, how to recover, and how to rehearse it."""

import ctypes
import errno
import gc
import resource

import psutil
import torch

from onward.config.units import format_size
from onward.errors import UsageError
from onward.tensors import openmp
from onward.tensors.torch_private import device_modules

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
# On MIG and Jetson, CUDA's allocator fails to ask NVML who has the memory that it lacks.
_FAILED_REPORT = ("nvml_success ==", "cudacachingallocator")
# cuDNN swallows the refusal of each engine's workspace. It says the same for other causes, too.
_NO_ENGINE = "unable to find an engine to execute this computation"
_VERDICT = "_onward_is_out_of_memory"  # on an error, since refusals are only counted once
# The same words with more after them mean that oneDNN does not support the operation.
_NOT_MEMORY = "could not create a primitive descriptor"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's `mallopt`
_LARGE_BLOCK = 128 << 10  # what both begin at, until glibc raises them


class _Refusals:
    """Counts the allocations that the accelerators have refused, which need not have raised."""

    def __init__(self) -> None:
        self._known = 0

    def take(self) -> int:
        """Return how many there have been since the last call."""
        known, self._known = self._known, 0
        for _, module in device_modules():
            if hasattr(module, "memory_stats") and getattr(module, "is_initialized", bool)():
                for index in range(module.device_count()):
                    self._known += module.memory_stats(index).get("num_ooms", 0)
        return max(self._known - known, 0)


REFUSALS = _Refusals()


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is any allocator's way to say that memory has run out."""
    if isinstance(error, MemoryError) or type(error).__name__ == TENSORFLOW_ERROR:
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if not isinstance(error, RuntimeError):
        return False
    if not hasattr(error, _VERDICT):
        vars(error)[_VERDICT] = _judge(error)
    return bool(getattr(error, _VERDICT))


def _judge(error: RuntimeError) -> bool:
    text = str(error).lower()
    if _NO_ENGINE in text:
        return REFUSALS.take() > 0
    is_named = any(phrase in text for phrase in _PHRASES) and _NOT_MEMORY not in text
    is_plain = isinstance(error, torch.OutOfMemoryError) or is_named
    if is_certain := is_plain or all(words in text for words in _FAILED_REPORT):
        REFUSALS.take()  # They are explained, and so no evidence for a later error.
    return is_certain


def give_back(device: torch.device) -> None:
    """Return to the system what is free but still held by an allocator."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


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


def map_large_blocks() -> None:
    """Have glibc map each large block on its own from now on, and unmap it when it is freed.

    Left alone, it moves blocks of up to 32 MiB into its heap. That is faster, but tensors of many
    sizes leave holes there, which a limit on the address space counts and no trimming gives back.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            set_option(option, _LARGE_BLOCK)


def room_in_address_space() -> int | None:
    """Return the bytes left under `--memory-cap`, `ulimit -d` or `ulimit -v`, if any is set."""
    if not psutil.LINUX:
        return None
    used = psutil.Process().memory_info()
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    taken = zip(limits, (used.data, used.vms), strict=True)
    return min((max(limit - size, 0) for limit, size in taken if limit >= 0), default=None)


def apply_cap(cap: int, device: torch.device) -> None:
    """Let allocations beyond the cap fail: on the GPU if one trains, else in this process."""
    if device.type != "cpu":
        _cap_device(cap, device)
        return
    openmp.start_threads()
    used = psutil.Process().memory_info().data
    if cap <= used:
        raise UsageError(
            f"--memory-cap is {format_size(cap)}, but Python and the script's imports take "
            f"{format_size(used)} before anything is trained. Raise the cap above that."
        )
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (cap if hard < 0 else min(cap, hard), hard))


def _cap_device(cap: int, device: torch.device) -> None:
    module = torch.get_device_module(device)
    if not hasattr(module, "set_per_process_memory_fraction"):
        raise UsageError(
            f"--memory-cap is given, but torch {torch.__version__} cannot cap the memory of "
            f"{device}. Leave it out, or rehearse with --device cpu."
        )
    if device.type == "mps":
        module.set_per_process_memory_fraction(min(1.0, cap / module.recommended_max_memory()))
    else:
        total = module.get_device_properties(device).total_memory
        module.set_per_process_memory_fraction(min(1.0, cap / total), device)
