"""Recording how each tracked module was made. `weights/constructors.py` makes it again."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from onward.config.registry import find_registered, recorded_constructor
from onward.errors import CheckpointError, UsageError
from onward.format import Argument, ConstructorKey, TensorPrefix
from onward.state.encode import SCALARS, Encoder, Node
from onward.tensors.trees import map_tree


def encode_constructors(modules: Mapping[str, object], encoder: Encoder) -> dict[str, Node]:
    """Encode the call that made each module, where that is known.

    An argument that cannot be stored is no reason to refuse a snapshot: only its class is noted.
    """
    return {
        name: encoder.encode(_storable(record), f"{TensorPrefix.CONSTRUCTORS}/{name}")
        for name, module in modules.items()
        if (record := _record_of(module))
    }


def from_pytracking(constructor: Any) -> dict[str, Any] | None:
    """Translate the attributes of pytracking's `NetConstructor` into a record."""
    match constructor:
        case {"fun_name": str(name), "args": [*args], "kwds": dict(kwargs)}:
            record = {"name": name, "kind": "model", "args": args, "kwargs": kwargs}
            if module := constructor.get("fun_module"):
                record[ConstructorKey.FUNCTION] = f"{module}.{name}"
            return record
    return None


def _record_of(module: object) -> dict[str, Any] | None:
    """Return the call that `onward.register` or pytracking's `model_constructor` has noted."""
    if record := recorded_constructor(module):
        with contextlib.suppress(UsageError):  # Its name has become ambiguous.
            if function := find_registered(record["name"], record["kind"], "torch"):
                record[ConstructorKey.FUNCTION] = _dotted(function)
    attributes = vars(module)
    if noted := from_pytracking(getattr(attributes.get("constructor"), "__dict__", None)):
        if record and record.get(ConstructorKey.FUNCTION) == noted.get(ConstructorKey.FUNCTION):
            noted |= {"name": record["name"], "kind": record["kind"]}
        record = noted
    if record and attributes.get("info") is not None:
        record[ConstructorKey.INFO] = attributes["info"]
    return record


def _storable(record: Any) -> Any:
    return map_tree(_storable_argument, record, _is_argument)


def _is_argument(value: Any) -> bool:
    """Tell a single value from a plain container of several."""
    if type(value) is dict:
        return not SCALARS.issuperset(map(type, value))
    return type(value) not in (list, tuple)


def _storable_argument(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if inspect.isclass(value) or inspect.isroutine(value):
        return {Argument.CODE: _dotted(value)}
    if record := recorded_constructor(value):
        return {Argument.MADE_BY: _storable(record)}
    try:
        Encoder().encode(value, "")
    except CheckpointError:
        return {Argument.INSTANCE_OF: _dotted(type(value))}
    return value


def _dotted(code: Any) -> str:
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__name__', '')}"
