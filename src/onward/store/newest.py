"""Puts other programs' checkpoints in order, by the numbers in their names."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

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
