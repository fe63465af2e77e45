"""What the YAML and JSON parsers hand over: values that remember their line."""

import logging
from dataclasses import dataclass
from typing import Any

from onward.config.limits import check_depth
from onward.config.tree import KeyPath

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    content: Any
    """A scalar, a list of nodes, or a dict of nodes."""
    place: str
    """Such as `config.yml:12`."""


def put(section: dict[Any, Node], key: Any, node: Node) -> None:
    if key in section:
        _log.warning(
            "%s: %r is given twice, here and at %s. The last one wins.",
            *(node.place, key, section[key].place),
        )
    section[key] = node


def unpack(node: Node, origins: dict[KeyPath, str], path: KeyPath = ()) -> Any:
    """A node's plain value, with each alias a copy of its own. Fills in `origins` on the way."""
    check_depth(len(path), node.place)
    origins[path] = node.place
    if isinstance(node.content, dict):
        return {key: unpack(child, origins, (*path, key)) for key, child in node.content.items()}
    if isinstance(node.content, list):
        return [unpack(child, origins, (*path, index)) for index, child in enumerate(node.content)]
    return node.content
