"""Keeps the state at the end of each loop that another follows.

A resumed script runs the code between its finished loops again. That code has to see the state that
it saw the first time, or it would write the third fold's weights into the first fold's file.
"""

import contextlib
import os
import shutil
from pathlib import Path

from onward.config.units import format_size
from onward.loop.attempt import Attempt
from onward.runs import durable
from onward.runs.paths import INCOMING, step_name
from onward.store.checkpoints import Damaged, verify
from onward.store.snapshots import SnapshotFiles

_SHARE_OF_DISK = 0.2  # of what would be free without them
_CONSEQUENCE = "so on a resume the code after that loop sees a later state"


class LoopEnds:
    """`loops/N/` is a checkpoint of the end of loop N, or is empty if that loop changed nothing."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._paths = attempt, attempt.folder.pinned
        self._has_warned = False

    def keep(self, number: int, is_empty: bool) -> None:
        """Keep the newest checkpoint as the end of a loop. Its files are linked, not copied."""
        if not self._attempt.group.is_rank_zero:
            return
        source = self._paths.checkpoints / step_name(self._attempt.position.step)
        target, draft = self._folder(number), self._paths.loops / INCOMING
        try:
            for folder in (target, draft):
                shutil.rmtree(folder, ignore_errors=True)
            draft.mkdir(parents=True)
            if not is_empty:
                self._check_room(source)
                for file in source.iterdir():
                    _link(file, draft / file.name)
            durable.sync(draft)
            durable.rename(draft, target)
        except OSError as error:
            self._warn(
                f"the end of loop {number} cannot be kept ({error.strerror}), {_CONSEQUENCE}"
            )

    def is_empty(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            folder = self._folder(number)
            return not os.listdir(folder) and not durable.is_arriving(folder)
        return False

    def find(self, number: int) -> SnapshotFiles | None:
        """Return the files of a loop's end, if it was kept and is sound."""
        folder = self._folder(number)
        if not folder.is_dir():
            return None
        try:
            manifest = verify(folder)
        except Damaged as damage:
            self._warn(f"{folder.resolve()} is damaged ({damage}), {_CONSEQUENCE}")
            return None
        files = {name: folder / name for name in manifest.files}
        return SnapshotFiles(files, False, manifest.step, manifest.time)

    def _folder(self, number: int) -> Path:
        return self._paths.loops / str(number)

    def _check_room(self, source: Path) -> None:
        size = sum(file.stat().st_size for file in source.iterdir())
        taken = size * len(os.listdir(self._paths.loops))
        if taken > _SHARE_OF_DISK * (shutil.disk_usage(source).free + taken):
            raise OSError(0, f"the ends of the loops would take {format_size(taken)} of the disk")

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._attempt.say(text)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)
        durable.sync(target)
