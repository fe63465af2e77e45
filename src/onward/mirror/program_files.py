"""Finds a program's or a trainer's own checkpoints for the mirror, and copies them when whole."""

import contextlib
import fnmatch
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from onward.format import JobOption
from onward.mirror.index import Files
from onward.runs.folder import RunFolder
from onward.runs.record import Command
from onward.store.foreign.folders import matching
from onward.store.foreign.integrity import damage_of

# A folder is written file by file, so it counts as whole only after so many seconds without one.
_QUIET = 2.0
# What Lightning, Keras and Transformers call theirs. The bucket can have no other file written.
_TRAINERS = re.compile(r"/.*(\.ckpt|\.keras|\.h5|/checkpoint-[0-9]+)")

# The size and date of each file of a checkpoint. One that is written again has another.
Stamp = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class ProgramFiles:
    """Stands for what `--checkpoints` matches. A match is named as the pattern spells it."""

    pattern: str
    cwd: Path

    @classmethod
    def of(cls, command: Command) -> "ProgramFiles | None":
        pattern = command.options.get(JobOption.CHECKPOINTS)
        if not pattern:
            return None
        return cls(os.path.normpath(os.path.expanduser(pattern)), Path(command.cwd))

    def names(self) -> list[str]:
        """List the matches, newest first."""
        found = matching(self.pattern, self.cwd)
        is_absolute = os.path.isabs(self.pattern)
        return [str(path if is_absolute else path.relative_to(self.cwd)) for path in found]

    def covers(self, name: str) -> bool:
        """Tell whether the pattern would match this name, so that a fetch may write there."""
        parts, wanted = PurePosixPath(name).parts, PurePosixPath(self.pattern).parts
        return (
            fnmatch.fnmatchcase(name, self.pattern.replace("**/", "*"))
            and parts.count("..") == wanted.count("..")
            and os.path.isabs(name) == os.path.isabs(self.pattern)
            and ("**" in wanted or len(parts) == len(wanted))
        )


def trainers_files(folder: RunFolder) -> list[str]:
    """List the checkpoints outside the run folder that a script's trainer may read again."""
    named = {path for paths in [*folder.journal.own_checkpoints.values()] for path in paths}
    root = folder.paths.root.resolve()
    outside = (path for path in named if not Path(path).resolve().is_relative_to(root))
    return sorted(filter(is_trainers, outside))


def is_trainers(name: str) -> bool:
    """Tell whether a path is one that a trainer gives its checkpoints."""
    return bool(_TRAINERS.fullmatch(name))


def stamp_of(path: Path) -> Stamp:
    """Return a checkpoint's stamp, which is empty if it is gone or going."""
    with contextlib.suppress(OSError):
        files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
        stats = {file.relative_to(path).as_posix(): file.stat() for file in files}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    return {}


def stored_stamp(files: Files) -> Stamp:
    return {name: (file.size, file.modified) for name, file in files.items()}


def is_being_written(path: Path, stamp: Stamp) -> bool:
    """Tell whether the program, which descends from this process, may not be done with it."""
    newest = max(modified for _, modified in stamp.values()) / 1e9
    if path.is_dir() and abs(time.time() - newest) < _QUIET:
        return True
    real = path.resolve()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            for file in process.open_files():
                if file.mode != "r" and Path(file.path).is_relative_to(real):
                    return True
    return False


def copy_if_whole(path: Path, stamp: Stamp, target: Path) -> bool:
    """Copy a checkpoint, and tell whether the copy is sound and of this one stamp.

    A program may write its file again, in place, long before a slow upload is through.
    """
    try:
        for name in stamp:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path / name, target / name)
    except FileNotFoundError:
        return False
    return stamp_of(path) == stamp and not damage_of(target)
