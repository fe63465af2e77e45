"""Parses TOML into nodes. `tomllib` reads the values, and a second pass finds their lines."""

import contextlib
import datetime
import re
import tomllib
from collections.abc import Callable
from typing import Any

from onward.config.tree import KeyPath, walk
from onward.config.values import Node, Size, check_depth, check_size, too_deep
from onward.errors import UsageError

_KEY = r"""(?:[\w. \t-]|"[^"]*+"|'[^']*+')++"""
_TABLE = re.compile(rf"\s*(\[\[?)({_KEY})\]\]?\s*(?:#.*)?")
_ASSIGNMENT = re.compile(rf"({_KEY})=")


def parse_toml(text: str, origin_of: Callable[[int], str]) -> Node:
    """Parse `text`. `origin_of` names a line, counted from 1."""
    try:
        tree = tomllib.loads(text)
        check_size(Size(sum(1 for _ in walk(tree))), origin_of(1))
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        found = re.match(r"line ([0-9]+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        raise UsageError(
            f"{origin_of(line)}: not valid TOML: {cause}. Write `key = value`, with text in quotes."
        ) from None
    except RecursionError:
        raise too_deep(origin_of(1)) from None
    lines = _lines_of_keys(text)

    def node(value: Any, path: KeyPath, line: int) -> Node:
        line = lines.get(path, line)
        check_depth(len(path), origin_of(line))
        if isinstance(value, dict):
            value = {key: node(item, (*path, key), line) for key, item in value.items()}
        elif isinstance(value, list):
            value = [node(item, (*path, index), line) for index, item in enumerate(value)]
        elif isinstance(value, datetime.date | datetime.time):
            value = value.isoformat()  # as in YAML, where a date is text
        return Node(value, origin_of(line))

    return node(tree, (), 1)


def _lines_of_keys(text: str) -> dict[KeyPath, int]:
    """Find the line of each table, and of each key that begins a line."""
    lines: dict[KeyPath, int] = {}
    last_index: dict[KeyPath, int] = {}  # of each list of tables so far
    table: KeyPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        path: KeyPath = ()
        if header := _TABLE.fullmatch(line):
            for name in _names(header[2]):
                path = (*path, last_index[path], name) if path in last_index else (*path, name)
            if header[1] == "[[":
                last_index[path] = last_index.get(path, -1) + 1
                path = (*path, last_index[path])
            table = path
        elif assignment := _ASSIGNMENT.match(line):
            path = (*table, *_names(assignment[1]))
        for length in range(1, len(path) + 1):
            lines.setdefault(path[:length], number)
    return lines


def _names(key: str) -> KeyPath:
    """Split a dotted key. A line inside a long string may only look like one."""
    with contextlib.suppress(ValueError, RecursionError):
        return max((path for path, _ in walk(tomllib.loads(f"{key} = 0"))), key=len)
    return ()
