"""Brings a run folder up to date with its mirror, before a launch opens it."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from onward.errors import CheckpointError, UsageError
from onward.format import Event, MirrorKey
from onward.mirror.bucket import Bucket
from onward.mirror.index import Files, Index, checksum, parse_index
from onward.mirror.lease import Head
from onward.mirror.program_files import ProgramFiles, is_trainers, stamp_of, stored_stamp
from onward.mirror.transfer import Check, begins_with, receive, sync_all, sync_trees
from onward.runs import durable
from onward.runs.journal import append_event
from onward.runs.paths import MANIFEST, SUPERSEDED, RunPaths, step_of
from onward.store.checkpoints import Checkpoints, Damaged, verify

_RUN = RunPaths(Path())
# Without these a run cannot go on to the same weights and metrics.
CORE = tuple(path.name for path in (_RUN.record, _RUN.config, _RUN.metrics, _RUN.journal))


def read_indexes(bucket: Bucket, head: Head, url: str, say: Callable[[str], None]) -> list[Index]:
    """Return the sound ones among the head's indexes, newest first. A new mirror has none."""
    found = []
    for piece in head.indexes:
        content = b"".join(bucket.get(f"{MirrorKey.INDEX}@{piece.label}"))
        if checksum(content) == piece.checksum:
            found.append(parse_index(content))
        elif not found:
            say(f"the index {piece.label} of {url} is damaged or missing")
    if head.indexes and not found:
        raise CheckpointError(f"No index of {url} is sound. Put one back, or give another URL.")
    return [index for index in found if index.created == found[0].created]


class Fetch:
    """Decides whether the folder or the mirror is further on, and downloads what is needed.

    A journal only grows, so the folder is up to date exactly if its journal begins with the
    mirror's. Then it only gets checkpoints that it has lost. Otherwise the run has gone on
    elsewhere, and the mirror counts: what the folder has of its own is moved to `superseded-N/`.
    The journal is put in place last, so a fetch that is killed is simply done again.

    The caller holds the folder's lock. `index` is what the mirror holds, less what was damaged.
    """

    def __init__(
        self,
        bucket: Bucket,
        url: str,
        indexes: list[Index],
        run: RunPaths,
        say: Callable[[str], None],
        check: Check,
    ) -> None:
        self._bucket, self._url, self._run, self._say, self._check = bucket, url, run, say, check
        self.index, self._earlier = indexes[0], indexes[1:]
        self._staged: dict[Path, Path] = {}  # by target, in the order in which they go there
        self._damage: list[tuple[str, str]] = []
        self._aside: Path | None = None
        self._numbers = itertools.count()

    def run(self, program: ProgramFiles | None) -> None:
        """Make the folder, and the program's own checkpoints, fit to go on from."""
        run, journal = self._run, self.index.files.get(self._run.journal.name)
        is_current = bool(journal and begins_with(run.journal, journal))
        shutil.rmtree(run.mirror_scratch, ignore_errors=True)
        try:
            files = {} if is_current else self._download_files()
            step = self._stage_checkpoints(is_current)
            if program:
                self._stage_program(program, is_current)
            elif not is_current:
                self._stage_trainers()
            if not is_current:
                self._clear_own_course(files.get(run.journal))
            if self._staged or files:
                self._move_in(self._staged | files)
                self._report(step)
        finally:
            shutil.rmtree(run.mirror_scratch, ignore_errors=True)

    def _download(self, files: Files, name: str = "files") -> tuple[Path, dict[str, str]]:
        folder = self._run.mirror_scratch / str(next(self._numbers)) / name
        folder.parent.mkdir(parents=True)
        if "." not in files:
            folder.mkdir()
        return folder, receive(self._bucket, files, folder, self._check)

    def _name_damage(self, name: str, cause: str) -> None:
        self._say(f"{name} in the mirror is damaged: {cause}")
        self._damage.append((name, cause))

    # The files that are no checkpoints

    def _download_files(self) -> dict[Path, Path]:
        """Download them, and return where each lies, by its target. The journal comes last."""
        folder, damage = self._download(self.index.files)
        for name, cause in damage.items():
            self._name_damage(name, f"a piece {cause}")
        if damage.keys() & CORE and (earlier := self._earlier_index()):
            other, others_damage = self._download(earlier.files)
            if not others_damage.keys() & CORE:
                self._say("going back to the mirror's upload before")
                self.index, folder, damage = earlier, other, others_damage
        files = self.index.files
        self.index = replace(self.index, files={n: f for n, f in files.items() if n not in damage})
        # A file of lines is still read, without those that are lost.
        names = [name for name in files if name not in damage or name.endswith(".jsonl")]
        names.sort(key=lambda name: CORE.index(name) if name in CORE else -1)
        return {self._run.root / name: folder / name for name in names}

    def _earlier_index(self) -> Index | None:
        """Return the index before, if a checkpoint that goes with its files is still there."""
        for earlier in self._earlier:
            limit = earlier.saved_step
            later = {name for step, name in self.index.by_step() if limit is None or step > limit}
            held = {n: files for n, files in self.index.checkpoints.items() if n not in later}
            index = replace(self.index, files=earlier.files, checkpoints=held)
            if index.by_step() or not later:
                return index
        return None

    def _clear_own_course(self, journal: Path | None) -> None:
        """Set aside what the folder has made since it parted from the mirror."""
        run = self._run
        own = run.journal.read_bytes() if run.journal.exists() else b""
        if own and not (journal and journal.read_bytes().startswith(own)):
            for path in (run.record, run.config, run.metrics, run.journal, run.logs, run.source):
                self._set_aside(path)
        checkpoints = Checkpoints(run.checkpoints)
        newest = self.index.saved_step
        ahead = [
            path
            for path in checkpoints.by_step()
            if newest is None or (step_of(path.name) or 0) > newest
        ]
        for path in (*ahead, *checkpoints.named(), *run.loops.glob("[0-9]*")):
            if path.relative_to(run.root).as_posix() not in self.index.checkpoints:
                self._set_aside(path)
        # The local ones know of steps, images and curves that the mirror's course does not have.
        if self._aside:
            for path in (run.tensorboard, run.vis):
                self._set_aside(path)
        run.fingerprints.unlink(missing_ok=True)

    # Checkpoints

    def _stage_checkpoints(self, is_current: bool) -> int | None:
        """Download the newest sound checkpoint and those without a step. Return its step."""
        by_step = self.index.by_step()
        for name in sorted(self.index.checkpoints.keys() - {name for _, name in by_step}):
            if not (is_current and (self._run.root / name).exists()):
                self._stage_checkpoint(name)
        own = self._newest_own() if is_current and by_step else None
        for step, name in by_step:
            if own is not None and own >= step:
                return own
            if self._stage_checkpoint(name):
                return step
        if by_step and own is None:
            raise CheckpointError(
                f"No checkpoint in the mirror {self._url} is sound. "
                "Put back a copy of one, or start over with another --mirror."
            )
        return own

    def _newest_own(self) -> int | None:
        for path in Checkpoints(self._run.checkpoints).by_step():
            with contextlib.suppress(Damaged):
                return verify(path).step
        return None

    def _stage_checkpoint(self, name: str) -> bool:
        """Download a checkpoint, unless the folder has it. Return whether it is sound."""
        files, target = self.index.checkpoints[name], self._run.root / name
        if MANIFEST in files and begins_with(target / MANIFEST, files[MANIFEST]):
            with contextlib.suppress(Damaged):
                verify(target)
                return True
        if self._stage(name, files, target):
            return True
        held = {n: files for n, files in self.index.checkpoints.items() if n != name}
        self.index = replace(self.index, checkpoints=held)
        return False

    def _stage(self, name: str, files: Files, target: Path) -> bool:
        folder, damage = self._download(files, target.name)
        for file, cause in itertools.islice(damage.items(), 1):
            self._name_damage(name, f"a piece {cause}" if file == "." else f"{file} {cause}")
        if damage:
            shutil.rmtree(folder.parent)
        else:
            self._staged[target] = folder
        return not damage

    def _stage_program(self, program: ProgramFiles, is_current: bool) -> None:
        """Download an unchanged program's checkpoints, to where its pattern finds them."""
        stored, has_own = self.index.program, bool(program.names())
        if not stored or (is_current and has_own):
            return
        covered = {name: files for name, files in stored.items() if program.covers(name)}
        if not covered and not has_own:
            raise UsageError(
                f"The mirror {self._url} holds {next(reversed(stored))}, which --checkpoints "
                f"{program.pattern} does not match. Give the run's pattern, or another --mirror."
            )
        sound = self._stage_missing(covered, program.cwd)
        if not sound and not has_own:
            raise CheckpointError(
                f"No checkpoint in the mirror {self._url} is sound. "
                "Put back a copy of one, or start over with another --mirror."
            )
        self.index = replace(self.index, program=sound)

    def _stage_trainers(self) -> None:
        """Download the checkpoints of the script's trainer, to where it remembers them."""
        named = {name: files for name, files in self.index.program.items() if is_trainers(name)}
        lost = named.keys() - self._stage_missing(named, Path()).keys()
        held = {name: files for name, files in self.index.program.items() if name not in lost}
        self.index = replace(self.index, program=held)

    def _stage_missing(self, stored: dict[str, Files], cwd: Path) -> dict[str, Files]:
        """Download those that are not in place, and return all that are sound."""
        return {
            name: files
            for name, files in stored.items()
            if stamp_of(cwd / name) == stored_stamp(files) or self._stage(name, files, cwd / name)
        }

    # Changing the folder

    def _move_in(self, staged: dict[Path, Path]) -> None:
        """Give the downloads their places, the last only once the others are on disk there."""
        # A checkpoint by step is not waited for: after a power cut it is fetched again.
        sync_trees(source for target, source in staged.items() if step_of(target.name) is None)
        for targets in (list(staged)[:-1], list(staged)[-1:]):
            for target in targets:
                if target in self._staged:
                    self._set_aside(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                _move(staged[target], target)
            sync_all({target.parent for target in targets})

    def _set_aside(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        if not self._aside:
            self._aside = next(path for path in self._aside_names() if not path.exists())
        root = self._run.root
        target = self._aside / path.relative_to(root if path.is_relative_to(root) else path.anchor)
        target = Path(*(part for part in target.parts if part != ".."))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)

    def _aside_names(self) -> Iterator[Path]:
        return (self._run.root / f"{SUPERSEDED}{number}" for number in itertools.count(1))

    def _report(self, step: int | None) -> None:
        at = "" if step is None else f" at step {step}"
        self._say(f"fetched the run{at} from {self._url}")
        if self._aside:
            self._say(f"what differed from the mirror has been moved to {self._aside}")
        for name, cause in self._damage:
            facts = {"name": f"{name} in the mirror", "cause": cause}
            append_event(self._run.journal, Event.DAMAGED_CHECKPOINT, facts)
        append_event(self._run.journal, Event.FETCHED, {"step": step, "url": self._url})


def _move(source: Path, target: Path) -> None:
    """Give a download its place in one rename, also if that place is on another disk."""
    if source.stat().st_dev != target.parent.stat().st_dev:
        draft = target.with_name(f".{target.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        source = Path(shutil.move(source, draft))
        sync_trees([source])
    durable.rename(source, target, wait=False)
