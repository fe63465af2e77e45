"""Defines what YAML, JSON and overrides share: size limits, unquoted values, and parsed nodes."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

from onward.config.tree import KeyPath
from onward.errors import UsageError, logger

_log = logger(__name__)

# Real configs are a few kilobytes. One that passes these limits is a mistake.
MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

_ADVICE = "Keep bulk data in a file of its own, and its path in the config."

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Underscores only between thousands, so that 2024_01_05 stays a name.
_DIGITS = r"(?:[0-9]{1,300}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,100})"
_PADDED = re.compile(r"[-+]?0[0-9]{1,300}")
_INTEGER = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]{{1,300}}|0o[0-7]{{1,300}})")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)


@dataclass(frozen=True)
class Size:
    """Measures a value with its aliases or references expanded."""

    values: int = 0
    characters: int = 0

    def __add__(self, other: "Size") -> "Size":
        return Size(self.values + other.values, self.characters + other.characters)

    def __sub__(self, other: "Size") -> "Size":
        return Size(self.values - other.values, self.characters - other.characters)


def check_size(size: Size, origin: str) -> None:
    """Refuse a config that expands too far. `origin` begins the message, as in `a.yml:12`."""
    if size.values > MAX_VALUES or size.characters > MAX_CHARACTERS:
        raise UsageError(
            f"{origin}: with aliases and references expanded, the config passes the limit of "
            f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. {_ADVICE}"
        )


def check_depth(depth: int, origin: str) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(origin)


def too_deep(origin: str) -> UsageError:
    return UsageError(
        f"{origin}: the config is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
    )


def check_file_size(size: int, origin: str) -> None:
    if size > MAX_FILE_BYTES:
        raise UsageError(
            f"{origin}: the config is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB. "
            f"{_ADVICE}"
        )


class Ambiguous(str):
    """Marks an unquoted `no`, `010` or `(1, 2)`, whose type depends on the key that it is for."""


def parse_scalar(text: str) -> Any:
    """Read an unquoted value as YAML 1.2 does, but `no`, `010` and `(1, 2)` as `Ambiguous`."""
    lower = text.lower()
    if lower in _CONSTANTS:
        return _CONSTANTS[lower]
    if lower in BOOLEANS or _PADDED.fullmatch(text) or parse_tuple(text) is not None:
        return Ambiguous(text)
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def parse_tuple(text: str) -> list[Any] | None:
    """Return the items of a tuple of plain values in Python's spelling, or None for other text."""
    if not (text.startswith("(") and text.endswith(")")):
        return None
    try:
        value = ast.literal_eval(text)
        # By way of JSON, inner tuples become lists too, and sets and the like are refused.
        return list(json.loads(json.dumps(value))) if isinstance(value, tuple) else None
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def parse_key(text: str) -> Any:
    """Read an unquoted key. Numbers and booleans stay such, as in a table of labels."""
    key = parse_scalar(text)
    return key if isinstance(key, int | float) else text


def typed_like(old: Any, new: Any) -> Any:
    """Return `new` with the type of the value that it replaces, if its spelling allows that."""
    if not isinstance(new, str):
        return new
    if isinstance(old, bool):
        return BOOLEANS.get(new.lower(), new)
    if isinstance(old, int | float) and isinstance(new, Ambiguous) and _PADDED.fullmatch(new):
        return int(new)
    if isinstance(old, list | tuple) and isinstance(new, Ambiguous):
        items = parse_tuple(new)
        return new if items is None else items
    if is_text(old):
        return str(new)
    return new


def is_text(value: Any) -> bool:
    """Tell whether a value is text for certain: neither `Ambiguous` nor a reference."""
    return type(value) is str and "${" not in value


@dataclass(frozen=True)
class Node:
    """Holds a parsed value and its line, for messages and `onward config --explain`."""

    content: Any
    """A scalar, a list of nodes, or a dict of nodes."""
    origin: str
    """Such as `config.yml:12`."""


def put(section: dict[Any, Node], key: Any, node: Node) -> None:
    """Add a key to a section, with a warning if it is there already."""
    if key in section:
        _log.warning(
            "%s: %r is given twice, here and at %s. The last one wins.",
            *(node.origin, key, section[key].origin),
        )
    section[key] = node


def unpack(node: Node, origins: dict[KeyPath, str], path: KeyPath = ()) -> Any:
    """Return a node's plain value, with a copy for each alias, and fill in `origins`."""
    check_depth(len(path), node.origin)
    origins[path] = node.origin
    if isinstance(node.content, dict):
        return {key: unpack(child, origins, (*path, key)) for key, child in node.content.items()}
    if isinstance(node.content, list):
        return [unpack(child, origins, (*path, index)) for index, child in enumerate(node.content)]
    return node.content
