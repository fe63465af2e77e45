"""The libraries whose training loops Onward takes part in, and the way from each to its adapter.

This module imports none of them. An adapter is imported when its library's trainer is first used.
"""

import functools
import importlib
import multiprocessing
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from onward.errors import UsageError


@dataclass(frozen=True)
class Library:
    """Says where a library's trainer is defined, which method trains, and who adapts that."""

    module: str
    trainer: str
    method: str
    adapter: str  # a module with a subclass of `Fit` as its `FIT`


KERAS = Library("keras.src.models.model", "Model", "fit", "onward.adapters.keras")
LIBRARIES = (
    Library("transformers.trainer", "Trainer", "train", "onward.adapters.transformers"),
    Library("lightning.pytorch.trainer.trainer", "Trainer", "fit", "onward.adapters.lightning"),
    Library("pytorch_lightning.trainer.trainer", "Trainer", "fit", "onward.adapters.lightning"),
    KERAS,  # It comes last, as torch's scripts may import it unawares, through TensorBoard.
)
_ACCELERATOR = ("accelerate.accelerator", "Accelerator")  # It has no loop of its own.


class Routing:
    """Which calls of the libraries' methods go through an adapter. All others run untouched."""

    takes_all = False  # under `onward run SCRIPT.py`
    attached: ClassVar[dict[int, Any]] = {}  # the run of each attached trainer, by its `id`
    patched: ClassVar[set[Library]] = set()
    is_in_fit = False


def attach(run: Any, trainer: object) -> None:
    """Have the later fits of this trainer belong to the run."""
    classes = {(kind.__module__, kind.__name__) for kind in type(trainer).__mro__}
    if _ACCELERATOR in classes:
        importlib.import_module("onward.adapters.accelerate").attach(run, trainer)
        return
    library = next((each for each in LIBRARIES if (each.module, each.trainer) in classes), None)
    if not library:
        raise UsageError(
            f"run.attach was given a {type(trainer).__name__}; expected a Transformers or "
            "Lightning Trainer, an Accelerator or a Keras model. For a loop of your own, "
            "use run.track and run.epochs."
        )
    patch(library)
    Routing.attached[id(trainer)] = run
    weakref.finalize(trainer, Routing.attached.pop, id(trainer), None)


def patch(library: Library) -> None:
    """Put the adapter in front of the library's method, once."""
    if library in Routing.patched:
        return
    Routing.patched.add(library)
    kind = getattr(importlib.import_module(library.module), library.trainer, None)
    if method := getattr(kind, library.method, None):
        setattr(kind, library.method, _routed(library, method))


def _routed(library: Library, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def fit(trainer: object, *arguments: Any, **keywords: Any) -> Any:
        run = Routing.attached.get(id(trainer))
        is_main = threading.current_thread() is threading.main_thread()
        is_scripts_own = is_main and not multiprocessing.parent_process() and not Routing.is_in_fit
        if not (is_scripts_own and (run or Routing.takes_all)):
            return method(trainer, *arguments, **keywords)
        adapter = importlib.import_module(library.adapter).FIT
        Routing.is_in_fit = True
        try:
            return adapter.call(run, method, trainer, *arguments, **keywords)
        finally:
            Routing.is_in_fit = False

    return fit
