"""`torch.sim`: what `torch.cuda` is to CUDA, with `counting` and `capped` for the tests."""

import contextlib
import ctypes
import functools
import sys
import types

import torch
from torch import accelerator
from torch.utils._pytree import tree_map_only

from tests.device import build

_library = ctypes.CDLL(str(build()))
_kernels = [torch.library.Library(space, "IMPL", "AutocastPrivateUse1") for space in ("_", "aten")]
_TOTAL = 16 << 30
_NARROW = "linear matmul mm bmm addmm baddbmm conv1d conv2d scaled_dot_product_attention"
_WIDE = "layer_norm group_norm softmax.int log_softmax.int mse_loss nll_loss cross_entropy_loss"

Stream, Event = torch.Stream, torch.Event
current_device, current_stream = accelerator.current_device_index, accelerator.current_stream
set_stream, synchronize = accelerator.set_stream, accelerator.synchronize
empty_cache, mem_get_info = accelerator.empty_cache, accelerator.get_memory_info
memory_stats, memory_allocated = accelerator.memory_stats, accelerator.memory_allocated
memory_reserved = accelerator.memory_reserved
max_memory_allocated = accelerator.max_memory_allocated
reset_peak_memory_stats = accelerator.reset_peak_memory_stats


def __getattr__(name):
    # Not a global, which Onward would save as a variable of the script's, and so hide its faults.
    if name == "default_generators":
        return _generators() if is_initialized() else ()
    raise AttributeError(name)


def register():
    """Make `sim` this process's accelerator. Torch calls this at the end of its import."""
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend()
    _library.sim_register()
    _kernels[0].fallback(torch.library.fallthrough_kernel)
    for name in (_NARROW + " " + _WIDE).split():
        _kernels[1].impl(name, functools.partial(_autocast, name))


def _autocast(name, *arguments, **keywords):
    dtype = torch.get_autocast_dtype("sim") if name in _NARROW.split() else torch.float32

    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch.autocast("sim", enabled=False):
        arguments, keywords = tree_map_only(torch.Tensor, cast, (arguments, keywords))
        return getattr(torch.ops.aten, name.split(".")[0])(*arguments, **keywords)


def _call(name, *numbers):
    function = getattr(_library, f"sim_{name}")
    function.restype = ctypes.c_int64
    return function(*map(ctypes.c_int64, numbers))


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


@contextlib.contextmanager
def counting(device=None):
    """Count the waits and launches within, and find one device's peak of memory."""
    counts = types.SimpleNamespace()
    reset_peak_memory_stats(device)
    waits, launches = _call("waits"), _call("launches")
    yield counts
    counts.waits, counts.launches = _call("waits") - waits, _call("launches") - launches
    counts.peak = max_memory_allocated(device)


@contextlib.contextmanager
def capped(size, device=None):
    """Let the device have only so many bytes."""
    _call("set_cap", _index(device), int(size))
    try:
        yield
    finally:
        _call("set_cap", _index(device), _TOTAL)


def pinned_bytes():
    return _call("pinned_bytes")


def cudart():
    return types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: _call("pin", address, size),
        cudaHostUnregister=lambda address: _call("unpin", address),
    )


def is_available():
    return True


def device_count():
    return 2


def init():
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize SIM in forked subprocess")
    _call("start")


_lazy_init = init


def _generators():
    return tuple(map(torch.ops.sim.default_generator, range(device_count())))


def is_initialized():
    return bool(_call("is_started"))


def _is_in_bad_fork():
    return bool(_call("is_in_bad_fork"))


def set_device(device):
    accelerator.set_device_index(_index(device))


def device(device):
    return accelerator.device_index(_index(device))


def stream(stream):
    return stream or contextlib.nullcontext()


def is_current_stream_capturing():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_device_properties(device=None):
    return types.SimpleNamespace(name="Simulated accelerator", total_memory=_TOTAL)


def set_per_process_memory_fraction(fraction, device=None):
    _call("set_cap", _index(device), int(fraction * _TOTAL))


def manual_seed(seed):
    _generators()[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in _generators():
        generator.manual_seed(seed)


def get_rng_state(device=None):
    return _generators()[_index(device)].get_state()


def set_rng_state(state, device=None):
    _generators()[_index(device)].set_state(state)
