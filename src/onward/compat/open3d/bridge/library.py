"""Finds the installed Open3D-ML, which is imported only for a config that needs it."""

import contextlib
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from onward.errors import UsageError

_BUNDLED, _CHECKED_OUT = "open3d._ml3d", "ml3d"


def is_installed() -> bool:
    return importlib.util.find_spec("open3d") is not None


def is_defined(value: object) -> bool:
    """Tell whether Open3D-ML defines this class or function. This imports nothing."""
    return str(value.__module__).startswith((f"{_BUNDLED}.", f"{_CHECKED_OUT}."))


def is_derived(kind: object) -> bool:
    """Tell whether this is a class of Open3D-ML's, or a subclass of one."""
    return isinstance(kind, type) and any(map(is_defined, kind.__mro__))


def load() -> None:
    """Import the torch part, which registers its classes."""
    if "tensorflow" not in sys.modules:
        # This is TensorBoard's switch against importing TensorFlow, which would take seconds.
        sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    try:
        importlib.import_module("open3d.ml.torch")
        module("datasets")
        module("torch")
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"The config names a class that none of its imports defines, and Open3D-ML cannot be "
            f"imported: {str(error).rstrip('.')}. Mend the name, or install open3d[ml] with the "
            "version of torch that it was built for."
        ) from error
    with contextlib.suppress(ImportError):  # It has a config, but its package leaves it out.
        module("datasets.pandaset")


def use_one_thread() -> bool:
    """Keep Open3D's own operations to one thread. Returns whether this version can do that."""
    if limit := getattr(importlib.import_module("open3d").utility, "set_max_threads", None):
        limit(1)
    return limit is not None


def module(name: str) -> Any:
    """Return a module of Open3D-ML, from the copy that Open3D itself would take."""
    package = _CHECKED_OUT if "OPEN3D_ML_ROOT" in os.environ else _BUNDLED
    return importlib.import_module(f"{package}.{name}")


def registered(kind: str) -> ModuleType:
    """Return the classes in Open3D-ML's registry of a kind, the user's too, as a module."""
    load()
    table = getattr(module("utils"), kind.upper()).module_dict
    classes = ModuleType(kind)
    vars(classes).update(table if kind == "dataset" else table["torch"])
    return classes
