"""Defines the config as a script sees it, and walks and compares nested values."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from onward.errors import suggestion

Tree = dict[Any, Any]
KeyPath = tuple[Any, ...]


class Config(dict[Any, Any]):
    """A dict whose keys are also attributes, at any depth.

    A key named like a method of dict (`items`, `keys`, `values`) needs brackets. The methods
    have to win, or `json.dumps(config)` and every other reader of mappings would break.
    """

    def __init__(self, mapping: Any = (), /, **values: Any) -> None:
        super().__init__()
        self.update(mapping, **values)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _wrapped(value))

    def __missing__(self, key: Any) -> Any:
        raise KeyError(self._lacks(key))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(self._lacks(name))
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            raise AttributeError(f"config.{name} is a method. Write config[{name!r}] = ...")
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise AttributeError(self._lacks(name))
        del self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]

    # The rest of dict's writers bypass __setitem__, and would let plain dicts in.

    def update(self, mapping: Any = (), /, **values: Any) -> None:
        for key, value in dict(mapping, **values).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Any) -> Self:
        return self.copy().__ior__(other)

    def copy(self) -> Self:
        return type(self)(self)

    def to_dict(self) -> Tree:
        """Return a copy made of plain dicts and lists."""
        return {key: plain(value) for key, value in self.items()}

    def _lacks(self, key: Any) -> str:
        return f"The config has no key {key!r}.{suggestion(str(key), map(str, self))}"


def _wrapped(value: Any) -> Any:
    # Exact types only: a Counter or a named tuple is the script's own value, and stays as it is.
    if type(value) is dict:
        return Config(value)
    if type(value) in (list, tuple):
        return type(value)(_wrapped(item) for item in value)
    return value


def plain(value: Any) -> Any:
    """Copy the sections and lists in a value, with a dict in place of every `Config`."""
    if type(value) is dict or isinstance(value, Config):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(item) for item in value)
    return value


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and values of a section, the indices and items of a list, or nothing."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield everything inside a value with its path, parents before their children."""
    for key, child in children(value):
        yield (*path, key), child
        yield from walk(child, (*path, key))


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the values that a person would list: a list is one unless it holds sections."""
    for key, child in children(value):
        if _has_keys(child):
            yield from leaves(child, (*path, key))
        else:
            yield (*path, key), child


def _has_keys(value: Any) -> bool:
    if isinstance(value, list):
        return any(_has_keys(item) for item in value)
    return isinstance(value, Mapping) and bool(value)


def value_at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT = _Absent()


def changes(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[tuple[str, Any, Any]]:
    """List each dotted key whose value differs, with both values. A missing one is `ABSENT`."""
    before, after = dict(leaves(old)), dict(leaves(new))
    pairs = ((path, before.get(path, ABSENT), after.get(path, ABSENT)) for path in before | after)
    # By repr, because NaN is unequal to itself, and True equal to 1.
    return [(dotted(path), was, now) for path, was, now in pairs if repr(was) != repr(now)]
