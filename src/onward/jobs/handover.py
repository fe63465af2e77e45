"""Chooses which of a program's own checkpoints its next attempt is handed."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onward.errors import CheckpointError
from onward.format import Event
from onward.store.checkpoints import file_checksum
from onward.store.foreign.folders import is_counted, number_of
from onward.store.foreign.integrity import damage_of
from onward.store.foreign.peek import counters_in
from onward.supervisor.failures import Failure, FailureKind
from onward.supervisor.supervisor import Supervisor

# The failures that say nothing against the checkpoint that the program was given.
_BLAMELESS = (FailureKind.KILLED, FailureKind.HANG, FailureKind.MACHINE_LOST)
_CRASHES_TO_GIVE_WAY = 2

# A checkpoint as it is now: one that was written again under its name is another.
_Version = tuple[Path, tuple[tuple[int, int], ...]]


class Inspector:
    """Judges each version of a file once, and names the damaged ones."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._damage: dict[_Version, str | None] = {}

    def is_sound(self, path: Path) -> bool:
        """Return whether the file is whole. Damage is announced and journalled once."""
        version = _version(path)
        if version not in self._damage:
            self._damage[version] = damage = damage_of(path)
            if damage:
                self._supervisor.say(f"passing over the checkpoint {path}: {damage}")
                self._supervisor.log_event(Event.PASSED_OVER, file=str(path), cause=damage)
        return not self._damage[version]

    def sound(self, paths: Iterable[Path]) -> Iterator[Path]:
        """Yield the sound ones, reading each only when it is asked for."""
        return filter(self.is_sound, paths)


class Handover:
    """Hands over the newest sound checkpoint, unless the program keeps crashing with it.

    It counts the crashes since a checkpoint was first handed over; kills and hangs do not count. At
    the second it gives that checkpoint up for the one before, and from then on only a checkpoint
    beyond the given-up one is progress.
    """

    def __init__(self, supervisor: Supervisor, inspector: Inspector | None = None) -> None:
        self._supervisor = supervisor
        self._inspector = inspector or Inspector(supervisor)
        self._handed: _Version | None = None
        self._crashes = 0  # since the handed checkpoint came to be the one to hand
        self._given_up: set[_Version] = set()
        self._doubted_up_to: tuple[int, ...] | None = None
        self._progress: object = None

    @property
    def has_given_way(self) -> bool:
        """Tell whether a checkpoint has been given up for an older one."""
        return bool(self._given_up)

    def choose(self, candidates: Sequence[Path], failure: Failure | None) -> Path | None:
        """Return the checkpoint for the next attempt, or None if nothing is saved yet.

        `candidates` come newest first. `failure` is how the attempt before has ended.
        """
        usable = self._usable(candidates)
        chosen = next(usable, None)
        if not chosen:
            if candidates:
                raise none_is_sound(candidates)
            return None
        is_same = _version(chosen) == self._handed
        crashed = failure is not None and failure.kind not in _BLAMELESS
        if not is_same:
            self._crashes = 0
        if crashed:
            self._crashes += 1
        # The last try of the budget goes to the checkpoint before.
        enough = min(_CRASHES_TO_GIVE_WAY, self._supervisor.folder.settings.max_restarts)
        if is_same and crashed and self._crashes >= enough and (older := next(usable, None)):
            self._give_up(chosen)
            chosen = older
        self._handed = _version(chosen)
        return chosen

    def _usable(self, candidates: Sequence[Path]) -> Iterator[Path]:
        return self._inspector.sound(p for p in candidates if _version(p) not in self._given_up)

    def _give_up(self, path: Path) -> None:
        self._given_up.add(_version(path))
        self._doubted_up_to = max(self._doubted_up_to or (), number_of(path))
        self._supervisor.say(f"the program keeps crashing with {path}; trying the one before")
        self._supervisor.log_event(
            Event.PASSED_OVER, file=str(path), cause="the program keeps crashing with it"
        )

    def progress(self, candidates: Sequence[Path]) -> object:
        """Return a value that changes when the program has saved something further on.

        Writing a checkpoint again is no progress, even with other weights, or a bug that follows it
        would be restarted for ever.
        """
        newest = next(self._usable(candidates), None)
        if newest and (self._doubted_up_to is None or number_of(newest) > self._doubted_up_to):
            is_series = is_counted(newest) or len(set(map(number_of, candidates)) - {()}) > 1
            within = counters_in(newest) or (None if is_series else fingerprint(newest))
            self._progress = number_of(newest), within
        return self._progress


def none_is_sound(candidates: Sequence[Path]) -> CheckpointError:
    """Make the error for checkpoints, newest first, that are all damaged."""
    others = f", nor is any of the {len(candidates) - 1} before it" if candidates[1:] else ""
    return CheckpointError(
        f"The checkpoint {candidates[0]} is not sound{others}. "
        "Put back a sound one, or move them away to train from the beginning."
    )


def fingerprint(path: Path) -> object:
    """Identify a checkpoint by its content.

    Its date would not do: a program that saves as it crashes gives the same state a new one.
    """
    with contextlib.suppress(OSError):
        return [file_checksum(file) for file in _files(path)]
    return None


def _files(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _version(path: Path) -> _Version:
    try:
        stats = [file.stat() for file in _files(path)]
    except OSError:
        stats = []
    return path, tuple((stat.st_size, stat.st_mtime_ns) for stat in stats)
