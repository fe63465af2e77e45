"""Importing torch and its compiler, which is most of the time before a run's first step."""

import gc
import importlib
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """With the garbage collector paused: it takes a quarter of the time, and finds nothing."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # Makes all objects old, or the next pass would visit each.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
