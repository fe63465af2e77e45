"""The OpenMP runtime that torch computes with on the CPU, where it has one."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from onward.tensors import torch_private

T = TypeVar("T")

_PAUSE_HARD = 2


@functools.cache
def _function(name: str) -> Any:
    # A symbol is also looked up in the libraries that torch's extension has loaded.
    with contextlib.suppress(OSError):
        return getattr(ctypes.CDLL(torch_private.EXTENSION_FILE), name, None)
    return None


def end_threads() -> None:
    """Let the pool of threads go; it comes back when needed. A fork would wait for it in vain."""
    if pause := _function("omp_pause_resource_all"):
        pause(_PAUSE_HARD)


def on_one_thread(work: Callable[[], T]) -> T:
    """Compute as a loader worker would: a sum depends on how many threads share it."""
    threads = torch.get_num_threads()
    # `torch.set_num_threads` is too slow for every batch, as it also empties kernel caches.
    set_threads = _function("omp_set_num_threads")
    if threads == 1 or not set_threads:
        return work()
    set_threads(1)
    try:
        return work()
    finally:
        set_threads(threads)
