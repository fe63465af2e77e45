"""How a network was made, as a checkpoint records it, and making it again.

A record has a `name`, a `kind`, `args` and `kwargs`. Its names come from a file, so they are only
ever looked up among the constructors that the program has registered.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from onward.config.registry import (
    Constructor,
    find_registered,
    not_registered,
    recorded_constructor,
)
from onward.config.tree import Config
from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.state.encode import SCALARS, Encoder, Node
from onward.store.foreign.pickles import Reference, StandIn

Record = dict[str, Any]

# An argument that is no plain value is recorded as a dict with one of these keys.
_MADE = "__made_by__"  # the record of the registered constructor that made it
_CODE = "__code__"  # the dotted name of a class or a function
_LOST = "__instance_of__"  # the dotted name of its class, and nothing else


def encode_constructors(modules: Mapping[str, object], encoder: Encoder) -> dict[str, Node]:
    """By tracked name. Arguments that cannot be stored are no reason to refuse a snapshot."""
    return {
        name: encoder.encode(_storable(record), f"__constructors__/{name}")
        for name, module in modules.items()
        if (record := recorded_constructor(module))
    }


def _storable(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if type(value) is dict and SCALARS.issuperset(map(type, value)):
        return {key: _storable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_storable, value))
    if inspect.isclass(value) or inspect.isroutine(value):
        return {_CODE: _dotted(value)}
    if record := recorded_constructor(value):
        return {_MADE: _storable(record)}
    try:
        Encoder().encode(value, "")
    except CheckpointError:
        return {_LOST: _dotted(type(value))}
    return value


def _dotted(code: Any) -> str:
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__name__', '')}"


def from_pytracking(constructor: Any) -> Record | None:
    match constructor:
        case {"fun_name": str(name), "args": [*args], "kwds": dict(kwargs)}:
            return {"name": name, "kind": "model", "args": args, "kwargs": kwargs}
    return None


def from_ritm(config: Any) -> Record | None:
    """RITM records the defaults too. They count only where the constructor still has them."""
    match config:
        case {"class": str(dotted), "params": dict(params)}:
            record: Record = {"name": dotted.rpartition(".")[2], "kind": "model", "args": []}
            record |= {"kwargs": {}, "defaults": {}}
            for key, param in params.items():
                match param:
                    case {"type": kind, "value": value, "specified": specified}:
                        section = record["kwargs" if specified else "defaults"]
                        section[key] = {_CODE: value} if kind == "class" else value
            return record
    return None


def registered_for(record: Record) -> Constructor:
    name, kind = record["name"], record["kind"]
    if (found := find_registered(name, kind, "torch")) is None:
        raise UsageError(
            f"{not_registered(name, kind, 'torch')} A checkpoint never imports anything: put "
            "@onward.register on the class or function and import its module, or pass it to "
            "load_model as constructor."
        )
    return found


def rebuild(record: Record, constructor: Constructor, replacements: Mapping[str, Any]) -> Any:
    """Call a constructor with the recorded arguments, of which some may be replaced."""
    signature = inspect.signature(constructor)
    parameters = signature.parameters
    label = getattr(constructor, "__name__", "The constructor")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    by_position = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    replacements = dict(replacements)
    for key in [key for key in replacements if key not in parameters and not takes_any]:
        announce(
            f"{label} has no argument {key!r}, so it is left out.{suggestion(key, parameters)}"
        )
        del replacements[key]

    def value_of(key: str, recorded: Any) -> Any:
        if key in replacements:
            return replacements.pop(key)
        return _revived(recorded, key, parameters[key].default if key in parameters else None)

    names = [*by_position, *["args"] * len(record["args"])]
    args = [value_of(key, value) for key, value in zip(names, record["args"], strict=False)]
    defaults = {
        key: value for key, value in record.get("defaults", {}).items() if key in parameters
    }
    kwargs = {key: value_of(key, value) for key, value in (defaults | record["kwargs"]).items()}
    try:
        signature.bind(*args, **kwargs, **replacements)
    except TypeError as error:
        raise UsageError(
            f"{label} cannot be called with the checkpoint's arguments: {error}. "
            f"It takes: {', '.join(parameters) or 'nothing'}. Give load_model what is missing "
            "as keywords, or another constructor."
        ) from None
    return constructor(*args, **kwargs, **replacements)


def _revived(value: Any, argument: str, default: Any) -> Any:
    if isinstance(value, Reference):
        return _code(value, argument, default)
    if isinstance(value, StandIn):
        raise _not_recorded(argument, f"an instance of {value.pickled_class}")
    if type(value) in (list, tuple):
        return type(value)(_revived(item, argument, None) for item in value)
    if type(value) is not dict:
        return value
    if _CODE in value:
        return _code(str(value[_CODE]), argument, default)
    if _LOST in value:
        raise _not_recorded(argument, f"an instance of {value[_LOST]}")
    if _MADE in value:
        return rebuild(value[_MADE], registered_for(value[_MADE]), {})
    # A section of a config was recorded as a plain dict, and a Config serves as either.
    return Config({key: _revived(item, argument, None) for key, item in value.items()})


def _code(dotted: str, argument: str, default: Any) -> Any:
    """The constructor's own default if it has that name, or else a registered one."""
    name = dotted.rpartition(".")[2]
    if getattr(default, "__name__", None) == name:
        return default
    if (found := find_registered(name, None, "torch")) is None:
        raise _not_recorded(argument, f"{dotted}, which is not registered")
    return found


def _not_recorded(argument: str, what: str) -> UsageError:
    return UsageError(
        f"The constructor's argument {argument!r} held {what}, and a checkpoint never imports "
        f"anything. Give it to load_model as {argument}=..."
    )
