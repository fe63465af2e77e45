"""Builds a script's config: finds its files, merges them in order, and resolves references.

Each file, and the command line, is a `Layer`. A run saves the merged layer with its `${...}`
references unresolved, since they may lead to secrets. OmegaConf resolves them, and is imported only
if there are any.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.config.inheritance import Reader
from onward.config.merging import Layer as Layer
from onward.config.merging import type_ambiguous_values
from onward.config.overrides import apply_overrides, warn_of_typos
from onward.config.reading import read_file, shown_as
from onward.config.tree import Config, KeyPath, Tree, children, dotted, plain, value_at, walk
from onward.config.values import Size, check_depth, check_file_size, check_size
from onward.errors import UsageError, suggestion

FOLDER_CONFIG = "config.yml"
SUBCONFIGS = "SUBCONFIGS"

_KEY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([^\s${}:.][^\s${}:]*)\s*\}")


def load_config(
    script: Path | None,
    files: Sequence[Path] = (),
    overrides: Sequence[str] = (),
    *,
    defaults: Mapping[Any, Any] | None = None,
) -> Config:
    """Return the merged config, with its references resolved."""
    merged = load_layers(script, files, overrides, defaults=defaults)
    return resolve(merged.tree, merged.origins)


def load_layers(
    script: Path | None,
    files: Sequence[Path] = (),
    overrides: Sequence[str] = (),
    *,
    defaults: Mapping[Any, Any] | None = None,
) -> Layer:
    """Merge the defaults, the script's files, `files` and `overrides`, as a run saves them."""
    cwd = Path.cwd()
    script = Path(os.path.abspath(script)) if script else None
    usual = _usual_files(script, cwd)
    found = [path for path in usual if path.is_file()]
    reader = Reader(script, overrides)
    merged = _stack(Layer.of(defaults or {}, "default"), map(reader.read, [*found, *files]), script)
    if script:
        warn_of_typos(script, usual, merged.tree, reader.overrides)
    return overridden(merged, reader.overrides)


def load_files(files: Sequence[Path], overrides: Sequence[str] = ()) -> Layer:
    """Merge just these files and the overrides. No `config.yml` is looked for."""
    reader = Reader(None, overrides)
    merged = _stack(Layer(), map(reader.read, files), None)
    return overridden(merged, reader.overrides)


def load_saved(
    saved: Path,
    files: Sequence[Path] = (),
    overrides: Sequence[str] = (),
    *,
    script: Path | None = None,
) -> Layer:
    """Merge a run's own config with other files and overrides, as on a resume.

    The saved file is whole as it stands, so a key such as `_base_` in it is only a value. No
    `config.yml` is looked for; `script` only chooses the `SUBCONFIGS` block.
    """
    reader = Reader(script, overrides)
    merged = _stack(Layer(), [read_file(saved, shown_as(saved)), *map(reader.read, files)], script)
    return overridden(merged, reader.overrides)


def overridden(layer: Layer, overrides: Sequence[str]) -> Layer:
    """Apply the overrides and give every value its type, which is the last step of a merge."""
    return type_ambiguous_values(apply_overrides(layer, overrides))


def dump(tree: Mapping[Any, Any]) -> str:
    """Return YAML that reads back to the same values and types."""
    if not tree:
        return "{}\n"
    from onward.config.yaml_text import format_yaml

    text = format_yaml(tree)
    # Better refused at the launch than when a resume reads it back.
    check_file_size(len(text.encode()), "With all its layers merged")
    return text


def _usual_files(script: Path | None, cwd: Path) -> list[Path]:
    """List the files that are read without being named, whether or not they exist."""
    if script is None:
        return [cwd / FOLDER_CONFIG]
    files = [folder / FOLDER_CONFIG for folder in _folders_down_to(script.parent, cwd)]
    return list(dict.fromkeys([*files, script.with_suffix(".yml")]))


def _folders_down_to(folder: Path, cwd: Path) -> list[Path]:
    for top, bottom in (cwd, folder), (cwd.resolve(), folder.resolve()):
        if bottom.is_relative_to(top):
            parts = bottom.relative_to(top).parts
            return [cwd.joinpath(*parts[:length]) for length in range(len(parts) + 1)]
    # The folders above a script that lives elsewhere are no part of the project.
    return [cwd, folder]


def _stack(merged: Layer, files: Iterable[Layer], script: Path | None) -> Layer:
    for file in files:
        for layer in _with_subconfig(file, script):
            merged = merged.under(layer)
    return merged


def _with_subconfig(file: Layer, script: Path | None) -> list[Layer]:
    """Split a file into its own keys and its block for this script."""
    own = Layer({key: value for key, value in file.tree.items() if key != SUBCONFIGS}, file.origins)
    blocks = _section(file, (SUBCONFIGS,), file.tree.get(SUBCONFIGS))
    for key, block in blocks.items():
        if script and str(key) == script.stem:
            at = (SUBCONFIGS, key)
            origins = {path[2:]: origin for path, origin in file.origins.items() if path[:2] == at}
            return [own, Layer(_section(file, at, block), origins)]
    return [own]


def _section(file: Layer, path: tuple[Any, ...], value: Any) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise UsageError(
            f"{file.origins[path]}: {path[-1]} is {value!r}, but {SUBCONFIGS} holds one section "
            "for each script, named like the script without .py."
        )
    return value or {}


def resolve(tree: Mapping[Any, Any], origins: Mapping[KeyPath, str] | None = None) -> Config:
    """Return a copy with every reference replaced. It may hold secrets, so save only `tree`."""
    values = plain(dict(tree))
    if not any(isinstance(value, str) and "${" in value for _, value in walk(values)):
        return Config(values)
    origins = origins or {}
    _Expansion(values, origins).size(())

    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        # Objects, such as a Path among the defaults, pass through untouched.
        container = OmegaConf.create(values, flags={"allow_objects": True})
        return Config(OmegaConf.to_container(container, resolve=True))
    except OmegaConfBaseException as error:
        raise _unresolved(error, values, origins) from None


def _label(path: KeyPath, origins: Mapping[KeyPath, str]) -> str:
    """Name a key for a message, with the line that set it if that is known."""
    key = dotted(path) or "The config"
    return f"{origins[path]}: {key}" if path and path in origins else key


def _unresolved(error: Any, tree: Tree, origins: Mapping[KeyPath, str]) -> UsageError:
    paths = {dotted(path): path for path, _ in walk(tree)}
    path = paths.get(_spelt_with_dots(str(error.full_key)), ())
    cause = str(error).splitlines()[0].rstrip(".")
    missing = re.search(r"key '(.+?)' not found", cause)
    return UsageError(
        f"{_label(path, origins)} has a reference that cannot be resolved: {cause}."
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

    def size(self, path: KeyPath, chain: tuple[KeyPath, ...] = ()) -> Size:
        if path in self._sizes:
            return self._sizes[path]
        label = _label(path, self._origins)
        if path in chain:
            circle = " -> ".join(map(dotted, (*chain[chain.index(path) :], path)))
            raise UsageError(f"{label} refers to itself: {circle}. Give one of these a value.")
        check_depth(len(chain), label)
        value = value_at(self._tree, path)
        size = Size(1, len(value) if isinstance(value, str) else 0)
        for part in self._parts(path, value):
            size += self.size(part, (*chain, path))
            check_size(size, _label(path or part, self._origins))
        self._sizes[path] = size
        return size

    def _parts(self, path: KeyPath, value: Any) -> list[KeyPath]:
        """List what a section or list holds, or the keys that a text refers to."""
        if not isinstance(value, str):
            return [(*path, key) for key, _ in children(value)]
        targets = (
            dotted((*(path[: -len(dots)] if dots else ()), _spelt_with_dots(key)))
            for dots, key in _KEY_REFERENCE.findall(value)
        )
        return [self._paths[target] for target in targets if target in self._paths]
