"""Parses YAML into nodes, and writes values as YAML.

PyYAML's parser does the syntax, and the nodes are composed here from its events. Its own composer
refuses an anchor that is defined again, which YAML allows, and recurses with no bound on depth. Its
constructors lose the lines, and read `1e-4` as text and `010` as 8.
"""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import yaml

from onward.config.values import (
    BOOLEANS,
    Node,
    Size,
    check_depth,
    check_size,
    parse_key,
    parse_scalar,
    put,
    too_deep,
)
from onward.errors import UsageError, logger

_log = logger(__name__)

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_MERGE_KEY = "<<"
_TAGGED: dict[str, Callable[[str], Any]] = {
    "!": str,
    "!!str": str,
    "!!timestamp": str,
    "!!int": int,
    "!!float": lambda text: float(parse_scalar(text)),
    "!!bool": lambda text: BOOLEANS[text.lower()],
    "!!null": lambda text: None,
}
_MEANT_AS_KEY = re.compile(r"[A-Za-z_]\w+(?::(?![/\\\s])| *=)")  # but no URL, and no C:\
_TAGS = {*_TAGGED, "!!map", "!!seq"}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")


def parse_yaml(text: str, origin_of: Callable[[int], str]) -> Node:
    """Parse the one document in `text`. `origin_of` names a line, counted from 1."""
    if found := _UNPRINTABLE.search(text):
        origin = origin_of(text.count("\n", 0, found.start()) + 1)
        raise UsageError(f"{origin}: found the control character {found[0]!r}. Remove it.")
    try:
        return _Composer(text, origin_of).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), origin_of) from None


def _syntax_error(
    error: yaml.MarkedYAMLError, lines: list[str], origin_of: Callable[[int], str]
) -> UsageError:
    line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    origin = origin_of(line + 1)
    if re.match(r" *\t", lines[line]):
        return UsageError(f"{origin}: the line is indented with a tab. YAML needs spaces.")
    if "nesting depth" in str(error.problem):
        # The parser looks ahead, and can meet its own limit before ours is checked.
        return too_deep(origin)
    context = ""
    if error.context and error.context_mark:
        context = f" {error.context} from line {error.context_mark.line + 1}"
    return UsageError(
        f"{origin}: not valid YAML: {error.problem}{context}. Check the indentation and the "
        "brackets, and put text that holds punctuation in single quotes."
    )


class _Composer:
    """Builds nodes from the parser's events, and checks the size limits as it goes."""

    def __init__(self, text: str, origin_of: Callable[[int], str]) -> None:
        self._events = yaml.parse(text, Loader=_LOADER)
        self._origin_of = origin_of
        self._anchors: dict[str, tuple[Node, Size]] = {}
        self._size = Size()

    def document(self) -> Node:
        found = Node(None, self._origin_of(1))
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            node = self._node(event, depth=0)
            if node.content is None:
                continue
            if found.content is not None:
                raise UsageError(
                    f"{node.origin}: a second document begins here, but a config is one. "
                    "Remove the `---` above, or make two files."
                )
            found = node
        return found

    def _node(self, event: Any, depth: int) -> Node:
        origin = self._origin(event)
        check_depth(depth, origin)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), origin)
        tag = _checked_tag(event.tag, origin)
        size_before = self._size
        self._grow(Size(1, len(getattr(event, "value", ""))), origin)
        if isinstance(event, yaml.MappingStartEvent):
            node = Node(self._mapping(depth + 1), origin)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self._sequence(depth + 1), origin)
        else:
            node = Node(_scalar(event, tag, origin), origin)
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - size_before
        return node

    def _alias(self, anchor: str, origin: str) -> Node:
        if anchor not in self._anchors:
            raise UsageError(
                f"{origin}: the alias *{anchor} needs an anchor &{anchor} that ends above it. "
                "If this is text, put it in quotes."
            )
        node, size = self._anchors[anchor]
        self._grow(size, origin)
        return node

    def _sequence(self, depth: int) -> list[Node]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[Any, Node]:
        inherited: dict[Any, Node] = {}
        own: dict[Any, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._key(event, depth)
            value = self._node(begins := next(self._events), depth)
            # `{lr:1}` is a key with no value, and `lr:1` alone in a section is the section's text.
            stray = event if value.content is None else begins
            if stray is event or self._origin(begins) != self._origin(event):
                self._warn_if_meant_as_key(stray)
            if key == _MERGE_KEY and _is_bare(event):
                inherited |= _merged(value)
            else:
                put(own, key, Node(value.content, self._origin(event)))
        return inherited | own

    def _warn_if_meant_as_key(self, event: Any) -> None:
        if _is_bare(event) and _MEANT_AS_KEY.match(event.value):
            _log.warning(
                "%s: %r is read as text. Write `key: value`, with a space after the colon, or put "
                "text in quotes.",
                *(self._origin(event), event.value),
            )

    def _key(self, event: Any, depth: int) -> Any:
        key = self._node(event, depth)
        if isinstance(key.content, dict | list):
            raise UsageError(
                f"{key.origin}: a list or a section stands where a key was expected. "
                "If this is text, put it in quotes."
            )
        return parse_key(event.value) if _is_bare(event) else key.content

    def _grow(self, size: Size, origin: str) -> None:
        self._size += size
        check_size(self._size, origin)

    def _origin(self, event: Any) -> str:
        return self._origin_of(event.start_mark.line + 1)


def _is_bare(event: Any) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style and not event.tag


def _checked_tag(tag: str | None, origin: str) -> str:
    short = (tag or "").replace(_STANDARD, "!!")
    if short and short not in _TAGS:
        raise UsageError(
            f"{origin}: found the tag {short}, but a config holds plain values and runs no code. "
            "Remove the tag; to build an object, give its `name` or `type`."
        )
    return short


def _scalar(event: yaml.ScalarEvent, tag: str, origin: str) -> Any:
    if not tag:
        return event.value if event.style else parse_scalar(event.value)
    try:
        return _TAGGED[tag](event.value)
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{origin}: {event.value!r} is no {tag}. Remove the tag.") from None


def _merged(value: Node) -> dict[Any, Node]:
    """Return the keys that `<<` brings in. Of several sections the first wins, as in YAML."""
    merged: dict[Any, Node] = {}
    for source in reversed(value.content if isinstance(value.content, list) else [value]):
        if not isinstance(source.content, dict):
            raise UsageError(f"{source.origin}: `<<` takes a section's alias, or a list of them.")
        merged |= source.content
    return merged


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, value: Any) -> yaml.Node:
    text = str(value)
    style = None
    if not text.isprintable():
        # In double quotes tabs and line ends are escaped, so reading cannot tidy them away.
        style = '"'
    elif type(parse_scalar(text)) is not str:
        style = "'"
    return dumper.represent_scalar(_STANDARD + "str", text, style)


def _represent_list(dumper: _Dumper, items: Any) -> yaml.Node:
    on_one_line = not any(isinstance(item, Mapping | list | tuple) for item in items)
    return dumper.represent_sequence(_STANDARD + "seq", items, flow_style=on_one_line)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(tuple, _represent_list)
_Dumper.add_multi_representer(PurePath, _represent_text)
_Dumper.add_multi_representer(dict, _Dumper.represent_dict)


def format_yaml(tree: Mapping[Any, Any]) -> str:
    try:
        # Never folded: a no-break space that began a line would be read back as indentation.
        return yaml.dump(
            dict(tree), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize
        )
    except yaml.representer.RepresenterError as error:
        raise UsageError(
            f"The config value {error.args[-1]!r} cannot be saved. "
            "Use numbers, text, booleans, None, lists and dicts."
        ) from None
