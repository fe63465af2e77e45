"""The OpenMP runtime that torch computes with on the CPU, where it has one."""

import contextlib
import ctypes
import functools
from typing import Any

import torch

from onward.tensors import torch_private

_PAUSE_HARD = 2


@functools.cache
def find_function(name: str) -> Any:
    """Look up a function of the runtime, or return None if torch has none."""
    # A symbol is also looked up in the libraries that torch's extension has loaded.
    with contextlib.suppress(OSError):
        return getattr(ctypes.CDLL(torch_private.EXTENSION_FILE), name, None)
    return None


def start_threads() -> None:
    """Start the pool now, under a cap: threads take memory, and OpenMP aborts if one gets none."""
    torch.ones(1 << 17).sum()


def end_threads() -> None:
    """Let the pool of threads go; it comes back when needed. A fork would wait for it in vain."""
    if pause := find_function("omp_pause_resource_all"):
        count = torch.get_num_threads()
        pause(_PAUSE_HARD)
        if torch.get_num_threads() != count:  # A runtime may forget its settings too.
            torch.set_num_threads(count)
