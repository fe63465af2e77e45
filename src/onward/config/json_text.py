"""JSON to nodes. The standard parser checks the syntax; a second pass finds the lines."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from onward.config.limits import Size, check_depth, check_size, too_deep
from onward.config.nodes import Node, put
from onward.errors import UsageError

# A string may lack its end here, so that a broken file is still scanned in one pass.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_TOKEN = re.compile(rf"{_STRING}|[\[\]{{}}\n]|[^\s\[\]{{}},:]+")

_Tokens = Iterator[tuple[str, str]]


def parse_json(text: str, place_of: Callable[[int], str]) -> Node:
    """Also takes the comments and trailing commas that editors allow in a settings file."""
    text = _LAST_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text))
    if not text.strip():
        return Node(None, place_of(1))
    try:
        # Integers are left for the second pass, which can name the line of an endless one.
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{place_of(error.lineno)}: not valid JSON at column {error.colno}: {error.msg}. "
            "Check the commas, the brackets and the double quotes."
        ) from None
    except RecursionError:
        raise too_deep(place_of(1)) from None
    tokens = _tokens(text, place_of)
    return _node(*next(tokens), tokens, depth=0)


def _blanked(match: re.Match[str]) -> str:
    """Strings stay; anything else turns to spaces, which keeps lines and columns."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _tokens(text: str, place_of: Callable[[int], str]) -> _Tokens:
    """Each bracket and scalar, with its place."""
    line, values = 1, 0
    for match in _TOKEN.finditer(text):
        if match[0] == "\n":
            line += 1
            continue
        values += match[0] not in "]}"
        place = place_of(line)
        check_size(Size(values), place)
        yield match[0], place


def _node(token: str, place: str, rest: _Tokens, depth: int) -> Node:
    check_depth(depth, place)
    if token == "[":
        return Node([_node(*item, rest, depth + 1) for item in _until("]", rest)], place)
    if token == "{":
        section: dict[Any, Node] = {}
        for key, key_place in _until("}", rest):
            value = _node(*next(rest), rest, depth + 1)
            put(section, json.loads(key), Node(value.content, key_place))
        return Node(section, place)
    try:
        return Node(json.loads(token), place)
    except ValueError:
        raise UsageError(f"{place}: the number is too long. Put it in quotes.") from None


def _until(bracket: str, tokens: _Tokens) -> _Tokens:
    while (item := next(tokens))[0] != bracket:
        yield item
