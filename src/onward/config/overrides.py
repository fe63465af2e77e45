"""Applies `KEY=VALUE` and `+KEY=VALUE` from the command line, and warns of likely typos."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.config.merging import RUNS_ROOT_KEY, SETTINGS_SECTION, Layer
from onward.config.tree import KeyPath, Tree, children, dotted, plain, value_at, walk
from onward.config.values import check_depth, is_text, parse_key, parse_scalar, typed_like, unpack
from onward.errors import UsageError, logger, suggestion

_log = logger(__name__)

# These steer Onward and say nothing about which keys the script reads.
OWN_KEYS = {SETTINGS_SECTION, RUNS_ROOT_KEY}

_KEY_IN_CODE = re.compile(r"""\b(?:config|cfg)(?:\.get\(\s*["']|\[\s*["']|\.)(\w+)""")


@dataclass(frozen=True)
class Override:
    names: tuple[str, ...]
    value: Any
    adds: bool
    """Whether the key may be new."""


def parse_override(text: str) -> Override:
    key, equals, value = text.partition("=")
    key = key.strip()
    # `layers[0].size` is another spelling of `layers.0.size`.
    names = tuple(key.removeprefix("+").replace("[", ".").replace("]", "").split("."))
    if not equals or not all(names):
        raise UsageError(
            f"The override {text!r} is not KEY=VALUE. "
            "Write, say, optimizer.lr=1e-4, or +KEY=VALUE for a new key."
        )
    check_depth(len(names), f"The override of {key}")
    return Override(names, _parse_value(value.strip(), key), adds=key.startswith("+"))


def _parse_value(text: str, key: str) -> Any:
    # Only brackets and quotes call for YAML, so `*.ply`, `#3` and `a: b` need no quoting.
    if not text.startswith(("[", "{", "'", '"')):
        return parse_scalar(text) if text else ""
    from onward.config.yaml_text import parse_yaml

    return unpack(parse_yaml(text, lambda line: f"The override of {key}"), {})


def apply_overrides(layer: Layer, overrides: Sequence[str]) -> Layer:
    """Return a copy of the layer with the overrides set. An unknown key needs a `+`."""
    tree, origins = plain(layer.tree), dict(layer.origins)
    has_keys_to_misspell = bool(tree.keys() - OWN_KEYS)
    for text in overrides:
        override = parse_override(text)
        adds = override.adds or override.names[0] in OWN_KEYS or not has_keys_to_misspell
        # A section that was empty has nothing to misspell, whatever earlier overrides put in it.
        adds = adds or _leads_into_empty_section(layer.tree, override.names)
        for path in _assign(tree, (), override.names, override.value, adds):
            touched = [path[:length] for length in range(1, len(path) + 1)]
            touched += [inner for inner, _ in walk(value_at(tree, path), path)]
            origins |= dict.fromkeys(touched, "command line")
    return Layer(tree, origins)


def _leads_into_empty_section(value: Any, names: tuple[str, ...]) -> bool:
    while names and (match := _existing(value, names)):
        key, names = match
        value = value[key]
    return value is None or value == {}


def _assign(tree: Tree, at: KeyPath, names: tuple[str, ...], new: Any, adds: bool) -> list[KeyPath]:
    """Set the key that `names` spell below `at`, and return the paths that were set."""
    parent = value_at(tree, at)
    key, rest = _existing(parent, names) or _add(tree, at, names, adds)
    path, old = (*at, key), parent[key]
    if rest:
        if old is None:
            parent[key] = {}
        return _assign(tree, path, rest, new, adds)
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            assigned
            for name, value in new.items()
            for assigned in _assign(tree, path, (str(name),), value, adds)
        ]
    if isinstance(old, dict) and new is not None and not adds:
        raise UsageError(
            f"{dotted(path)} is a section, but the override gives it one value. Set a key in it "
            f"({_key_names(old)}), or replace the section with +{dotted(path)}=VALUE."
        )
    parent[key] = new = typed_like(old, new)
    if isinstance(old, int | float | list) and is_text(new) and not adds:
        _log.warning(
            "%s was %s, and is now the text %r. Write %s, or +%s=%s if text is meant.",
            *(dotted(path), old, new, _spelling(old), dotted(path), new),
        )
    return [path]


def _spelling(old: object) -> str:
    if isinstance(old, bool):
        return "true or false"
    return "a list as [1,2]" if isinstance(old, list) else "a number such as 0.5, or null"


def _existing(parent: Any, names: tuple[str, ...]) -> tuple[Any, tuple[str, ...]] | None:
    """Return the key that the first names spell, and the other names. A key may hold dots."""
    keys = {str(key): key for key, _ in children(parent)}
    for length in range(len(names), 0, -1):
        if (spelling := dotted(names[:length])) in keys:
            return keys[spelling], names[length:]
    return None


def _add(
    tree: Tree, at: KeyPath, names: tuple[str, ...], adds: bool
) -> tuple[Any, tuple[str, ...]]:
    parent, wanted = value_at(tree, at), dotted((*at, *names))
    if isinstance(parent, list):
        raise UsageError(
            f"Cannot set {wanted}: {dotted(at)} is a list of {len(parent)}, counted from 0. "
            f"Give one of its indices, or the whole list as {dotted(at)}=[...]."
        )
    if not isinstance(parent, dict):
        raise UsageError(
            f"Cannot set {wanted}: {dotted(at)} is {parent!r}, not a section. "
            f"Set {dotted(at)} as a whole."
        )
    if not adds:
        hint = _nearest(tree, wanted) or f" {dotted(at) or 'It'} has {_key_names(parent)}."
        raise UsageError(
            f"The config has no key {wanted!r}.{hint} To add a new key, write +{wanted}=VALUE."
        )
    key = parse_key(names[0])
    parent.setdefault(key, None)
    return key, names[1:]


def _nearest(tree: Tree, wanted: str) -> str:
    known = [dotted(path) for path, _ in walk(tree) if not isinstance(path[-1], int)]
    # A forgotten section is as common as a typo: `lr` for `optimizer.lr`.
    for key in known:
        if key.endswith(f".{wanted}"):
            return f" Did you mean {key!r}?"
    return suggestion(wanted, known)


def _key_names(section: Tree, most: int = 12) -> str:
    names = [str(key) for key in section]
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def warn_of_typos(
    script: Path, usual_files: Iterable[Path], from_files: Tree, overrides: Sequence[str]
) -> None:
    """Warn of a misnamed config file, and of an override that the script never mentions.

    Without a config file there are no keys to check against, and the script's defaults would hide
    either mistake. `from_files` is what its config files hold.
    """
    try:
        code = script.read_text(errors="replace")
    except OSError:
        return
    if from_files.keys() - OWN_KEYS or "onward" not in code:
        return
    for path in usual_files:
        for other in (path.with_suffix(suffix) for suffix in (".yaml", ".json", ".toml")):
            if (
                other.is_file()
                and not path.exists()
                and other.name not in code
                and ".config" in code
            ):
                _log.warning("%s is not read. Name it %s, or give it with -c.", other, path.name)
    for override in map(parse_override, overrides):
        key = override.names[0]
        if not override.adds and key not in {*OWN_KEYS, *re.findall(r"\w+", code)}:
            _log.warning(
                "%r is set, but neither %s nor a config file has that key.%s If it is meant, "
                "write +%s=VALUE.",
                *(key, script.name, suggestion(key, _KEY_IN_CODE.findall(code)), key),
            )
