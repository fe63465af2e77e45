"""Reads a config file together with the files that it inherits from.

Detectron2, OpenMMLab, Swin and others name a file's parents under a key such as `_BASE_`. Hydra
has a `defaults` list. A key that only looks like one of these stays a value, with a warning.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onward.config import hydra_defaults
from onward.config.merging import Layer, merge
from onward.config.reading import SUFFIXES, missing_file, read_file, shown_as
from onward.config.tree import KeyPath, plain, value_at, walk
from onward.config.values import Ambiguous, Size, check_depth, check_size, parse_tuple
from onward.errors import UsageError, logger

_log = logger(__name__)

_PARENTS_KEY = re.compile(r"_+(?:base|base_config|include)_+", re.IGNORECASE)
# Swin's key. Without underscores it may as well be a value, so it has to name config files.
_PLAIN_PARENTS_KEY = "BASE"
# OpenPCDet's key, whose path starts from the working folder.
_FROM_WORKING_FOLDER = "_BASE_CONFIG_"
_LIKE_PARENTS_KEY = re.compile(
    r"(?<![a-z])(?:base|default|extend|import|include|inherit|parent)", re.IGNORECASE
)
# With OpenMMLab's `_delete_: true` or PaddleSeg's `_inherited_: false`, a section starts afresh.
_STARTS_AFRESH = {"_delete_": True, "_inherited_": False}


class Reader:
    """Reads the files of one launch, each with its parents merged under it.

    Hydra takes those overrides that choose a file, such as `model=resnet`. `overrides` holds the
    ones that are left for the caller to apply.
    """

    def __init__(self, script: Path | None, overrides: Sequence[str] = ()) -> None:
        self.overrides = list(overrides)
        self._script = script
        self._parents: dict[str, Layer] = {}

    def read(self, path: Path, heirs: tuple[Path, ...] = ()) -> Layer:
        """Read a file. `heirs` are the files through which it was reached."""
        path = path.expanduser()
        file = read_file(path, shown_as(path))
        if hydra_defaults.has_list(file):
            file, taken = hydra_defaults.compose(path, file, self.overrides, self._script)
            self.overrides = [text for text in self.overrides if text not in taken]
        keys = [at for at, value in walk(file.tree) if _names_parents(at, value)]
        _warn_of_other_spellings(file, keys, path.parent)
        file = _with_tuples(file, everywhere=bool(keys or heirs))
        # The deepest first, since a section's own parents beat those of the whole file.
        for at in sorted(keys, key=len, reverse=True):
            file = self._inherit(file, at, (*heirs, path))
        return file

    def _inherit(self, file: Layer, at: KeyPath, heirs: tuple[Path, ...]) -> Layer:
        """Put the parents that the key at `at` names under its section, the later ones winning."""
        section = value_at(file.tree, at[:-1])
        inherited: dict[Any, Any] = {}
        origins: dict[KeyPath, str] = {}
        for name in filter(None, _as_list(section.pop(at[-1]))):
            path = _parent_path(name, at[-1], heirs[-1].parent)
            parent = self._read_parent(path, heirs, f"{file.origins[at]}: {at[-1]}")
            inherited = _overlaid(inherited, plain(parent.tree))
            origins |= {(*at[:-1], *inner): origin for inner, origin in parent.origins.items()}
        merged = _overlaid(inherited, section)
        section.clear()
        section.update(merged)
        check_size(Size(len(origins) + len(file.origins)), file.origins[at])
        return Layer(file.tree, origins | file.origins)

    def _read_parent(self, path: Path, heirs: tuple[Path, ...], label: str) -> Layer:
        if not os.path.isfile(path):
            raise missing_file(path, f"{label} names {shown_as(path)}")
        for place, heir in enumerate(heirs):
            if heir.samefile(path):
                cycle = " -> ".join(map(shown_as, (*heirs[place:], path)))
                raise UsageError(
                    f"{label} makes a cycle, in which a file inherits from itself: {cycle}. "
                    "Remove one of these links."
                )
        check_depth(len(heirs), label)
        key = os.path.join(os.path.realpath(path.parent), path.name)
        if key not in self._parents:
            self._parents[key] = self.read(path, heirs)
        return self._parents[key]


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Ambiguous):
        value = parse_tuple(value) or value
    return value if isinstance(value, list) else [value]


def _names_parents(at: KeyPath, value: Any) -> bool:
    if at == (_PLAIN_PARENTS_KEY,):
        return value == [""] or (bool(value) and all(map(_is_config_name, _as_list(value))))
    is_spelt_so = bool(_PARENTS_KEY.fullmatch(str(at[-1])))
    return is_spelt_so and all(isinstance(name, str | None) for name in _as_list(value))


def _is_config_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(SUFFIXES)


def _parent_path(name: str, key: str, folder: Path) -> Path:
    path = Path(os.path.expanduser(name))
    if key == _FROM_WORKING_FOLDER and os.path.isfile(path):
        return path.absolute()
    return folder / path


def _warn_of_other_spellings(file: Layer, followed: list[KeyPath], folder: Path) -> None:
    """Name each key such as `extends: base.yml`. The script may well read that file itself."""
    for at, value in walk(file.tree):
        if at in followed or not _LIKE_PARENTS_KEY.search(str(at[-1])):
            continue
        inner = value.values() if isinstance(value, dict) and len(value) == 1 else _as_list(value)
        names = [name for name in inner if _may_name_config(name, folder)]
        if names and not (at == (hydra_defaults.KEY,) and hydra_defaults.has_list(file)):
            _log.warning(
                "%s: %s is not followed, so the config lacks the keys of %s. To inherit them, "
                "name the file under `_base_`.",
                *(file.origins[at], at[-1], ", ".join(names)),
            )


def _may_name_config(name: Any, folder: Path) -> bool:
    if not isinstance(name, str):
        return False
    if name.lower().endswith((".yaml", ".yml", ".toml")):
        return True
    # A bare name or a `.json` is more often a word or data, so it counts only if it is there.
    return any(
        _is_config_name(name + suffix) and os.path.isfile(start / (name + suffix))
        for start in (folder, Path())
        for suffix in ("", *SUFFIXES)
    )


def _with_tuples(file: Layer, everywhere: bool) -> Layer:
    """Read `(10, 20)` as a list, as yacs does: in files that inherit, and under its capital keys.

    It is a list and no tuple so that it is the same when a resume reads the saved config.
    """
    tree, origins = plain(file.tree), dict(file.origins)
    for at, value in walk(file.tree):
        is_wanted = isinstance(value, Ambiguous) and (everywhere or str(at[-1]).isupper())
        if is_wanted and (items := parse_tuple(value)) is not None:
            value_at(tree, at[:-1])[at[-1]] = items
            origins |= {inner: origins[at] for inner, _ in walk(items, at)}
    return Layer(tree, origins)


def _overlaid(lower: Any, upper: Any) -> Any:
    """Merge as layers are merged, except where a section asks to start afresh."""
    if not isinstance(upper, dict):
        return merge(lower, upper)
    is_afresh = any(upper.get(key) is value for key, value in _STARTS_AFRESH.items())
    below = lower if isinstance(lower, dict) and not is_afresh else {}
    own = {key: value for key, value in upper.items() if key not in _STARTS_AFRESH}
    return below | {key: _overlaid(below.get(key), value) for key, value in own.items()}
