"""Names a new run's folder, and finds a run by what a person types for RUN.

Numbered runs lie in `<root>/<family>/<model>/NNN[_name]`. The family is the script's folder below
`models/`, and the model is its `MODEL_NAME` or else its file name.
"""

import ast
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.config.layers import load_config
from onward.config.merging import RUNS_ROOT_KEY, SETTINGS_SECTION
from onward.errors import UsageError, logger, suggestion
from onward.runs import durable
from onward.runs.paths import RunPaths
from onward.runs.places import refuse_url
from onward.runs.remote import Extent, is_url, local_copy

_log = logger(__name__)

_FAMILIES_FOLDER = "models"
_NAME_VARIABLE = "MODEL_NAME"
_MAX_NAME_BYTES = 200
_NUMBERED = re.compile(r"([0-9]{3,})(?:_(.*))?", re.DOTALL)
_UNFIT_FOR_A_NAME = re.compile(r"[/\\\x00-\x1f\x7f]")

LATEST = "latest"
_DEFAULT_ROOT = "runs"
_MAX_FAMILY_DEPTH = 8
_MOST_LISTED = 20


def runs_root(config: Mapping[Any, Any], setting: str | None = None) -> Path:
    """Return the absolute folder that numbered runs are kept in."""
    section = config.get(SETTINGS_SECTION)
    root = (
        setting
        or (section.get("root") if isinstance(section, Mapping) else None)
        or config.get(RUNS_ROOT_KEY)
        or os.environ.get(RUNS_ROOT_KEY)
        or _DEFAULT_ROOT
    )
    if not isinstance(root, str | os.PathLike):
        raise UsageError(
            f"The root of the runs is {root!r}, not a path. "
            f"Give {SETTINGS_SECTION}.root or {RUNS_ROOT_KEY} a folder's name, in quotes."
        )
    refuse_url(root, "The root of the runs")
    return Path(os.path.abspath(os.path.expanduser(root)))


# Naming a new run


def model_folder(script: Path | None, root: Path) -> Path:
    """Return the folder that holds a script's numbered runs."""
    if script is None:
        return root / "interactive"
    return root.joinpath(*_family(script), _model_name(script) or script.stem)


def _family(script: Path) -> tuple[str, ...]:
    folders = Path(os.path.abspath(script)).parent.parts
    starts = [index + 1 for index, name in enumerate(folders) if name == _FAMILIES_FOLDER]
    return folders[starts[-1] :] if starts else ()


def _model_name(script: Path) -> str | None:
    """Read `MODEL_NAME` from the source: importing costs seconds, and may begin to train."""
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        # Python says it better when the script is launched.
        return None
    values = [value for statement in statements if (value := _assigned_name(statement))]
    if not values:
        return None
    match values[-1]:
        case ast.Constant(value=str(name)):
            # Many scripts keep a hub's `owner/model` under this name.
            return _UNFIT_FOR_A_NAME.sub("-", name).strip(". ")
    _log.warning(
        "%s:%d: %s is not a plain string, so the runs are filed under %r.",
        script,
        values[-1].lineno,
        _NAME_VARIABLE,
        script.stem,
    )
    return None


def _assigned_name(statement: ast.stmt) -> ast.expr | None:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    is_named = any(isinstance(name, ast.Name) and name.id == _NAME_VARIABLE for name in targets)
    return statement.value if is_named else None


def split_folder_name(folder_name: str) -> tuple[int | None, str]:
    """Return a run's number and name: (7, "wide") for `007_wide`, (None, "spot") for `spot`."""
    match = _NUMBERED.fullmatch(folder_name)
    return (int(match[1]), match[2] or "") if match else (None, folder_name)


def new_run_folder(parent: Path, name: str | None) -> Path:
    """Make the next numbered folder. Launches at the same moment get different numbers."""
    if name:
        _check_name(name)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        number = _highest_number(parent) + 1
        while not (folder := _claim(parent, number)):
            number += 1
        if name:
            folder = durable.rename(folder, Path(f"{folder}_{name}"), wait=False)
        durable.sync(parent)
    except OSError as error:
        raise UsageError(
            f"Cannot make a run folder in {parent}: {error.strerror}. "
            "Choose another place with --root or EXPS_PATH."
        ) from None
    return folder


def _check_name(name: str) -> None:
    is_too_long = len(os.fsencode(name)) > _MAX_NAME_BYTES
    if is_too_long or _UNFIT_FOR_A_NAME.search(name) or not name.strip(". "):
        raise UsageError(
            f"The run name {name!r} cannot be part of a folder's name. Use a word or a few, "
            f"of at most {_MAX_NAME_BYTES} bytes, with no slash and no control character."
        )


def _highest_number(parent: Path) -> int:
    numbered = [
        (number, entry)
        for entry in parent.iterdir()
        if (number := split_folder_name(entry.name)[0]) is not None
    ]
    for number, entry in sorted(numbered, reverse=True):
        if _counts(entry, number):
            return number
    return -1


def _counts(entry: Path, number: int) -> bool:
    """Tell whether an entry is a run: another tool's `012` is, a full `20240131_plots` is not."""
    try:
        if number < 1000 or RunPaths(entry).record.exists():
            return entry.is_dir()
        return not os.listdir(entry)
    except OSError:
        return False


def _claim(parent: Path, number: int) -> Path | None:
    """Take a number by making its bare folder, which is atomic even where locks do not work."""
    folder = parent / f"{number:03d}"
    try:
        folder.mkdir()
    except FileExistsError:
        return None
    # An earlier claimant may have freed the bare name by adding its own name to it.
    if any(entry.startswith(f"{folder.name}_") for entry in os.listdir(parent)):
        folder.rmdir()
        return None
    return folder


# Finding a run


def all_runs(root: Path) -> list[Path]:
    """List every run below a folder, by family, model and number."""
    runs = []
    # Links are followed, as runs are often moved to another disk; the depth ends a circle of them.
    for name, subfolders, _ in os.walk(root, followlinks=True):
        folder = Path(name)
        if _is_run(folder):
            runs.append(folder)
            subfolders.clear()
        elif len(folder.parts) - len(root.parts) > _MAX_FAMILY_DEPTH:
            subfolders.clear()
    # A link such as `best -> 007` is no second run.
    distinct = {run.resolve(): run for run in sorted(runs, key=_link_count, reverse=True)}
    return sorted(distinct.values(), key=lambda run: (run.parent, _number(run) or 0, run.name))


def _link_count(run: Path) -> int:
    return sum(folder.is_symlink() for folder in (run, *run.parents))


def find_run(spec: str, root: Path | None = None, step: int | None = None) -> Path:
    """Return the one run that a path, number, prefix, name or `latest` means.

    All but a path may follow a family or a model, as in `unet/7` or `unet/latest`. A mirror's URL
    gives a temporary copy, with the last checkpoint up to `step`, or else the newest.
    """
    if is_url(spec):
        return local_copy(spec, Extent.STATE, {"step": step})
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    if spec and _is_run(path):
        return path
    refuse_url(spec, "The run")
    refuse_url(root or "", "--root")
    root = Path(os.path.abspath(root or runs_root(load_config(None))))
    *scope, word = Path(spec).parts or ("",)
    if scope and _is_run(root / spec):
        return root / spec
    runs = all_runs(root)
    candidates = [run for run in runs if _lies_in(run, scope, root)]
    if not candidates and path.parent.is_relative_to(root):
        # The family or model is given by its path, as in `runs/unet/7`.
        candidates = [run for run in runs if run.is_relative_to(path.parent)]
    matches = _matches(word, candidates, root)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(
            f"{spec!r} matches {len(matches)} runs. Name one of them:{_listed(matches, root)}"
        )
    if spec and os.path.isfile(RunPaths(path).journal):
        raise UsageError(
            f"{RunPaths(path).record} is missing. Put back a copy, or repeat the run's command "
            "with --dir: the checkpoints hold what else it needs."
        )
    raise _no_match(spec, runs, root)


def _is_run(folder: Path) -> bool:
    return os.path.isfile(RunPaths(folder).record)


def _number(run: Path) -> int | None:
    return split_folder_name(run.name)[0]


def _name(run: Path) -> str:
    return split_folder_name(run.name)[1]


def _lies_in(run: Path, scope: list[str], root: Path) -> bool:
    """Tell whether `scope` names consecutive folders of the run's family and model."""
    return not scope or f"/{'/'.join(scope)}/" in f"/{_shown(run.parent, root)}/"


def _matches(word: str, runs: list[Path], root: Path) -> list[Path]:
    """Return the runs that `word` means: by number, else by name, folder or prefix."""
    if not word or not runs:
        return []
    if word == LATEST:
        return [_latest(runs)]
    is_number = word.isascii() and word.isdigit()
    readings = [
        [run for run in runs if is_number and _number(run) == int(word)],
        [run for run in runs if word in (run.name, _name(run))],
        [run for run in runs if _lies_in(run, [word], root)],
    ]
    # Where run 7 is gone, `7` must not steer run 700.
    if not is_number or word.startswith("0"):
        readings.append([r for r in runs if r.name.startswith(word) or _name(r).startswith(word)])
    return next(filter(None, readings), [])


def _latest(runs: list[Path]) -> Path:
    """Pick the newest run: by number within a model, as copying changes dates, then by date."""
    highest = {run.parent if _number(run) is not None else run: run for run in runs}
    return max(highest.values(), key=lambda run: (RunPaths(run).record.stat().st_mtime_ns, run))


def _no_match(spec: str, runs: list[Path], root: Path) -> UsageError:
    if not runs:
        return UsageError(
            f"{spec!r} is not a run's folder, and there are no runs in {root}. "
            "Give the folder's path, or go to the folder that the run was launched from."
        )
    hint = suggestion(spec, [LATEST, *filter(None, map(_name, runs))])
    return UsageError(f"No run in {root} matches {spec!r}.{hint} There are:{_listed(runs, root)}")


def _shown(folder: Path, root: Path) -> str:
    return (folder.relative_to(root) if folder.is_relative_to(root) else folder).as_posix()


def _listed(runs: list[Path], root: Path) -> str:
    lines = [_shown(run, root) for run in runs[-_MOST_LISTED:]]
    if len(runs) > _MOST_LISTED:
        lines.append(f"and {len(runs) - _MOST_LISTED} more")
    return "".join(f"\n  {line}" for line in lines)
