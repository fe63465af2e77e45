"""The last say on a `no`, `on` or `010` that replaced no value to take its type from."""

import logging
from typing import Any

from onward.config.merging import SETTINGS_SECTION, Layer
from onward.config.scalars import SWITCH_WORDS, Word, is_text
from onward.config.tree import KeyPath, dotted, plain, value_at, walk

_log = logging.getLogger(__name__)

# A run or a component is never called False.
_TEXT_KEYS = {"name", "type"}


def settle_words(layer: Layer) -> Layer:
    """`010` is text. `no` is a switch, unless its key or its neighbours show that it is text."""
    tree = plain(layer.tree)
    for path, value in walk(layer.tree):
        if isinstance(value, Word):
            value_at(tree, path[:-1])[path[-1]] = _settled(value, path, layer)
    return Layer(tree, layer.origins)


def _settled(word: Word, path: KeyPath, layer: Layer) -> Any:
    switch = SWITCH_WORDS.get(word.lower())
    if switch is None:
        return str(word)
    if path[:-1] == (SETTINGS_SECTION,):
        return switch if _is_switch_setting(path[-1]) else str(word)
    parent = value_at(layer.tree, path[:-1])
    if path[-1] in _TEXT_KEYS or (isinstance(parent, list) and any(map(is_text, parent))):
        return str(word)
    spelling = str(switch).lower()
    _log.warning(
        "%s: %s is read as %s. Write %s for a switch, or %r in quotes for text.",
        *(layer.origins[path], dotted(path), spelling, spelling, str(word)),
    )
    return switch


def _is_switch_setting(key: Any) -> bool:
    from onward.config.settings import Settings

    return isinstance(getattr(Settings, str(key).replace("-", "_"), None), bool)
