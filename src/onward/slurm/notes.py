"""Keeps notes on a job's launches, so that each finds its run folder after a requeue.

A requeued job runs its batch script from the top, perhaps on other machines. Each launch finds the
note that it wrote in the turn before, and there its run folder.
"""

import contextlib
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from onward.errors import UsageError
from onward.runs import durable
from onward.slurm.commands import Allocation

FOLDER = ".onward-jobs"
_CLOCK_SLACK = 600.0  # between Slurm's controller and the file server
# A batch script may well work these out anew in each turn.
_PLACEMENT = re.compile(r"--(host|port|node[-_]rank|gpus|master[-_](addr|port))(=.*)?")


@dataclass(frozen=True)
class LaunchNote:
    """What one launch leaves for its next turn. The fields are the keys of a JSON file."""

    command: list[str]
    marks: list[int]  # of its environment, which may be all that tells two launches apart
    turn: int  # the latest in which it was launched
    options: dict[str, Any]  # of its `Command` as it is stored, in its first turn
    folder: str | None = None
    is_finished: bool = False
    idle_turns: int = 0
    faulty_turns: int = 0


def identity(arguments: Sequence[str], cwd: str, task: int) -> list[str]:
    """Return what stays the same about a launch from turn to turn."""
    kept, words = [cwd, str(task)], iter(arguments)
    for word in words:
        if not _PLACEMENT.fullmatch(word):
            kept.append(word)
        elif "=" not in word:
            next(words, None)
    return kept


def environment_hashes(variables: Mapping[str, str]) -> list[int]:
    """Hash each variable: too short to give away a secret, long enough to tell values apart."""
    return [
        zlib.crc32(os.fsencode(f"{name}={value}")) >> 8
        for name, value in variables.items()
        if not name.startswith(("SLURM", "SRUN"))
    ]


def candidates(notes: Mapping[int, LaunchNote], new: LaunchNote) -> list[int]:
    """Return the notes of earlier turns that may be this launch's, the likeliest first."""
    same = [n for n, note in notes.items() if note.command == new.command and note.turn < new.turn]
    return sorted(same, key=lambda n: (len(set(notes[n].marks) ^ set(new.marks)), n))


class LaunchNotes:
    """The notes of one job, of which this launch claims one as `own`.

    A claim is a file that only one launch can create, as locks do not work everywhere.
    """

    def __init__(self, allocation: Allocation, new: LaunchNote, began: float | None) -> None:
        self._turn = allocation.turn
        places = [allocation.submitted_from, os.getcwd(), os.path.expanduser("~")]
        place = next((each for each in places if os.access(each, os.W_OK)), places[-1])
        name = quote(f"{allocation.cluster}-{allocation.job}", safe="")
        self._folder = Path(place, FOLDER, name)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder.with_name(".gitignore").write_text("*\n")
            if began and not self._turn:
                self._forget(before=began - _CLOCK_SLACK)
            self._number, self.own = self._take(new)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self._folder}: {error.strerror}. A requeued job finds its runs "
                "there. Submit the job from a folder that its machines can write to."
            ) from None
        self.update(turn=new.turn, marks=new.marks)

    def _forget(self, before: float) -> None:
        """Delete the notes of an older job with this number, which Slurm may use again."""
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < before:
                    path.unlink()

    def _take(self, new: LaunchNote) -> tuple[int, LaunchNote]:
        """Claim the likeliest note of an earlier turn, or else a number for the new one."""
        notes = dict(self._read())
        for number in candidates(notes, new):
            if self._claim(f"{number}.turn-{self._turn}"):
                return number, notes[number]
        number = next(n for n in itertools.count() if self._claim(f"{n}.taken"))
        return number, new

    def _claim(self, name: str) -> bool:
        try:
            (self._folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _read(self) -> Iterator[tuple[int, LaunchNote]]:
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                yield int(path.stem), LaunchNote(**json.loads(path.read_bytes()))

    def others(self) -> list[LaunchNote]:
        return [note for number, note in self._read() if number != self._number]

    def update(self, **fields: Any) -> None:
        """Change fields of this launch's note, on disk too."""
        note = replace(self.own, **fields)
        with contextlib.suppress(OSError):  # A full disk must not end the run.
            content = json.dumps(asdict(note)).encode()
            durable.replace_file(self._folder / f"{self._number}.json", content)
        self.own = note

    def claim_requeue(self) -> bool:
        """Return True to one launch in each turn, which is to requeue the job."""
        try:
            return self._claim(f"requeue.turn-{self._turn}")
        except OSError:
            return True  # Slurm itself refuses to requeue a job that is pending.
