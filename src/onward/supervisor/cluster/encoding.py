"""Turns the messages between machines into JSON and back, as nothing from a network is unpickled.

JSON's scalars stand for themselves. Any other value is a list of its type's name and its content.
Only containers, paths, bytes, and Onward's own dataclasses and enums can be made from that.
"""

import dataclasses
import enum
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.config.tree import Config

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (Config, dict)}
_PATH, _BYTES = "Path", "bytes"


def encode(value: object) -> str:
    return json.dumps(_plain(value), separators=(",", ":"))


def decode(text: str | bytes) -> Any:
    return _made(json.loads(text))


def _plain(value: object) -> object:
    own = f"{type(value).__module__}:{type(value).__name__}"
    if isinstance(value, enum.Enum):
        return [own, _plain(value.value)]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Path):
        return [_PATH, str(value)]
    if isinstance(value, bytes):
        return [_BYTES, value.hex()]
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return [own, {field.name: _plain(getattr(value, field.name)) for field in fields}]
    if isinstance(value, Mapping):
        kind = Config if isinstance(value, Config) else dict
        return [kind.__name__, [[_plain(key), _plain(item)] for key, item in value.items()]]
    for name, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return [name, [_plain(item) for item in value]]
    raise TypeError(f"A {type(value).__name__} cannot be sent to another machine.")


def _made(plain: object) -> Any:
    if not isinstance(plain, list):
        return plain
    name, content = plain
    if name == _PATH:
        return Path(content)
    if name == _BYTES:
        return bytes.fromhex(content)
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(_made, content))
    if name in _MAPPINGS:
        return _MAPPINGS[name]({_made(key): _made(item) for key, item in content})
    module, _, attribute = name.partition(":")
    kind = getattr(sys.modules.get(module), attribute, None)
    if isinstance(kind, type) and kind.__module__.startswith("onward."):
        if issubclass(kind, enum.Enum):
            return kind(_made(content))
        if dataclasses.is_dataclass(kind):
            return kind(**{field: _made(item) for field, item in content.items()})
    raise ValueError(f"{name} is no part of a message between machines.")
