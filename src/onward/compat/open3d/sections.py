"""Merges the config of `onward pipeline`, three sections, from Open3D-ML's files and flags."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.config.components import is_typed
from onward.config.inheritance import Reader
from onward.config.layers import load_layers, overridden
from onward.config.merging import SETTINGS_SECTION, Layer
from onward.config.overrides import parse_override
from onward.config.reading import missing_file
from onward.config.tree import Tree, dotted, plain, walk
from onward.errors import UsageError, logger, suggestion

_log = logger(__name__)

SECTIONS = ("dataset", "model", "pipeline")
DEFAULT_PIPELINE = "SemanticSegmentation"
IMPORTS = "imports"

Keys = Mapping[tuple[str, str], object]  # by section and key; None is "not given"


@dataclass(frozen=True)
class Sources:
    """Holds what the command line says about the config, in rising precedence."""

    files: Sequence[Path] = ()
    section_files: Mapping[str, Path | None] = field(default_factory=dict)
    names: Mapping[str, str | None] = field(default_factory=dict)
    shortcuts: Keys = field(default_factory=dict)
    dotted: Sequence[str] = ()  # --section.key value
    overrides: Sequence[str] = ()  # --set
    on_top: Keys = field(default_factory=dict)
    imports: Sequence[str] = ()


def merge_sections(sources: Sources) -> Tree:
    """Return the merged config, with its references unresolved."""
    layer = load_layers(None, sources.files)
    for section, path in sources.section_files.items():
        if path:
            inner = Reader(None).read(path)
            origins = {(section, *at): place for at, place in inner.origins.items()}
            layer = layer.under(Layer({section: inner.tree}, origins))
    layer = Layer(plain(layer.tree), layer.origins)
    for section in SECTIONS:
        layer.tree[section] = _named(section, layer.tree.get(section), sources.names.get(section))
    set_keys(layer.tree, sources.shortcuts)
    overrides = section_overrides(sources.dotted)
    _check_sections(overrides, layer.tree)
    layer = overridden(layer, [*overrides, *sources.overrides])
    tree = layer.tree
    set_keys(tree, sources.on_top)
    for section in SECTIONS:
        name_of(tree, section)
    # A config's own code lies beside it, wherever the command is run from.
    beside = Path(layer.origins.get((IMPORTS,), "").rpartition(":")[0]).parent
    imports = [_located(name, beside) for name in imports_of(tree)]
    if imports := [*imports, *(_located(name, Path()) for name in sources.imports)]:
        tree[IMPORTS] = list(dict.fromkeys(imports))
    return tree


def section_overrides(arguments: Sequence[str]) -> list[str]:
    """Turn `--section.key value` arguments into overrides that may add keys."""
    overrides = []
    rest = iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if not flag.startswith("--") or "." not in flag:
            raise UsageError(
                f"Found the argument {argument!r}; expected --SECTION.KEY VALUE, "
                "such as --pipeline.batch_size 4."
            )
        if not equals and (value := next(rest, "--")).startswith("--"):
            raise UsageError(f"{flag} has no value. Write {flag} VALUE.")
        overrides.append(f"+{flag.removeprefix('--')}={value}")
    return overrides


def arguments_of(section: dict[str, Any]) -> dict[str, Any]:
    """Return the dict in which a section of either spelling keeps its constructor's arguments."""
    if not is_typed(section):
        return section
    if not isinstance(section.get("args") or {}, dict):
        raise UsageError(f"The args of {section['type']} are {section['args']!r}, not a section.")
    section["args"] = section.get("args") or {}
    arguments: dict[str, Any] = section["args"]
    return arguments


def name_of(tree: Mapping[str, Any], section: str) -> str:
    """Return the name of a section's class, or refuse a section that has none."""
    found = tree.get(section)
    name = found.get("type" if is_typed(found) else "name") if isinstance(found, dict) else None
    if not name or not isinstance(name, str):
        raise UsageError(
            f"No {section} is named. Give -c FILE with a section `{section}: {{name: NAME}}`, "
            f"or --{section} NAME."
        )
    return name


def set_keys(tree: Tree, keys: Keys) -> None:
    """Set constructor arguments in place, and pass over those that are None."""
    for (section, key), value in keys.items():
        if value is not None:
            name_of(tree, section)
            arguments_of(tree[section])[key] = _literal(value)


def imports_of(tree: Mapping[str, Any]) -> list[str]:
    """Return the modules and files that the config asks to have imported."""
    found = tree.get(IMPORTS) or []
    names = [found] if isinstance(found, str) else found
    if not isinstance(names, list) or not all(name and isinstance(name, str) for name in names):
        raise UsageError(f"{IMPORTS} is {found!r}; expected a list of modules and .py files.")
    return names


def _literal(value: object) -> object:
    """Escape a value, so that a path is never read as a reference."""
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _named(kind: str, section: object, name: str | None) -> Tree:
    section = {} if section is None else section
    if not isinstance(section, dict):
        raise UsageError(f"{kind} is {section!r}; expected a section, such as {{name: NAME}}.")
    key = "type" if is_typed(section) else "name"
    name = name or section.get(key) or (DEFAULT_PIPELINE if kind == "pipeline" else None)
    return {key: name, **section} | {key: name}


def _check_sections(overrides: Sequence[str], tree: Tree) -> None:
    """Refuse a key in a misspelt section, and warn of a new key that is nearly an old one."""
    known = [*map(str, tree), SETTINGS_SECTION]
    for names in (parse_override(text).names for text in overrides):
        if names[0] not in known:
            raise UsageError(
                f"--{'.'.join(names)} names the section {names[0]!r}; expected one of "
                f"{', '.join(SECTIONS)}.{suggestion(names[0], known)}"
            )
        # Open3D-ML's classes take any keyword, so nothing later would notice a slip.
        key, keys = dotted(names), {dotted(path): path for path, _ in walk(tree)}
        beside = [
            str(path[-1]) for path in keys.values() if dotted(path[:-1]) == dotted(names[:-1])
        ]
        if key not in keys and (near := difflib.get_close_matches(names[-1], beside, cutoff=0.85)):
            _log.warning("--%s adds a new key. Did you mean %r?", key, near[0])


def _located(name: str, beside: Path) -> str:
    if not name.endswith(".py") or "${" in name:
        return name
    places = [folder / Path(name).expanduser() for folder in (beside, Path())]
    for path in places:
        if path.is_file():
            return os.path.abspath(path)
    raise missing_file(places[0], str(places[0]))
