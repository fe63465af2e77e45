"""A layer of config, and how one goes on top of another."""

from dataclasses import dataclass, field
from typing import Any

from onward.config.scalars import typed_like
from onward.config.tree import KeyPath, Tree, plain, walk

SETTINGS_SECTION = "onward"
RUNS_ROOT_KEY = "EXPS_PATH"


@dataclass(frozen=True)
class Layer:
    """Values with their references unresolved, and the place that set each."""

    tree: Tree = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Any, origin: str) -> "Layer":
        """A copy of a mapping whose values all come from one place."""
        tree = plain(dict(values))
        return cls(tree, {path: origin for path, _ in walk(tree)})

    def under(self, upper: "Layer") -> "Layer":
        return Layer(merge(self.tree, upper.tree), self.origins | upper.origins)


def merge(lower: Any, upper: Any) -> Any:
    """Sections merge key by key; any other value, a list too, replaces the one below."""
    if isinstance(lower, dict) and isinstance(upper, dict):
        return lower | {key: merge(lower.get(key), value) for key, value in upper.items()}
    return typed_like(lower, upper)
