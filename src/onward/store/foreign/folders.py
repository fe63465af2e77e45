"""Finds other tools' checkpoints in a folder: the newest, the best, or a given epoch's."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.runs.find import LATEST
from onward.store.foreign.peek import counters_in

_STEP = re.compile(r"(?<![a-z])(?:steps?|iter|iteration|updates?)[-_=]?([0-9]+)")
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=]?([0-9]+)")
_COUNTED = re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?([0-9]+)$")
# A score, such as `loss=0.25`, and Lightning's `-v1` for a name that was taken, say nothing of age.
_NO_COUNT = re.compile(r"[0-9]+\.[0-9]+(?:e-?[0-9]+)?|-v[0-9]+$")
# In `resnet50_best.pt`, the number is the model's.
_ROLE = re.compile(r"(?<![a-z])(?:best|last|latest|final)(?![a-z])")
_DRAFT_SUFFIXES = {".tmp", ".temp", ".part", ".partial", ".lock"}

SUFFIXES = (".pth.tar", ".pth", ".pt", ".safetensors", ".ckpt")
_SUBFOLDERS = ("checkpoints", "checkpoint")  # RITM's and Open3D-ML's
# RITM, XLM and Lightning write a file of this name again at every save.
_ROLLING_NAMES = ("last_checkpoint", "checkpoint", "last")
# Files that are dated this many seconds apart, or fewer, may be of the same save.
_SAME_SAVE = 60.0
_EPOCH_NAME = re.compile(r"(?:.*(?:_ep|epoch[-_=]?|ckpt_|periodic-))?([0-9]+)")


def number_of(path: Path) -> tuple[int, ...]:
    """Return how far a checkpoint has got by its name, or () if the name does not say."""
    name = _stem(path)
    # The step counts on through the epochs in some programs, and starts again in others.
    labelled = _EPOCH.findall(name)[:1] + _STEP.findall(name)[:1]
    if _ROLE.search(name):
        others = _COUNTED.findall(name)
    else:
        others = re.findall(r"[0-9]+", _NO_COUNT.sub("", name))
    return tuple(map(int, labelled or others or _COUNTED.findall(path.parent.name.lower())))


def is_counted(path: Path) -> bool:
    """Tell whether the name itself shows that its number rises, as `gpt2.pt` does not."""
    return any(label.search(_stem(path)) for label in (_EPOCH, _STEP, _COUNTED))


def _stem(path: Path) -> str:
    return re.sub(r"(\.[a-z][a-z0-9]*)+$", "", path.name.lower())


def by_number(paths: Iterable[Path]) -> list[Path]:
    """Sort by number, highest first, and then by date. Names without a number come last."""
    ranked = []
    for path in paths:
        with contextlib.suppress(OSError):  # The program may have pruned it meanwhile.
            ranked.append((number_of(path), path.stat().st_mtime_ns, path))
    return [path for *_, path in sorted(ranked, reverse=True)]


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """Sort checkpoints by how far they have got, for `--checkpoints` and `onward.load` alike.

    The numbers in the names decide. A rolling file such as `last.ckpt` has none, and goes first
    unless it has fallen behind the highest of the others.
    """
    ordered = by_number(paths)
    highest = next((path for path in ordered if not _is_rolling(path)), None)
    if highest is None:
        return ordered
    ahead = [path for path in ordered if _is_rolling(path) and _has_kept_up(path, highest)]
    return ahead + [path for path in ordered if path not in ahead]


def _is_rolling(path: Path) -> bool:
    is_named_so = path.name.endswith(SUFFIXES) and _bare_name(path) in _ROLLING_NAMES
    return is_named_so and not number_of(path)  # In `checkpoint-500/` it is written only once.


def _has_kept_up(rolling: Path, other: Path) -> bool:
    """Compare the counters inside two files, or else their dates, which copying changes."""
    mine, theirs = counters_in(rolling), counters_in(other)
    if shared := [key for key in mine if key in theirs]:
        return [mine[key] for key in shared] >= [theirs[key] for key in shared]
    try:
        stat = rolling.stat()
        return stat.st_size > 0 and stat.st_mtime >= other.stat().st_mtime - _SAME_SAVE
    except OSError:  # The program has pruned one of them meanwhile.
        return rolling.exists()


def matching(pattern: str, folder: Path) -> list[Path]:
    """Return the checkpoints that a glob finds from a folder, newest first."""
    names = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
    paths = (folder / name for name in names)
    return newest_first(path for path in paths if not _is_draft(path))


def _is_draft(path: Path) -> bool:
    """Tell a temporary file or a folder that is still empty from a checkpoint."""
    with contextlib.suppress(OSError):
        return path.suffix in _DRAFT_SUFFIXES or not os.listdir(path)
    return False


def files_in(folder: Path) -> list[Path]:
    """List the checkpoint files in a folder's usual subfolder for them, or else in itself."""
    for candidate in (*(folder / name for name in _SUBFOLDERS), folder):
        try:
            names = [name for name in os.listdir(candidate) if not name.startswith(".")]
        except OSError:
            continue
        if files := [
            candidate / n for n in names if n.endswith(SUFFIXES) and (candidate / n).is_file()
        ]:
            return sorted(files)
    return []


def _bare_name(path: Path) -> str:
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), path.suffix)
    return path.name.removesuffix(suffix)


def epoch_of(path: Path) -> int | None:
    """Return the epoch in a file's name, as its own tool counts."""
    match = _EPOCH_NAME.fullmatch(_bare_name(path))
    return int(match[1]) if match else None


def choose_files(folder: Path, name: str | None, epoch: int | None) -> list[Path]:
    """Return the file that is asked for, and then those to fall back on if it is damaged."""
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
        return _choose_newest(folder, files)
    if not found:
        raise CheckpointError(f"{folder} has no checkpoint {wanted} There are: {_names(files)}.")
    return _only(folder, found)


def _choose_newest(folder: Path, files: list[Path]) -> list[Path]:
    """Sort the files whose names show them to be a series, and refuse to guess among others.

    Nobody has chosen these files with a pattern, so a number may be a model's or a shard's.
    """
    rolling = _only(folder, [file for file in files if _bare_name(file) in _ROLLING_NAMES])
    series = [file for file in files if epoch_of(file) is not None]
    series = series or [file for file in files if is_counted(file)]
    ordered = newest_first(rolling + series)
    if not ordered:
        return _only(folder, files)
    if ordered[0] in series:
        _only(folder, [file for file in series if number_of(file) == number_of(ordered[0])])
        if rolling:
            announce(f"{rolling[0]} is empty or out of date, so {ordered[0].name} is the newest.")
    return ordered


def _only(folder: Path, files: list[Path]) -> list[Path]:
    if len(files) > 1:
        raise UsageError(f"Several files in {folder} fit. Name one of them: {_names(files)}.")
    return files


def _names(files: list[Path]) -> str:
    return ", ".join(file.name for file in sorted(files, key=lambda f: (epoch_of(f) or 0, f)))
