"""Has Hydra compose a file that holds a `defaults` list, or says that the list is not followed.

Hydra is optional, and is imported only for such a file. What it composes is saved with the run, so
a resume needs neither Hydra nor the files.
"""

import contextlib
import datetime
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward.config.merging import Layer, type_ambiguous_values
from onward.config.reading import read_file, shown_as
from onward.config.tree import KeyPath, Tree, dotted, plain, value_at, walk
from onward.errors import UsageError, logger

_log = logger(__name__)

KEY = "defaults"
_SUFFIX = ".yaml"  # Hydra reads no other
_STORED_NAME = "_onward_primary_"
_OWN_REFERENCE = re.compile(r"(?<!\\)\$\{hydra[:.]\s*([\w./@]+)\s*\}")
_TIME_REFERENCE = re.compile(r"""(?<!\\)\$\{now:\s*["']?([^${}"']*)["']?\}""")


def has_list(file: Layer) -> bool:
    """Tell whether the file's `defaults` has the form of Hydra's: names, and `group: name`."""
    entries = file.tree.get(KEY)
    if not isinstance(entries, list) or not entries:
        return False
    return all(isinstance(entry, str) or _is_choice(entry) for entry in entries)


def _is_choice(entry: Any) -> bool:
    return isinstance(entry, dict) and len(entry.keys() - {"optional"}) == 1


def compose(
    path: Path, file: Layer, overrides: Sequence[str], script: Path | None
) -> tuple[Layer, list[str]]:
    """Return the composed config, and those of the overrides that chose a file of a group."""
    origin = file.origins[KEY,]
    if not any(_is_for_hydra(entry, path.parent) for entry in file.tree[KEY]):
        obstacle = f"it names no {_SUFFIX} file or folder beside this file"
    elif importlib.util.find_spec("hydra") is None:
        obstacle = "Hydra is not installed. Run `pip install hydra-core`"
    else:
        choices = [text for text in overrides if _chooses_file(text, path.parent)]
        return _composed(path, file, choices, (script or path).stem), choices
    _log.warning("%s: the defaults list is not followed, since %s.", origin, obstacle)
    return file, []


def _is_for_hydra(entry: Any, folder: Path) -> bool:
    """Tell an entry that only Hydra would understand from one in a script's own list."""
    name = str(next(iter(entry)) if isinstance(entry, dict) else entry)
    if name == "_self_" or name.startswith(("override ", "optional ", "/")):
        return True
    place = str(folder / name.partition("@")[0])
    if isinstance(entry, dict):
        return os.path.isdir(place)
    return os.path.isfile(place.removesuffix(_SUFFIX) + _SUFFIX)


def _chooses_file(override: str, folder: Path) -> bool:
    match = re.match(r"[+~]?(\w[\w/-]*)(?:@[\w.]+)?(?:=(?!\{)|$)", override)
    return match is not None and any((folder / match[1]).glob(f"*{_SUFFIX}"))


def _composed(path: Path, file: Layer, choices: list[str], job_name: str) -> Layer:
    import hydra
    import yaml
    from hydra.core.config_store import ConfigStore
    from hydra.errors import HydraException
    from hydra.types import RunMode
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    origin, name = file.origins[KEY,], path.name
    try:
        with _initialized(path.parent, job_name) as loader:
            if path.suffix != _SUFFIX:
                name = _STORED_NAME
                ConfigStore.instance().store(name, type_ambiguous_values(file).tree)
            config = hydra.compose(name, choices, return_hydra_config=True)
            parts = loader.compute_defaults_list(name, choices, RunMode.RUN).defaults
    except RecursionError:
        raise UsageError(
            f"{origin}: the defaults lists make a cycle, in which a file inherits from itself. "
            "Remove one of the links."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        reason = str(error) or str(error.__cause__)
        reason = " ".join(reason.partition("Config search path")[0].split())
        raise UsageError(
            f"{origin}: Hydra cannot compose the defaults list: {reason.rstrip('.')}. Give the "
            "project's main config file, and choose a group's file with --set GROUP=NAME."
        ) from None
    tree = _without_hydra(plain(OmegaConf.to_container(config)))
    origins = {at: origin for at, _ in walk(tree)}
    for part in parts:
        source = file if part.primary else _part(path.parent, part.config_path)
        package = tuple(filter(None, part.package.split(".")))
        origins |= {(*package, *at): place for at, place in source.origins.items()}
    return Layer(tree, origins)


@contextlib.contextmanager
def _initialized(folder: Path, job_name: str) -> Iterator[Any]:
    """Yield Hydra's loader for a folder, and leave the Hydra of a script that has one as it was."""
    import hydra
    from hydra.core.global_hydra import GlobalHydra

    scripts_own = GlobalHydra.instance().hydra
    version = str(hydra.version.getbase()) if scripts_own else None
    GlobalHydra.instance().clear()
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of changes since Hydra 1.0
            hydra.initialize_config_dir(str(folder.absolute()), job_name, version),
        ):
            yield GlobalHydra.instance().config_loader()
    finally:
        GlobalHydra.instance().hydra = scripts_own


def _part(folder: Path, name: str) -> Layer:
    """Read one of the composed files again, for its lines. Hydra's own are not in the folder."""
    path = folder / (name.removesuffix(_SUFFIX) + _SUFFIX)
    try:
        return read_file(path, shown_as(path))
    except UsageError:
        return Layer()


def _without_hydra(tree: Tree) -> Tree:
    """Drop Hydra's own section, and fill in the references that only a job of Hydra's resolves."""
    own = {dotted(at): value for at, value in walk(tree.pop("hydra"))}
    folder = own["run.dir"]
    own["runtime.output_dir"] = folder if folder.startswith("${") else os.path.abspath(folder)
    now = datetime.datetime.now()

    def filled(text: str, seen: KeyPath = ()) -> str:
        def value_of(match: re.Match[str]) -> str:
            value = own.get(match[1])
            if match[1] in seen or not isinstance(value, str | int | float):
                return match[0]  # and is refused like any other reference that leads nowhere
            return filled(str(value), (*seen, match[1]))

        text = _OWN_REFERENCE.sub(value_of, text)
        return _TIME_REFERENCE.sub(lambda match: now.strftime(match[1]), text)

    for at, value in list(walk(tree)):
        if isinstance(value, str):
            value_at(tree, at[:-1])[at[-1]] = filled(value)
    return tree
