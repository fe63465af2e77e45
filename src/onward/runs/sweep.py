"""Gives each run of a script that makes several its own folder, and finds it again.

The runs of one command are a sweep. The first run's `sweep.json` lists the others, and each of
theirs leads back to the first. A lone run that is no trial has no such file.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onward.format import SWEEP
from onward.runs import durable
from onward.runs.folder import RunFolder
from onward.runs.handle import FolderHandle
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths


@dataclass(frozen=True)
class Place:
    """Tells a run from the others of its sweep, alike in every launch."""

    trial: str = ""  # a job of Hydra's or a trial of Optuna's, with the values that make it one
    number: int = 0  # how many runs the script has started before, in that trial or in none
    # What else the run was started with. A change is reported, and the run goes on.
    parameters: dict[str, str] = field(default_factory=dict, compare=False)
    clock: dict[str, str] = field(default_factory=dict, compare=False)  # Hydra's `${now:...}`


@dataclass(frozen=True)
class Membership:
    """Holds the content of `sweep.json`. Its paths are relative to the run's folder."""

    trial: str = ""
    number: int = 0
    parameters: dict[str, str] = field(default_factory=dict)
    clock: dict[str, str] = field(default_factory=dict)
    first: str = os.curdir
    others: list[tuple[str, int, str]] = field(default_factory=list)  # trial, number and path


def read_membership(folder: Path) -> Membership | None:
    """Return a run's place in its sweep, or None if it has none or the file is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        found = Membership(**SWEEP.load(json.loads(RunPaths(folder).sweep.read_bytes())))
        others = [(str(trial), int(number), str(path)) for trial, number, path in found.others]
        parameters, clock = dict(found.parameters), dict(found.clock)
        return Membership(found.trial, found.number, parameters, clock, str(found.first), others)
    return None


def first_run(folder: Path) -> Path:
    """Return the first run of the sweep that this one belongs to, or else the run itself."""
    first = _follow(folder, (read_membership(folder) or Membership()).first)
    others = (read_membership(first) or Membership()).others
    return first if any(_follow(first, path) == folder.resolve() for *_, path in others) else folder


class Sweep:
    """Chooses the folders for the runs of one launch. Whoever holds the folders has one.

    For each run, `folder_for` comes before the folder is opened and `enter` after that. A folder
    that holds another trial's run is never chosen.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._first: FolderHandle | None = None
        self._place = Place()  # of the first run
        self._first_dir: object = None  # the `dir` that the script gave for it
        self._others: dict[Place, str] = {}

    @property
    def first(self) -> Path | None:
        """The first run's folder, once that is known."""
        return self._first.path if self._first else None

    def folder_for(self, place: Place, launch: Launch, keywords: Mapping[str, Any]) -> Path:
        """Return the folder that this run had before, or else make one."""
        if self.first is None:
            folder = launch.make_folder(keywords)
            if self.is_free(folder, place, "dir" in launch.given({})):
                return folder
        elif place == self._place and self.first.is_dir():
            return self.first
        elif place in self._others and (known := _follow(self.first, self._others[place])).is_dir():
            return known
        elif keywords.get("dir", self._first_dir) != self._first_dir:
            folder = launch.with_flags({"dir": keywords["dir"]}).make_folder(keywords)
            used = [_follow(self.first, path) for path in (os.curdir, *self._others.values())]
            if folder.resolve() not in used and self.is_free(folder, place, False):
                return folder
        elif place in self._others:
            self._say(f"{_follow(self.first, self._others[place])} is gone, so it begins again")
        return launch.make_numbered_folder(keywords)

    def is_free(self, folder: Path, place: Place, is_flag: bool) -> bool:
        """Tell whether a run may have this folder, and say why if not.

        A flag names the folder of the script's first run; the script may name one for any.
        """
        found = read_membership(folder)
        if not found or (found.trial == place.trial and not (is_flag and found.number)):
            return True
        self._say(
            f"{folder} holds {_described(found)}, so {_described(place)} gets a new folder. "
            f"To go on with the old one: onward resume {folder}"
        )
        return False

    def enter(self, place: Place, folder: RunFolder, keywords: Mapping[str, Any]) -> None:
        """Record that the run has this folder, and report parameters that have changed."""
        root = folder.paths.root
        before = read_membership(root)
        if self._first is None:
            self._first, self._place = FolderHandle(root), place
            self._first_dir = keywords.get("dir")
            self._others = {Place(t, n): path for t, n, path in (before.others if before else ())}
        if before:
            old, new = before.parameters, place.parameters
            names = [name for name in old | new if old.get(name) != new.get(name)]
            folder.report_changes([(name, old.get(name), new.get(name)) for name in names])
        first = self._first.path
        if place != self._place:
            self._others[place] = os.path.relpath(root.resolve(), first.resolve())
            back = os.path.relpath(first.resolve(), root.resolve())
            self._write(folder.pinned, replace(_membership(place), first=back))
        if self._others or place.trial or place.clock or before:
            others = [(each.trial, each.number, path) for each, path in self._others.items()]
            self._write(self._first.pinned, replace(_membership(self._place), others=others))

    def _write(self, paths: RunPaths, membership: Membership) -> None:
        try:
            if membership != read_membership(paths.root):
                durable.replace_file(paths.sweep, json.dumps(SWEEP.dump(membership)).encode())
        except OSError as error:
            self._say(
                f"cannot write {paths.sweep.resolve()}: {error.strerror}. "
                "A resume may begin this run again in a new folder."
            )


def _membership(place: Place) -> Membership:
    return Membership(place.trial, place.number, place.parameters, place.clock)


def _described(place: Place | Membership) -> str:
    return place.trial or f"the script's run number {place.number + 1}"


def _follow(folder: Path, path: str) -> Path:
    return (folder.resolve() / path).resolve()
