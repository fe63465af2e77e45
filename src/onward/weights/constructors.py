"""Making a network again from the constructor call that a checkpoint records.

A record has a `name`, a `kind`, `args` and `kwargs`; `state/constructors.py` writes ours. Its names
come from a file, so they are only ever looked up among the constructors that the program has
registered.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from onward.config.registry import (
    Constructor,
    find_registered,
    not_registered,
)
from onward.config.tree import Config
from onward.errors import UsageError, announce, suggestion
from onward.format import Argument
from onward.store.foreign.pickles import Reference, StandIn

Record = dict[str, Any]


def from_ritm(config: Any) -> Record | None:
    """Translate RITM's config into a record.

    RITM records the defaults too. They count only where the constructor still has them.
    """
    match config:
        case {"class": str(dotted), "params": dict(params)}:
            record: Record = {"name": dotted.rpartition(".")[2], "kind": "model", "args": []}
            record |= {"kwargs": {}, "defaults": {}}
            for key, param in params.items():
                match param:
                    case {"type": kind, "value": value, "specified": specified}:
                        section = record["kwargs" if specified else "defaults"]
                        section[key] = {Argument.CODE: value} if kind == "class" else value
            return record
    return None


def registered_for(record: Record) -> Constructor:
    """Find the registered constructor that a record names."""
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
    """Turn a recorded argument back into the value to pass."""
    if isinstance(value, Reference):
        return _code(value, argument, default)
    if isinstance(value, StandIn):
        raise _not_recorded(argument, f"an instance of {value.pickled_class}")
    if type(value) in (list, tuple):
        return type(value)(_revived(item, argument, None) for item in value)
    if type(value) is not dict:
        return value
    if Argument.CODE in value:
        return _code(str(value[Argument.CODE]), argument, default)
    if Argument.INSTANCE_OF in value:
        raise _not_recorded(argument, f"an instance of {value[Argument.INSTANCE_OF]}")
    if Argument.MADE_BY in value:
        return rebuild(value[Argument.MADE_BY], registered_for(value[Argument.MADE_BY]), {})
    # A section of a config was recorded as a plain dict, and a Config serves as either.
    return Config({key: _revived(item, argument, None) for key, item in value.items()})


def _code(dotted: str, argument: str, default: Any) -> Any:
    """Find a class or function by name: the argument's default, or else a registered one."""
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
