"""State that a script shares with other threads and processes, or keeps in them."""

import ctypes
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.sharedctypes
import queue
from typing import Any

import numpy

from onward.state.objects import is_environment

_QUEUES = (queue.Queue, multiprocessing.queues.Queue)
FULL_QUEUE = "a queue that another thread or process fills ahead"
MANAGED = "an object in a Manager's process"
ENVIRONMENTS = "environments in other processes"
_POINTERS = (ctypes.c_char_p, ctypes.c_wchar_p, ctypes.c_void_p)


def shared_bytes(value: Any) -> Any:
    """Return an array over the memory of a `Value` or an `Array` of multiprocessing, or None."""
    if issubclass(type(value), multiprocessing.sharedctypes.SynchronizedBase):
        value = value.get_obj()
    is_ctype = type(type(value)).__module__ == "_ctypes" and not isinstance(value, _POINTERS)
    return numpy.frombuffer(value, numpy.uint8) if is_ctype and "_wrapper" in vars(value) else None


def held_elsewhere(value: Any) -> str | None:
    """Say what an object is, if its state may lie where no snapshot reaches."""
    kind = type(value)
    if issubclass(kind, _QUEUES):
        return FULL_QUEUE
    if issubclass(kind, multiprocessing.managers.BaseProxy):
        return MANAGED if hasattr(kind, "__setitem__") or hasattr(kind, "set") else None
    processes = vars(value).get("processes") if is_environment(value) else None
    return ENVIRONMENTS if processes else None
