"""Reads one config file, in any form that editors save, into a `Layer`."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward.config.merging import Layer
from onward.config.tree import KeyPath
from onward.config.values import (
    MAX_FILE_BYTES,
    Node,
    Size,
    check_depth,
    check_file_size,
    check_size,
    put,
    too_deep,
    unpack,
)
from onward.errors import UsageError, logger, suggestion

_log = logger(__name__)

SUFFIXES = (".yaml", ".yml", ".json", ".toml")

# A line's indentation, dashes and key, with the spaces after the key.
_LINE_START = re.compile(r"^[- \xa0]*+(?:[\w.-]++(?::|[ \xa0]*+=)[ \xa0]+)?", re.MULTILINE)
_MARKDOWN_FENCE = re.compile(r"^```\w*$", re.MULTILINE)

# JSON. A string may lack its end here, so that a broken file is still scanned in one pass.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_TOKEN = re.compile(rf"{_STRING}|[\[\]{{}}\n]|[^\s\[\]{{}},:]+")
_Tokens = Iterator[tuple[str, str]]


def shown_as(path: Path) -> str:
    """Name a file for messages: from the working folder, if it lies inside."""
    path, cwd = Path(os.path.abspath(path)), Path.cwd()
    return str(path.relative_to(cwd) if path.is_relative_to(cwd) else path)


def read_file(path: Path, name: str | None = None) -> Layer:
    """Read `.json` as JSON, `.toml` as TOML and any other file as YAML. Messages call it `name`."""
    name = name or str(path)
    if path.suffix == ".py":
        raise UsageError(
            f"{name}: a config is TOML, YAML or JSON, never code. Save its values as YAML."
        )
    text = _clean(_decode(_read_bytes(path, name), name))
    if path.suffix.lower() == ".json":
        return _layer(_parse_json(text, lambda line: f"{name}:{line}"))
    if path.suffix.lower() == ".toml":
        from onward.config.toml_text import parse_toml

        return _layer(parse_toml(text, lambda line: f"{name}:{line}"))
    from onward.config.yaml_text import parse_yaml

    return _layer(parse_yaml(text, lambda line: f"{name}:{line}"))


def _read_bytes(path: Path, name: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise missing_file(path, name) from None
    except OSError as error:
        raise UsageError(f"{name}: cannot read the config file: {error.strerror}.") from None
    check_file_size(len(content), name)
    return content


def missing_file(path: Path, name: str) -> UsageError:
    """Make the error for a file that does not exist, suggesting a similar name."""
    try:
        neighbours = os.listdir(path.parent)
    except OSError:
        neighbours = []
    return UsageError(f"{name}: there is no such file.{suggestion(path.name, neighbours)}")


def _decode(content: bytes, name: str) -> str:
    """Decode any form of Unicode, with or without a byte order mark, or else Windows-1252.

    The standard library tells the form, and its rule holds for YAML too: a config begins with an
    ASCII character. Statistical detectors misread short files: charset_normalizer takes some
    plain ASCII for UTF-16, and chardet misses UTF-16 that has no mark.
    """
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        problem = f"{name}:{line}: the byte {byte:#04x} is not {error.encoding.upper()}"
        if error.encoding == "utf-8" and b"\0" not in content:
            # What Windows editors call ANSI. Other code pages look the same, hence the warning.
            with contextlib.suppress(UnicodeDecodeError):
                text = content.decode("cp1252")
                _log.warning("%s, so the file is read as Windows-1252. Save it as UTF-8.", problem)
                return text
        raise UsageError(f"{problem}. Save the file as UTF-8 text.") from None


def _clean(text: str) -> str:
    """Remove what an editor or a web page leaves in the text."""
    lines = re.split(r"\r\n|\r|\n", text.lstrip("\ufeff"))
    text = "\n".join(_without_trailing_tabs(line) for line in lines)
    # To YAML a no-break space is part of the key, which would move the key out of its section.
    text = _LINE_START.sub(lambda match: match[0].replace("\xa0", " "), text)
    return _MARKDOWN_FENCE.sub("", text)


def _without_trailing_tabs(line: str) -> str:
    bare = line.rstrip(" \t")
    return bare if "\t" in line[len(bare) :] else line


def _layer(top: Node) -> Layer:
    if top.content is None:
        return Layer()
    if not isinstance(top.content, dict):
        found = "a list" if isinstance(top.content, list) else "a single value"
        raise UsageError(
            f"{top.origin}: the top of the file is {found}, but a config is made of keys. "
            "Write `key: value`, with a space after the colon."
        )
    origins: dict[KeyPath, str] = {}
    return Layer(unpack(top, origins), origins)


def _parse_json(text: str, origin_of: Callable[[int], str]) -> Node:
    """Parse JSON that may hold trailing commas and `//`, `/* */` or `#` comments.

    Those are blanked out, `json` checks the syntax and reads each scalar, and a pass over the
    tokens finds the lines. The readers of JSON5 and JSONC refuse `#` comments, and most give no
    line for a key, which `--explain` and the warning of a repeated key need.
    """
    text = _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    if not text.strip():
        return Node(None, origin_of(1))
    try:
        # Integers are left for the second pass, which can name the line of an endless one.
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{origin_of(error.lineno)}: not valid JSON at column {error.colno}: {error.msg}. "
            "Check the commas, the brackets and the double quotes."
        ) from None
    except RecursionError:
        raise too_deep(origin_of(1)) from None
    tokens = _tokens(text, origin_of)
    return _node(*next(tokens), tokens, depth=0)


def _blank(match: re.Match[str]) -> str:
    """Keep a string, and turn anything else to spaces, so that lines and columns stay."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _tokens(text: str, origin_of: Callable[[int], str]) -> _Tokens:
    """Yield each bracket and scalar, with its origin."""
    line, values = 1, 0
    for match in _TOKEN.finditer(text):
        if match[0] == "\n":
            line += 1
            continue
        if match[0] not in "]}":
            values += 1
        origin = origin_of(line)
        check_size(Size(values), origin)
        yield match[0], origin


def _node(token: str, origin: str, rest: _Tokens, depth: int) -> Node:
    check_depth(depth, origin)
    if token == "[":
        return Node([_node(*item, rest, depth + 1) for item in _until("]", rest)], origin)
    if token == "{":
        section: dict[Any, Node] = {}
        for key, key_origin in _until("}", rest):
            value = _node(*next(rest), rest, depth + 1)
            put(section, json.loads(key), Node(value.content, key_origin))
        return Node(section, origin)
    try:
        return Node(json.loads(token), origin)
    except ValueError:
        raise UsageError(f"{origin}: the number is too long. Put it in quotes.") from None


def _until(bracket: str, tokens: _Tokens) -> _Tokens:
    while (item := next(tokens))[0] != bracket:
        yield item
