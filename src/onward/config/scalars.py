"""What an unquoted value means, the same in a file and on the command line."""

import re
from typing import Any

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# Underscores only between thousands, so that 2024_01_05 stays a name.
_DIGITS = r"(?:[0-9]{1,300}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,100})"
_PADDED = re.compile(r"[-+]?0[0-9]{1,300}")
_INTEGER = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]{{1,300}}|0o[0-7]{{1,300}})")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)


class Word(str):
    """An unquoted `no`, `on` or `010`: a switch, a number or text, as only its key can tell."""


def parse_scalar(text: str) -> Any:
    """YAML 1.2's reading, except that `no` and `010` stay open."""
    lower = text.lower()
    if lower in _CONSTANTS:
        return _CONSTANTS[lower]
    if lower in SWITCH_WORDS or _PADDED.fullmatch(text):
        return Word(text)
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def parse_key(text: str) -> Any:
    """Numbers and booleans stay such, as in a table of labels; any other key is text."""
    key = parse_scalar(text)
    return key if isinstance(key, int | float) else text


def typed_like(old: Any, new: Any) -> Any:
    """`new`, read as the kind of value that it replaces where its spelling allows both."""
    if not isinstance(new, str):
        return new
    if isinstance(old, bool):
        return SWITCH_WORDS.get(new.lower(), new)
    if isinstance(old, int | float) and isinstance(new, Word) and _PADDED.fullmatch(new):
        return int(new)
    if is_text(old):
        return str(new)
    return new


def is_text(value: Any) -> bool:
    """Whether a value is text for certain: neither an open word nor a reference."""
    return type(value) is str and "${" not in value
