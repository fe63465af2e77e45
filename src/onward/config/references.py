"""`${...}` references, resolved by OmegaConf."""

import re
from collections.abc import Mapping
from typing import Any

from onward.config.limits import Size, check_depth, check_size
from onward.config.tree import Config, KeyPath, Tree, children, dotted, plain, value_at, walk
from onward.errors import UsageError, suggestion

_KEY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([^\s${}:.][^\s${}:]*)\s*\}")


def resolve(tree: Mapping[Any, Any], origins: Mapping[KeyPath, str] | None = None) -> Config:
    """A copy with every reference replaced. It may hold secrets, so save `tree` and not this."""
    values = plain(dict(tree))
    if not any(isinstance(value, str) and "${" in value for _, value in walk(values)):
        return Config(values)
    places = origins or {}
    _Expansion(values, places).size(())

    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        # Objects, such as a Path among the defaults, pass through untouched.
        container = OmegaConf.create(values, flags={"allow_objects": True})
        return Config(OmegaConf.to_container(container, resolve=True))
    except OmegaConfBaseException as error:
        raise _unresolved(error, values, places) from None


def _place(path: KeyPath, origins: Mapping[KeyPath, str]) -> str:
    key = dotted(path) or "The config"
    return f"{origins[path]}: {key}" if path and path in origins else key


def _unresolved(error: Any, tree: Tree, origins: Mapping[KeyPath, str]) -> UsageError:
    paths = {dotted(path): path for path, _ in walk(tree)}
    path = paths.get(_spelt_with_dots(str(error.full_key)), ())
    cause = str(error).splitlines()[0].rstrip(".")
    missing = re.search(r"key '(.+?)' not found", cause)
    return UsageError(
        f"{_place(path, origins)} has a reference that cannot be resolved: {cause}."
        f"{suggestion(missing[1], paths) if missing else ''} Write ${{section.key}} for a key, "
        r"${oc.env:NAME} for an environment variable, or \${ for the characters themselves."
    )


def _spelt_with_dots(key: str) -> str:
    return key.replace("[", ".").replace("]", "")


class _Expansion:
    """Measures what references would expand to, since OmegaConf itself knows no bound."""

    def __init__(self, tree: Tree, origins: Mapping[KeyPath, str]) -> None:
        self._tree = tree
        self._origins = origins
        self._paths = {dotted(path): path for path, _ in walk(tree)}
        self._sizes: dict[KeyPath, Size] = {}

    def size(self, path: KeyPath, trail: tuple[KeyPath, ...] = ()) -> Size:
        if path in self._sizes:
            return self._sizes[path]
        place = _place(path, self._origins)
        if path in trail:
            circle = " -> ".join(map(dotted, (*trail[trail.index(path) :], path)))
            raise UsageError(f"{place} refers to itself: {circle}. Give one of these a value.")
        check_depth(len(trail), place)
        value = value_at(self._tree, path)
        size = Size(1, len(value) if isinstance(value, str) else 0)
        for part in self._parts(path, value):
            size += self.size(part, (*trail, path))
            check_size(size, _place(path or part, self._origins))
        self._sizes[path] = size
        return size

    def _parts(self, path: KeyPath, value: Any) -> list[KeyPath]:
        """What a section or list holds, or the keys that a text refers to."""
        if not isinstance(value, str):
            return [(*path, key) for key, _ in children(value)]
        targets = (
            dotted((*(path[: -len(dots)] if dots else ()), _spelt_with_dots(key)))
            for dots, key in _KEY_REFERENCE.findall(value)
        )
        return [self._paths[target] for target in targets if target in self._paths]
