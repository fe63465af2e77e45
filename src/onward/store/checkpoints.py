"""Writes, verifies and prunes the checkpoints in a run's `checkpoints/` folder.

A checkpoint is a folder of state files with a manifest, which gives each file's size and checksum.
It is written under a temporary name, and appears and disappears by one rename, so a kill at any
moment leaves it whole or absent.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from onward.config.units import format_size
from onward.errors import CheckpointError, UsageError
from onward.format import FORMAT, MANIFEST_FIELDS, Best, Event, FileEntry, Fixed, Header
from onward.runs import durable, paths
from onward.runs.paths import MANIFEST
from onward.runs.places import unwritable
from onward.store.slots import Snapshot
from onward.store.writer import WriterProcess, write_file

if TYPE_CHECKING:  # The commands that only read checkpoints need not import it.
    from onward.runs.folder import RunFolder

StateFiles = Mapping[str, memoryview]  # the content of a snapshot's files, by name

_READ_CHUNK = 1 << 20
_TRIAL = bytes(range(256)) * 16
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0  # seconds until a refused save is tried again


# Manifests


class Damaged(CheckpointError):
    """A checkpoint is not what was written. The message says how it differs."""


@dataclass(frozen=True)
class Manifest:
    """Holds the content of `manifest.json`. `format.MANIFEST_FIELDS` gives each key."""

    step: int
    epoch: int
    epoch_ended: bool  # whether it was taken between two epochs
    name: str | None
    time: float
    metrics: dict[str, Any]
    files: dict[str, dict[str, Any]]  # by file name, each with the keys of `FileEntry`
    fixed: dict[str, Any] = field(default_factory=dict)  # as in `run.json`; not in format 1

    def render(self) -> bytes:
        """Return the content of `manifest.json`, in today's format."""
        return _render(FORMAT, MANIFEST_FIELDS.dump(self))


def _without_own_format(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the format under which the run was begun, if that is the manifest's own."""
    return {key: value for key, value in fixed.items() if (key, value) != (Fixed.FORMAT, FORMAT)}


def _checksum(version: object, stored: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps({Header.FORMAT: version, **stored}).encode())


def _render(version: object, stored: dict[str, Any]) -> bytes:
    whole = {Header.FORMAT: version, **stored, Header.CHECKSUM: _checksum(version, stored)}
    return json.dumps(whole, indent=2).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest, and check it against its own checksum.

    Raise `Damaged` if it is not as written. A later format raises a plain `CheckpointError`, so
    that such a checkpoint is never set aside.
    """
    try:
        content = (folder / MANIFEST).read_bytes()
        stored = dict(json.loads(content))
        checksum, version = stored.pop(Header.CHECKSUM, None), stored.pop(Header.FORMAT)
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except OSError as error:
        raise Damaged(f"{MANIFEST} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged(f"{MANIFEST} is cut short or is no manifest") from None
    known_formats = range(1, FORMAT + 1)
    is_later = isinstance(version, int) and version > FORMAT
    # If the checksum fits with a known format's number, then the number itself is the damage.
    if is_later and all(_checksum(known, stored) != checksum for known in known_formats):
        raise CheckpointError(
            f"{folder.resolve()} has format {version}, and this Onward reads up to {FORMAT}. "
            "Upgrade Onward."
        )
    if version not in known_formats or content != _render(version, stored):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    try:
        manifest = Manifest(**MANIFEST_FIELDS.load(stored))
        plain_names = all(Path(name).name == name for name in manifest.files)
    except (TypeError, KeyError):
        plain_names = False
    if not plain_names:
        raise Damaged(f"{MANIFEST} is no manifest of Onward's")
    return manifest


def verify(folder: Path) -> Manifest:
    """Read a whole checkpoint, and raise `Damaged` if it differs from its manifest."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        try:
            size = (folder / name).stat().st_size
            if size != expected[FileEntry.SIZE]:
                raise Damaged(f"{name} has {size:,} bytes instead of {expected[FileEntry.SIZE]:,}")
            if file_checksum(folder / name) != expected[FileEntry.CHECKSUM]:
                raise Damaged(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None
    return manifest


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_READ_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


# The `checkpoints/` folder


def check_name(name: object) -> None:
    """Refuse a name that is no plain folder name, or that Onward gives a meaning of its own."""
    plain = isinstance(name, str) and re.fullmatch(r"\w[\w .+=@,-]{0,99}", name)
    if not plain or paths.step_of(str(name)) is not None or str(name).startswith(paths.DAMAGED):
        raise UsageError(
            f"A checkpoint cannot be named {name!r}. Use up to 100 letters, digits, dots and "
            f"dashes, other than step-NUMBER or {paths.DAMAGED}ANYTHING."
        )


class Checkpoints:
    """Lists, commits and prunes the checkpoints in one folder.

    A subfolder's name tells its state:

    - `.incoming-N` is a draft, which `commit` renames.
    - `step-N` is a checkpoint that a run can go on from. Any other plain name is a named one.
    - `.replaced-NAME` has made way for a new checkpoint of that name, and comes back if none came.
    - `.pruned-NAME` is being deleted.
    - `damaged-NAME` failed its checksums, and is kept for the user to look at.

    After a kill, `tidy` resolves those that begin with a dot. On a mount that cannot rename a
    folder, `durable.rename` moves its files, and neither folder counts until that is done.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def by_step(self) -> list[Path]:
        """List the checkpoints that a run can go on from, newest first, sound or not."""
        found = [
            (step, path)
            for path in self._folders()
            if (step := paths.step_of(path.name)) is not None
        ]
        return [path for _, path in sorted(found, reverse=True)]

    def named(self) -> list[Path]:
        """List the named checkpoints, such as `best`."""
        return sorted(
            path
            for path in self._folders()
            if paths.step_of(path.name) is None
            and not path.name.startswith((".", paths.DAMAGED))
            and (path / MANIFEST).exists()
        )

    def _folders(self) -> Iterator[Path]:
        if self.folder.is_dir():
            entries = list(self.folder.iterdir())
            moves = durable.unfinished_moves(entries)
            halves = {*moves, *moves.values()}
            yield from (path for path in entries if path.is_dir() and path not in halves)

    def newest_sound(self, warn: Callable[[Path, str], None]) -> tuple[Path, Manifest] | None:
        """Find the checkpoint to go on from, and set aside the damaged ones that are newer."""
        damaged: dict[Path, str] = {}
        for path in self.by_step():
            try:
                manifest = verify(path)
            except Damaged as damage:
                damaged[path] = str(damage)
                continue
            for bad, reason in damaged.items():
                warn(bad, f"{reason}; set aside as {self._set_aside(bad).name}")
            return path, manifest
        if damaged:
            found = "".join(f"\n  {path.name}: {reason}" for path, reason in damaged.items())
            raise CheckpointError(
                f"No checkpoint in {self.folder.resolve()} is sound:{found}\n"
                "Put back a copy of one, or start over in a new --dir."
            )
        return None

    def draft(self) -> Path:
        """Make an empty folder for a checkpoint's files, to be passed to `commit`."""
        self.folder.mkdir(exist_ok=True)
        number = 0
        while True:
            draft = self.folder / f"{paths.INCOMING}{number}"
            try:
                draft.mkdir()
            except FileExistsError:
                number += 1
            else:
                return draft

    def commit(self, draft: Path, manifest: Manifest) -> Path:
        """Add the manifest to a draft whose files are on disk, and give it its final name."""
        durable.write_new(draft / MANIFEST, [manifest.render()])
        durable.sync(draft)
        target = self.folder / (manifest.name or paths.step_name(manifest.step))
        replaced = target.with_name(paths.REPLACED + target.name)
        if target.exists():
            durable.rename(target, replaced, wait=False)
        try:
            durable.rename(draft, target)
        finally:
            self._finish_replacing(replaced)
        return target

    def prune(self, keep: int) -> None:
        """Remove all but the newest checkpoints and the one at the step of the best weights."""
        spared = None
        with contextlib.suppress(CheckpointError):
            spared = read_manifest(self.folder / paths.BEST).step
        ours = [path for path in self.by_step() if _has_manifest(path)]
        for path in ours[keep:]:
            if paths.step_of(path.name) != spared:
                pruned = path.with_name(paths.PRUNED + path.name)
                self._remove(durable.rename(path, pruned, wait=False), path.name)

    def tidy(self) -> None:
        """Finish whatever a kill cut short."""
        for target, source in durable.unfinished_moves(list(self.folder.iterdir())).items():
            durable.move_folder(source, target)
        for path in list(self._folders()):
            if path.name.startswith(paths.INCOMING):
                shutil.rmtree(path)
            elif path.name.startswith(paths.REPLACED):
                self._finish_replacing(path)
            elif path.name.startswith(paths.PRUNED):
                self._remove(path, path.name.removeprefix(paths.PRUNED))

    def _finish_replacing(self, replaced: Path) -> None:
        target = replaced.with_name(replaced.name.removeprefix(paths.REPLACED))
        if durable.is_arriving(target):
            return
        if replaced.exists() and target.exists():
            self._remove(replaced, target.name)
        elif replaced.exists():
            durable.rename(replaced, target)

    def _remove(self, folder: Path, name: str) -> None:
        """Delete a checkpoint's own files. Whatever else someone put there stays."""
        with contextlib.suppress(CheckpointError):
            for file in [*read_manifest(folder).files, MANIFEST]:
                (folder / file).unlink(missing_ok=True)
        if any(folder.iterdir()):
            durable.rename(folder, self._unused(f"{name}.leftover"))
        else:
            folder.rmdir()

    def _set_aside(self, path: Path) -> Path:
        return durable.rename(path, self._unused(paths.DAMAGED + path.name))

    def _unused(self, name: str) -> Path:
        path, number = self.folder / name, 1
        while path.exists():
            number += 1
            path = self.folder / f"{name}.{number}"
        return path


def _has_manifest(folder: Path) -> bool:
    try:
        read_manifest(folder)
    except CheckpointError:
        return False
    return not folder.is_symlink()


# Writing snapshots as checkpoints


class CheckpointWriter:
    """Turns snapshots into checkpoints, and keeps track of a disk that refuses them.

    A refused save does not stop the training. It sets `failure`, and makes another save `due` after
    a pause that doubles each time. A refused named snapshot is copied into `pending_named`, since
    no later one can stand in for it. The next unnamed save that succeeds clears `failure` and
    writes those. One thread at a time may call it; any may read its attributes.
    """

    def __init__(self, folder: "RunFolder", process: WriterProcess | None = None) -> None:
        self._folder, self._process = folder, process
        self.checkpoints = Checkpoints(folder.pinned.checkpoints)
        self.saved_at = time.monotonic()
        self.failure: str | None = None  # why the last save failed
        self.is_lost = False  # whether all that was saved has been deleted since
        self._retry_at = 0.0
        self._pause = _FIRST_PAUSE
        self._warned_of_space = False
        self.pending_named: dict[str, tuple[Snapshot, StateFiles]] = {}

    @property
    def due(self) -> bool:
        """Tell whether the next snapshot should go to disk even if nobody asks for that."""
        now, interval = time.monotonic(), self._folder.settings.save_every.seconds
        if self.failure:
            return now >= self._retry_at
        return self.is_lost or (interval is not None and now - self.saved_at >= interval)

    def notice_loss(self) -> None:
        """Set `is_lost` if the run has saved, and yet has no checkpoint to go on from."""
        if self._folder.record.saved_step is None:
            return
        try:
            names = os.listdir(self.checkpoints.folder)
        except FileNotFoundError:
            names = []
        except OSError:
            return
        self.is_lost = all(paths.step_of(name) is None for name in names)

    def check_disk_space(self, size: int) -> None:
        """Warn, once, if the disk cannot hold the checkpoints that the run will keep."""
        if self._warned_of_space:
            return
        settings = self._folder.settings
        more = max(1, (settings.keep or 1) + 1 - len(self.checkpoints.by_step()))
        if settings.best is not None:
            more += 1
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(self._folder.pinned.root).free
            if self.checkpoints.folder.exists():  # It may be another disk.
                free = shutil.disk_usage(self.checkpoints.folder).free
            if free < more * size:
                self._warned_of_space = True
                self._folder.say(
                    f"too little room: {self._folder.paths.checkpoints} has {format_size(free)} "
                    f"free, and needs {format_size(more * size)} for {more} more of "
                    f"{format_size(size)}. Free some space, or lower --keep."
                )

    def try_saving(self) -> None:
        """Write, commit, read and delete a small checkpoint, and raise if the disk refuses."""
        checkpoints = self.checkpoints
        was_there = checkpoints.folder.exists()
        try:
            self._folder.journal.sync()
            draft = checkpoints.draft()
            files = {paths.STATE_FILE: write_file(draft / paths.STATE_FILE, memoryview(_TRIAL))}
            manifest = Manifest(0, 0, False, f"{paths.INCOMING}trial", time.time(), {}, files)
            verify(trial := checkpoints.commit(draft, manifest))
            shutil.rmtree(trial)
        except OSError as error:
            raise unwritable(self._folder.paths.checkpoints, error) from None
        except Damaged as damage:
            raise CheckpointError(
                f"A trial save in {self._folder.paths.checkpoints} did not read back: {damage}. "
                "Choose a --dir on another disk."
            ) from None
        if not was_there:
            with contextlib.suppress(OSError):
                checkpoints.folder.rmdir()

    def save(self, snapshot: Snapshot, contents: StateFiles, draft: Path | None = None) -> bool:
        """Write a checkpoint, and tell whether the disk took it.

        With `draft`, the files are in that folder already, and are only hashed and synced.
        """
        if snapshot.name:
            self.pending_named.pop(snapshot.name, None)
        if not self._write(snapshot, contents, draft):
            if snapshot.name:
                copies = {name: memoryview(bytes(content)) for name, content in contents.items()}
                self.pending_named[snapshot.name] = (snapshot, copies)
            return False
        if not snapshot.name:
            self.saved_at, self.is_lost = time.monotonic(), False
            if self.failure:
                self._folder.say(f"saving works again: step {snapshot.step} is on disk")
            self.failure, self._pause = None, _FIRST_PAUSE
            self.save_pending_named()
        return True

    def save_pending_named(self) -> None:
        """Try again to write the named snapshots that the disk refused."""
        for name, (snapshot, contents) in list(self.pending_named.items()):
            if self._write(snapshot, contents, None):
                del self.pending_named[name]

    def failed(self, snapshot: Snapshot, error: OSError) -> None:
        """Record a refused save, and tell the user if it is the first in a row."""
        target = self._folder.paths.checkpoints / (snapshot.name or paths.step_name(snapshot.step))
        failure = f"cannot save {target}: {error.strerror or error}"
        if not self.failure:
            self._folder.say(f"{failure}. The state stays in memory, and the save will be retried.")
            self._folder.journal.write(Event.SAVE_FAILED, step=snapshot.step, cause=failure)
        self.failure = failure
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _write(self, snapshot: Snapshot, contents: StateFiles, draft: Path | None) -> bool:
        began, in_place = time.monotonic(), draft is not None
        try:
            self._folder.follow()
            # A checkpoint must never be ahead of the decisions and metrics that led to it.
            self._folder.journal.sync()
            self._folder.metrics.sync()
            draft = draft or self.checkpoints.draft()
            files = {
                name: self._write_file(draft / name, content, in_place)
                for name, content in contents.items()
            }
            manifest = Manifest(
                step=snapshot.step,
                epoch=snapshot.epoch,
                epoch_ended=snapshot.epoch_ended,
                name=snapshot.name,
                time=snapshot.time,
                metrics=snapshot.metrics,
                files=files,
                fixed=_without_own_format(self._folder.record.fixed),
            )
            self._folder.follow()  # The files may have taken long.
            path = self.checkpoints.commit(draft, manifest)
        except OSError as error:
            if draft:
                shutil.rmtree(draft, ignore_errors=True)
            self.failed(snapshot, error)
            return False
        seconds = round(time.monotonic() - began, 3)
        self._folder.journal.write(
            Event.CHECKPOINT, step=snapshot.step, name=path.name, seconds=seconds
        )
        self._after_commit(snapshot)
        return True

    def _write_file(self, path: Path, content: memoryview, in_place: bool) -> dict[str, object]:
        if self._process and not in_place:
            return self._process.write(path, content)
        return write_file(path, content, in_place)

    def _after_commit(self, snapshot: Snapshot) -> None:
        """Note a new checkpoint in the run's record, and prune the older ones."""
        if snapshot.name == paths.BEST and (goal := self._folder.settings.best):
            value = snapshot.metrics.get(goal.metric)
            self._folder.update(
                best={Best.METRIC: goal.metric, Best.VALUE: value, Best.STEP: snapshot.step}
            )
        if not snapshot.name:
            self._folder.update(saved_step=snapshot.step)
            if keep := self._folder.settings.keep:
                with contextlib.suppress(OSError):  # The next save prunes again.
                    self.checkpoints.prune(keep)
