"""Folders of other tools' checkpoints: which file is the newest, the best, or a given epoch's."""

import os
import re
from pathlib import Path

from onward.errors import CheckpointError, UsageError, suggestion
from onward.runs.find import LATEST

SUFFIXES = (".pth.tar", ".pth", ".pt", ".safetensors", ".ckpt")

_SUBFOLDERS = ("checkpoints", "checkpoint")  # RITM's and Open3D-ML's
_ALWAYS_NEWEST = ("last_checkpoint", "checkpoint", "last")
_EPOCH = re.compile(r"(?:.*(?:_ep|epoch[-_=]?|ckpt_|periodic-))?([0-9]+)")


def files_in(folder: Path) -> list[Path]:
    for place in (*(folder / name for name in _SUBFOLDERS), folder):
        try:
            names = [name for name in os.listdir(place) if not name.startswith(".")]
        except OSError:
            continue
        if files := [place / n for n in names if n.endswith(SUFFIXES) and (place / n).is_file()]:
            return sorted(files)
    return []


def _stem(path: Path) -> str:
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), path.suffix)
    return path.name.removesuffix(suffix)


def epoch_of(path: Path) -> int | None:
    """The number in a file's name, as its own tool counts."""
    match = _EPOCH.fullmatch(_stem(path))
    return int(match[1]) if match else None


def choose_files(folder: Path, name: str | None, epoch: int | None) -> list[Path]:
    """The file that is asked for, and then those to fall back on if it is damaged."""
    files = files_in(folder)
    if epoch is not None:
        found, wanted = [f for f in files if epoch_of(f) == epoch], f"of epoch {epoch}."
    elif name is not None and name != LATEST:
        readings = [
            [file for file in files if name in (file.name, _stem(file))],
            [file for file in files if file.name.startswith(name)],
            [file for file in files if name in re.split(r"[-_.]", file.name)],
        ]
        found = next(filter(None, readings), [])
        wanted = f"named {name!r}.{suggestion(name, map(_stem, files))}"
    else:
        return _newest_first(folder, files)
    if not found:
        raise CheckpointError(f"{folder} has no checkpoint {wanted} There are: {_names(files)}.")
    return _only(folder, found)


def _newest_first(folder: Path, files: list[Path]) -> list[Path]:
    """By name and never by date, which copying changes."""
    rolling = [file for file in files if _stem(file) in _ALWAYS_NEWEST]
    epochs = {file: epoch for file in files if (epoch := epoch_of(file)) is not None}
    highest = max(epochs.values(), default=None)
    newest = _only(folder, rolling or [f for f in epochs if epochs[f] == highest] or files)
    return newest + sorted(epochs.keys() - newest, key=lambda f: (epochs[f], f), reverse=True)


def _only(folder: Path, files: list[Path]) -> list[Path]:
    if len(files) > 1:
        raise UsageError(f"Several files in {folder} fit. Name one of them: {_names(files)}.")
    return files


def _names(files: list[Path]) -> str:
    return ", ".join(file.name for file in sorted(files, key=lambda f: (epoch_of(f) or 0, f)))
