"""Recording how each tracked module was made. `weights/constructors.py` makes it again."""

import inspect
from collections.abc import Mapping
from typing import Any

from onward.config.registry import recorded_constructor
from onward.errors import CheckpointError
from onward.format import Argument, TensorPrefix
from onward.state.encode import SCALARS, Encoder, Node
from onward.tensors.trees import map_tree


def encode_constructors(modules: Mapping[str, object], encoder: Encoder) -> dict[str, Node]:
    """Encode the call that made each module, for those that a registered constructor made.

    An argument that cannot be stored is no reason to refuse a snapshot: only its class is noted.
    """
    return {
        name: encoder.encode(_storable(record), f"{TensorPrefix.CONSTRUCTORS}/{name}")
        for name, module in modules.items()
        if (record := recorded_constructor(module))
    }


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
