"""Merges layers of config, and types the values whose spelling leaves their type open."""

from dataclasses import dataclass, field
from typing import Any

from onward.config.settings import Settings
from onward.config.tree import KeyPath, Tree, dotted, plain, value_at, walk
from onward.config.values import BOOLEANS, Ambiguous, is_text, typed_like
from onward.errors import logger

_log = logger(__name__)

SETTINGS_SECTION = "onward"
RUNS_ROOT_KEY = "EXPS_PATH"

# A run or a component is never called False.
_TEXT_KEYS = {"name", "type"}


@dataclass(frozen=True)
class Layer:
    """Holds the values of one file or of several merged, with their references unresolved.

    `origins` says where each key was last set: `train.yml:4`, `command line` or `default`.
    """

    tree: Tree = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Any, origin: str) -> "Layer":
        """Copy a mapping whose values all have one origin."""
        tree = plain(dict(values))
        return cls(tree, {path: origin for path, _ in walk(tree)})

    def under(self, upper: "Layer") -> "Layer":
        """Return this layer with `upper` merged on top."""
        return Layer(merge(self.tree, upper.tree), self.origins | upper.origins)


def merge(lower: Any, upper: Any) -> Any:
    """Merge sections key by key. Any other value, a list too, replaces the one below."""
    if isinstance(lower, dict) and isinstance(upper, dict):
        return lower | {key: merge(lower.get(key), value) for key, value in upper.items()}
    return typed_like(lower, upper)


def type_ambiguous_values(layer: Layer) -> Layer:
    """Type each `no` or `010` that replaced no value to take its type from.

    `010` and `(1, 2)` are text. `no` is a boolean, unless its key or neighbours show it is text.
    """
    tree = plain(layer.tree)
    for path, value in walk(layer.tree):
        if isinstance(value, Ambiguous):
            value_at(tree, path[:-1])[path[-1]] = _typed(value, path, layer)
    return Layer(tree, layer.origins)


def _typed(text: Ambiguous, path: KeyPath, layer: Layer) -> Any:
    switch = BOOLEANS.get(text.lower())
    if switch is None:
        return str(text)
    if path[:-1] == (SETTINGS_SECTION,):
        return switch if _is_switch_setting(path[-1]) else str(text)
    parent = value_at(layer.tree, path[:-1])
    if path[-1] in _TEXT_KEYS or (isinstance(parent, list) and any(map(is_text, parent))):
        return str(text)
    spelling = str(switch).lower()
    _log.warning(
        "%s: %s is read as %s. Write %s for a switch, or %r in quotes for text.",
        *(layer.origins[path], dotted(path), spelling, spelling, str(text)),
    )
    return switch


def _is_switch_setting(key: Any) -> bool:
    return isinstance(getattr(Settings, str(key).replace("-", "_"), None), bool)
