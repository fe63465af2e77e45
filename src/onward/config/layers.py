"""Which files make up a script's config, and in what order."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.config.limits import check_file_size
from onward.config.merging import Layer
from onward.config.overrides import apply_overrides
from onward.config.reading import read_file
from onward.config.references import resolve
from onward.config.tree import Config
from onward.config.typo_warnings import warn_of_slips
from onward.config.words import settle_words
from onward.errors import UsageError

__all__ = ["Layer", "dump", "load_config", "load_layers", "load_saved", "overridden", "resolve"]

FOLDER_CONFIG = "config.yml"
SUBCONFIGS = "SUBCONFIGS"


def load_config(
    script: Path | None,
    files: Sequence[Path] = (),
    overrides: Sequence[str] = (),
    *,
    defaults: Mapping[Any, Any] | None = None,
) -> Config:
    """The merged config, with its references resolved."""
    merged = load_layers(script, files, overrides, defaults=defaults)
    return resolve(merged.tree, merged.origins)


def load_layers(
    script: Path | None,
    files: Sequence[Path] = (),
    overrides: Sequence[str] = (),
    *,
    defaults: Mapping[Any, Any] | None = None,
) -> Layer:
    """The merged config before its references are resolved: what a run saves."""
    cwd = Path.cwd()
    script = Path(os.path.abspath(script)) if script else None
    usual = _usual_files(script, cwd)
    found = [path for path in usual if path.is_file()]
    merged = _stack(Layer.of(defaults or {}, "default"), [*found, *files], script, cwd)
    if script:
        warn_of_slips(script, usual, merged.tree, overrides)
    return overridden(merged, overrides)


def load_saved(
    saved: Path,
    files: Sequence[Path] = (),
    overrides: Sequence[str] = (),
    *,
    script: Path | None = None,
) -> Layer:
    """One file with others and overrides on top, such as a run's own config on a resume.

    No `config.yml` is looked for; `script` only chooses the `SUBCONFIGS` block.
    """
    return overridden(_stack(Layer(), [saved, *files], script, Path.cwd()), overrides)


def overridden(layer: Layer, overrides: Sequence[str]) -> Layer:
    """The last step of a merge, after which every value has its type."""
    return settle_words(apply_overrides(layer, overrides))


def dump(tree: Mapping[Any, Any]) -> str:
    """YAML that reads back to the same values and types."""
    if not tree:
        return "{}\n"
    from onward.config.yaml_text import format_yaml

    text = format_yaml(tree)
    # Better refused at the launch than when a resume reads it back.
    check_file_size(len(text.encode()), "With all its layers merged")
    return text


def _usual_files(script: Path | None, cwd: Path) -> list[Path]:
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


def _stack(merged: Layer, files: Iterable[Path], script: Path | None, cwd: Path) -> Layer:
    for file in files:
        path = cwd / file.expanduser()
        shown_as = path.relative_to(cwd) if path.is_relative_to(cwd) else path
        for layer in _with_subconfig(read_file(path, str(shown_as)), script):
            merged = merged.under(layer)
    return merged


def _with_subconfig(file: Layer, script: Path | None) -> list[Layer]:
    """The file's own keys, then its block for this script."""
    own = Layer({key: value for key, value in file.tree.items() if key != SUBCONFIGS}, file.origins)
    blocks = _section(file, (SUBCONFIGS,), file.tree.get(SUBCONFIGS))
    for key, block in blocks.items():
        if script and str(key) == script.stem:
            at = (SUBCONFIGS, key)
            origins = {path[2:]: place for path, place in file.origins.items() if path[:2] == at}
            return [own, Layer(_section(file, at, block), origins)]
    return [own]


def _section(file: Layer, path: tuple[Any, ...], value: Any) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise UsageError(
            f"{file.origins[path]}: {path[-1]} is {value!r}, but {SUBCONFIGS} holds one section "
            "for each script, named like the script without .py."
        )
    return value or {}
