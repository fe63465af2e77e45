"""Writes the `.pth.tar` from which pytracking's trackers and staged recipes load a network.

`load_network` needs an object of pytracking's class `NetConstructor` in it. That class is only
named here, so pytracking need not be importable.
"""

import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from onward.errors import UsageError, announce
from onward.format import Argument, ConstructorKey
from onward.store.foreign.pickles import Reference, StandIn
from onward.weights.constructors import Record
from onward.weights.sources import Loaded, finished_epochs, origin, weights_of

SUFFIX = ".pth.tar"
_CONSTRUCTOR_MODULE, _CONSTRUCTOR_CLASS = "ltr.admin.model_constructor", "NetConstructor"


def needed_fields(fields: list[str], modules: list[str]) -> list[str]:
    """Select what `write_pytracking_file` reads of a source."""
    return [field for field in fields if field in (*modules, "trainer", "net_info")]


def write_pytracking_file(loaded: Loaded, field: str, path: Path) -> None:
    """Write a module's weights, with its class, its epoch and the call that made it."""
    record = loaded._constructors.get(field) or {}
    try:
        constructor = _stand_in_for(record)
    except UsageError as reason:
        constructor = None
        announce(
            f"pytracking's load_weights can read {origin(loaded.path, field)} from this file, "
            f"but its load_network cannot: {reason}"
        )
    try:
        info = _picklable(record.get(ConstructorKey.INFO, loaded.get("net_info")))
    except UsageError as reason:
        info = None
        announce(f"the file gets no net_info: {reason}")
    content = {
        "epoch": finished_epochs(loaded),
        "net_type": loaded._classes.get(field),
        "net": weights_of(loaded)[field],
        "net_info": info,
        "constructor": constructor,
    }
    pickle_module = types.ModuleType(pickle.__name__)
    vars(pickle_module).update(Pickler=_Pickler)
    with path.open("wb") as file:
        torch.save(content, file, pickle_module=pickle_module)


def live_constructor(record: Record) -> object:
    """Return a record as `net.constructor`, of pytracking's own class if that is imported."""
    module = sys.modules.get(_CONSTRUCTOR_MODULE)
    return getattr(module, _CONSTRUCTOR_CLASS, types.SimpleNamespace)(**_attributes(record))


def _attributes(record: Record) -> dict[str, Any]:
    module, _, name = record[ConstructorKey.FUNCTION].rpartition(".")
    args, kwds = tuple(record["args"]), dict(record["kwargs"])
    return {"fun_name": name, "fun_module": module, "args": args, "kwds": kwds}


def _stand_in_for(record: Record) -> StandIn:
    if not record.get(ConstructorKey.FUNCTION):
        raise UsageError(
            "nothing records how it was built. In training, put @model_constructor or "
            "@onward.register on the function that builds it."
        )
    constructor = StandIn(f"{_CONSTRUCTOR_MODULE}.{_CONSTRUCTOR_CLASS}")
    constructor.update(_picklable(_attributes(record)))
    if constructor["fun_module"] == "__main__":
        announce(
            f"{constructor['fun_name']} was defined in the training script itself, so give "
            "pytracking's load_network that script's name as constructor_module"
        )
    return constructor


def _picklable(value: Any) -> Any:
    """Turn a recorded argument into what pytracking would have pickled."""
    if type(value) in (list, tuple):
        return type(value)(map(_picklable, value))
    if isinstance(value, StandIn):
        raise UsageError(f"an instance of {value.pickled_class} cannot be written.")
    if type(value) is not dict:
        return value
    if Argument.CODE in value:
        return Reference(value[Argument.CODE])
    if Argument.INSTANCE_OF in value or Argument.MADE_BY in value:
        kind = value.get(Argument.INSTANCE_OF) or value[Argument.MADE_BY]["name"]
        raise UsageError(f"an argument was an instance of {kind}, which is not recorded.")
    return {key: _picklable(item) for key, item in value.items()}


class _Pickler(pickle._Pickler):
    """Writes names without importing them, which the pickler in C does to check each."""

    write: Callable[[bytes], object]

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, Reference):
            module, _, name = obj.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        elif isinstance(obj, StandIn):
            self.save(Reference(obj.pickled_class))
            self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            self.save(dict(obj))
            self.write(pickle.BUILD)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]  # The stubs lack it.
