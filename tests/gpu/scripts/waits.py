"""Counts how often the training thread waits for the device, from `begin` to `end`."""

import sys
import threading
import warnings

import torch
from trial import DEVICE

_found = threading.local()  # Written in C, so Onward does not take it for the script's state.


def begin():
    _found.count = 0
    if DEVICE == "sim":
        _found.counting = torch.sim.counting()
        _found.counts = _found.counting.__enter__()
    elif DEVICE == "cuda":
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = _note_warning
        torch.cuda.set_sync_debug_mode("warn")
        sys.setprofile(_note_event)  # That mode leaves events out.


def end():
    """Return the count, or None if there is none."""
    if DEVICE == "cpu" or not hasattr(_found, "count"):
        return None
    if DEVICE == "sim":
        _found.counting.__exit__(None, None, None)
        return _found.counts.waits
    sys.setprofile(None)
    torch.cuda.set_sync_debug_mode("default")
    return _found.count


def _note_warning(message, *_):
    if hasattr(_found, "count"):
        _found.count += "called a synchronizing CUDA operation" in str(message)


def _note_event(frame, event, function):
    if event == "c_call" and function.__name__ == "synchronize":
        _found.count += isinstance(function.__self__, (torch.Event, torch.cuda.Event.__base__))
