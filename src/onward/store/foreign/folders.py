"""Folders of other tools' checkpoints: which file is the newest, the best, or a given epoch's."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from onward.errors import CheckpointError, UsageError, suggestion
from onward.runs.find import LATEST

# Puts other programs' checkpoints in order, by the numbers in their names.

_STEP = re.compile(r"(?<![a-z])(?:steps?|iter|iteration|updates?)[-_=]?([0-9]+)")
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=]?([0-9]+)")
_COUNTED = re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?([0-9]+)$")
# A score, such as `loss=0.25`, and Lightning's `-v1` for a name that was taken, say nothing of age.
_NO_COUNT = re.compile(r"[0-9]+\.[0-9]+(?:e-?[0-9]+)?|-v[0-9]+$")
# In `resnet50_best.pt`, the number is the model's.
_ROLE = re.compile(r"(?<![a-z])(?:best|last|latest|final)(?![a-z])")
_DRAFT_SUFFIXES = {".tmp", ".temp", ".part", ".partial", ".lock"}


def number_of(path: Path) -> tuple[int, ...]:
    """How far a checkpoint has got, by its name. It is empty where the name does not say."""
    name = _stem(path)
    # The step counts on through the epochs in some programs, and starts again in others.
    labelled = _EPOCH.findall(name)[:1] + _STEP.findall(name)[:1]
    others = [] if _ROLE.search(name) else re.findall(r"[0-9]+", _NO_COUNT.sub("", name))
    return tuple(map(int, labelled or others or _COUNTED.findall(path.parent.name.lower())))


def is_counted(path: Path) -> bool:
    """Whether the name itself shows that its number rises, as `gpt2.pt` does not."""
    return any(label.search(_stem(path)) for label in (_EPOCH, _STEP, _COUNTED))


def _stem(path: Path) -> str:
    return re.sub(r"(\.[a-z][a-z0-9]*)+$", "", path.name.lower())


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """By number, and by date where the numbers are equal. Names without a number come last."""
    ranked = []
    for path in paths:
        with contextlib.suppress(OSError):  # The program may have pruned it meanwhile.
            ranked.append((number_of(path), path.stat().st_mtime_ns, path))
    return [path for *_, path in sorted(ranked, reverse=True)]


def matching(pattern: str, folder: Path) -> list[Path]:
    """The checkpoints that a glob finds from a folder, newest first."""
    names = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
    paths = (folder / name for name in names)
    return newest_first(path for path in paths if not _is_draft(path))


def _is_draft(path: Path) -> bool:
    """A folder that is still empty is no checkpoint, and so no damaged one."""
    with contextlib.suppress(OSError):
        return path.suffix in _DRAFT_SUFFIXES or not os.listdir(path)
    return False


# Folders of other tools' checkpoints: which file is the newest, the best, or a given epoch's.

SUFFIXES = (".pth.tar", ".pth", ".pt", ".safetensors", ".ckpt")

_SUBFOLDERS = ("checkpoints", "checkpoint")  # RITM's and Open3D-ML's
_ALWAYS_NEWEST = ("last_checkpoint", "checkpoint", "last")
_EPOCH_NAME = re.compile(r"(?:.*(?:_ep|epoch[-_=]?|ckpt_|periodic-))?([0-9]+)")


def files_in(folder: Path) -> list[Path]:
    for place in (*(folder / name for name in _SUBFOLDERS), folder):
        try:
            names = [name for name in os.listdir(place) if not name.startswith(".")]
        except OSError:
            continue
        if files := [place / n for n in names if n.endswith(SUFFIXES) and (place / n).is_file()]:
            return sorted(files)
    return []


def _bare_name(path: Path) -> str:
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), path.suffix)
    return path.name.removesuffix(suffix)


def epoch_of(path: Path) -> int | None:
    """The number in a file's name, as its own tool counts."""
    match = _EPOCH_NAME.fullmatch(_bare_name(path))
    return int(match[1]) if match else None


def choose_files(folder: Path, name: str | None, epoch: int | None) -> list[Path]:
    """The file that is asked for, and then those to fall back on if it is damaged."""
    files = files_in(folder)
    if epoch is not None:
        found, wanted = [f for f in files if epoch_of(f) == epoch], f"of epoch {epoch}."
    elif name is not None and name != LATEST:
        readings = [
            [file for file in files if name in (file.name, _bare_name(file))],
            [file for file in files if file.name.startswith(name)],
            [file for file in files if name in re.split(r"[-_.]", file.name)],
        ]
        found = next(filter(None, readings), [])
        wanted = f"named {name!r}.{suggestion(name, map(_bare_name, files))}"
    else:
        return _newest_first(folder, files)
    if not found:
        raise CheckpointError(f"{folder} has no checkpoint {wanted} There are: {_names(files)}.")
    return _only(folder, found)


def _newest_first(folder: Path, files: list[Path]) -> list[Path]:
    """By name and never by date, which copying changes."""
    rolling = [file for file in files if _bare_name(file) in _ALWAYS_NEWEST]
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
