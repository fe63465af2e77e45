"""From what a person types for RUN to that run's folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.config.layers import load_config
from onward.config.merging import RUNS_ROOT_KEY, SETTINGS_SECTION
from onward.errors import UsageError, suggestion
from onward.runs.numbering import split_folder_name
from onward.runs.paths import RunPaths

LATEST = "latest"
_DEFAULT_ROOT = "runs"
_MAX_FAMILY_DEPTH = 8
_MOST_LISTED = 20


def runs_root(config: Mapping[Any, Any], setting: str | None = None) -> Path:
    """The absolute folder that numbered runs are kept in."""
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
    return Path(os.path.abspath(os.path.expanduser(root)))


def all_runs(root: Path) -> list[Path]:
    """Every run below a folder, by family, model and number."""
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


def find_run(spec: str, root: Path | None = None) -> Path:
    """The one run that a path, number, prefix, name or `latest` means.

    All but a path may follow a family or a model, as in `unet/7` or `unet/latest`.
    """
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    if spec and _is_run(path):
        return path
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
    raise _no_match(spec, runs, root)


def _is_run(folder: Path) -> bool:
    return os.path.isfile(RunPaths(folder).record)


def _number(run: Path) -> int | None:
    return split_folder_name(run.name)[0]


def _name(run: Path) -> str:
    return split_folder_name(run.name)[1]


def _lies_in(run: Path, scope: list[str], root: Path) -> bool:
    """Whether `scope` is a stretch of the run's family and model."""
    return not scope or f"/{'/'.join(scope)}/" in f"/{_shown(run.parent, root)}/"


def _matches(word: str, runs: list[Path], root: Path) -> list[Path]:
    """The runs of the most exact reading of `word` that fits any."""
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
    """Numbers order the runs of one model, since copying changes dates; dates order the rest."""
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
