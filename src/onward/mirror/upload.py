"""Brings a mirror up to date with its run folder, one commit at a time."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import xxhash

from onward.errors import CheckpointError
from onward.format import FileEntry, MirrorKey
from onward.mirror import program_files
from onward.mirror.bucket import Bucket
from onward.mirror.index import Files, Index, Piece, StoredFile, checksum, turn_of
from onward.mirror.lease import Lease
from onward.mirror.program_files import ProgramFiles, Stamp, stamp_of, stored_stamp, trainers_files
from onward.mirror.transfer import Check, Sender, begins_with, go_on, pieces_of
from onward.runs import paths
from onward.runs.folder import RunFolder
from onward.runs.lines import lines_from_end
from onward.runs.paths import MANIFEST
from onward.runs.record import Record
from onward.store.checkpoints import Checkpoints, Damaged, read_manifest
from onward.store.foreign.folders import SUFFIXES, number_of
from onward.store.foreign.integrity import damage_of

_Source = tuple[str, Iterator[bytes], int]


class Overtaken(Exception):
    """An upload was given up for a newer checkpoint. The pieces that it has sent still count."""


class Uploader:
    """Knows what the mirror holds, and sends what it lacks. One thread at a time may call it.

    `upload` goes through these steps, and a kill at any point leaves the mirror as it was before or
    after the third:

    1. Send the newest checkpoint, the named ones and the ends of the loops. Their files are held
       open meanwhile, so the run prunes as ever and waits for nothing.
    2. Send the other files as they are now, and so no older than those checkpoints.
    3. Send an index of all that, and commit it to the head.
    4. Delete what the index no longer lists. No upload is under way then.

    Older checkpoints that the mirror lacks are sent one at a time, while there is no newer one.
    """

    def __init__(self, bucket: Bucket, lease: Lease, folder: RunFolder, index: Index) -> None:
        self._bucket, self._lease, self._folder = bucket, lease, folder
        self._sender = Sender(bucket, lease.head.turn)
        self._checkpoints = Checkpoints(folder.pinned.checkpoints)
        self._program = ProgramFiles.of(folder.launch.command)
        self._cwd = Path(folder.launch.command.cwd)
        self.index = index  # as last committed
        self.is_ending = False  # Set once nothing more is saved: only the newest matters now.
        self._listed_after: int | None = None  # the lease's `wipes` when the bucket was listed
        self._seen: object = None
        self._damaged: dict[str, tuple[object, str]] = {}  # by name: which version, and how
        self._unreadable: set[str] = set()

    @property
    def has_news(self) -> bool:
        """Tell cheaply whether a checkpoint has come since the last upload began."""
        return self._look() != self._seen or self._listed_after != self._lease.wipes

    def _look(self) -> object:
        folders = []
        for parent in (self._checkpoints.folder, self._folder.pinned.loops):
            with contextlib.suppress(OSError), os.scandir(parent) as entries:
                folders += [(e.name, e.inode()) for e in entries if not e.name.startswith(".")]
        return sorted(folders), self._program_stamps()

    @property
    def damage(self) -> str | None:
        """Say why the newest checkpoint was not sent, if it is damaged."""
        newest = self._checkpoints.by_step()[:1]
        found = self._damaged.get(self._name(newest[0])) if newest else None
        return f"{newest[0].name} is damaged on this machine: {found[1]}" if found else None

    def upload(self, with_older: bool = True, refresh: bool = True) -> bool:
        """Make one commit, if anything has changed. Return whether there is more to send.

        Without `refresh`, only a change of the checkpoints counts.
        """
        self._take_stock()
        seen, before = self._look(), self.index
        steps = self._checkpoints.by_step()

        def give_way() -> None:
            if self._checkpoints.by_step()[:1] != steps[:1]:
                raise Overtaken

        def give_way_at_the_end() -> None:
            if self.is_ending:
                give_way()

        held = self._send_newest(steps, give_way_at_the_end)
        program, waiting = self._send_program(with_older)
        older = self._older(steps, held) if with_older else []
        if older and held == before.checkpoints:
            self._send_checkpoint(older.pop(0), held, give_way)
        kept = self._kept([name for _, name in replace(before, checkpoints=held).by_step()])
        held = {name: files for name, files in held.items() if name in kept or not _is_step(name)}
        index = Index(self._folder.record.created, before.files, held, program)
        if refresh or index != before:
            index = replace(index, files=self._send_files(index.saved_step))
        if index != before:
            self._commit(index)
        self._seen = None if waiting else seen
        return bool(older) or (waiting and self.is_ending)

    # Onward's own checkpoints

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.pinned.root).as_posix()

    def _send_newest(self, steps: list[Path], check: Check) -> dict[str, Files]:
        """Send what the run would go on from, and return all checkpoints that are then there."""
        held = dict(self.index.checkpoints)
        newest = next((path for path in steps if self._send_checkpoint(path, held, check)), None)
        if (
            newest
            and newest == steps[0]
            and (name := self._name(newest)) not in self.index.checkpoints
        ):
            # Any that are further on belong to a course that the run has left.
            held = {n: files for n, files in held.items() if not _is_step(n) or n <= name}
        for path in self._checkpoints.named():
            self._send_checkpoint(path, held, check)
        for path in self._folder.pinned.loops.glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError):
                if os.listdir(path):
                    self._send_checkpoint(path, held, check)
                else:
                    held[self._name(path)] = {}
        return held

    def _send_checkpoint(self, path: Path, held: dict[str, Files], check: Check) -> bool:
        """Add a checkpoint to `held`, unless it is gone or damaged. Return whether it is there."""
        name = self._name(path)
        try:
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return False
        version: object = None
        try:
            stat = os.stat(MANIFEST, dir_fd=folder)
            version = stat.st_ino, stat.st_mtime_ns
            if self._damaged.get(name, (None,))[0] == version:
                return False
            stored = held.get(name, {}).get(MANIFEST)
            if not (stored and begins_with(path / MANIFEST, stored)):
                held[name] = self._send_folder(path, folder, check)
        except (FileNotFoundError, CheckpointError) as error:
            # One that has been pruned or replaced meanwhile is not damaged.
            with contextlib.suppress(FileNotFoundError):
                if version and os.path.samestat(os.fstat(folder), path.stat()):
                    cause = (
                        str(error) if isinstance(error, CheckpointError) else "a file is missing"
                    )
                    self._damaged[name] = version, cause
                    self._folder.say(f"{name} is not mirrored, as it is damaged: {cause}")
            return False
        finally:
            os.close(folder)
        self._damaged.pop(name, None)
        return True

    def _send_folder(self, path: Path, folder: int, check: Check) -> Files:
        """Send the files of the checkpoint that is open as `folder`, and check them on the way."""
        manifest = read_manifest(path)
        with contextlib.ExitStack() as stack:
            sources, digests = [], {}
            for name in (*manifest.files, MANIFEST):
                file = stack.enter_context(open(os.open(name, os.O_RDONLY, dir_fd=folder), "rb"))
                stat, digests[name] = os.fstat(file.fileno()), xxhash.xxh3_64()
                sources.append(
                    (name, pieces_of(file, stat.st_size, digests[name]), stat.st_mtime_ns)
                )
            files = self._sender.send(sources, check, self._name(path))
        for name, expected in manifest.files.items():
            if digests[name].hexdigest() != expected[FileEntry.CHECKSUM]:
                raise Damaged(f"{name} does not match its checksum")
        return files

    def _kept(self, names: list[str]) -> set[str]:
        """Choose among checkpoints by step, newest first, as `Checkpoints.prune` does."""
        kept = set(names[: self._folder.settings.keep])
        with contextlib.suppress(CheckpointError):
            best = read_manifest(self._checkpoints.folder / paths.BEST)
            kept.add(self._name(self._checkpoints.folder / paths.step_name(best.step)))
        return kept

    def _older(self, steps: list[Path], held: dict[str, Files]) -> list[Path]:
        """List the local checkpoints that the mirror lacks and would keep, newest first."""
        local = {self._name(path): path for path in steps if (path / MANIFEST).exists()}
        every = sorted({*local, *filter(_is_step, held)} - self._damaged.keys(), reverse=True)
        lacking = self._kept(every) - held.keys() - self._damaged.keys()
        return [path for name, path in local.items() if name in lacking]

    # An unchanged program's checkpoints, or a trainer's

    def _program_stamps(self) -> dict[str, Stamp]:
        names = self._program.names() if self._program else trainers_files(self._folder)
        stamps = {name: stamp_of(self._cwd / name) for name in names}
        return {name: stamp for name, stamp in stamps.items() if stamp}

    def _send_program(self, with_older: bool) -> tuple[dict[str, Files], bool]:
        """Send one save, and return all that the mirror is to keep and whether more is waiting.

        A save is the files of one number, with those that have none, such as `last.ckpt`.
        A trainer's are one save, and are complete: a state of the run has referred to them.
        """
        held, stamps = dict(self.index.program), self._program_stamps()
        sound = [n for n in stamps if self._damaged.get(n, (None,))[0] != stamps[n]]
        numbers = {name: number_of(Path(name)) if self._program else () for name in sound}
        series = list(dict.fromkeys(filter(None, numbers.values())))
        if "keep" in self._folder.launch.given({}):
            series = series[: self._folder.settings.keep]
        wanted = [name for name in sound if numbers[name] in ((), *series)]
        lacking = [
            name
            for name in wanted
            if stored_stamp(held.get(name, {})) != stamps[name]
            and (with_older or numbers[name] in ((), *series[:1]))
        ]
        ready = [
            name
            for name in lacking
            if self.is_ending
            or not self._program
            or not program_files.is_being_written(self._cwd / name, stamps[name])
        ]
        highest = next(filter(None, map(numbers.get, ready)), ())
        sent = self._send_copies({n: stamps[n] for n in ready if numbers[n] in ((), highest)})
        held = {name: files for name, files in held.items() if name not in sent} | sent
        # What the program has pruned stays until as many newer ones are there.
        staying = {*wanted, *(stamps.keys() - sound)}
        gone = sorted((n for n in held if n not in staying), key=lambda n: number_of(Path(n)))
        if held.keys() & wanted:
            for name in gone[: max(len(held) - len(staying), 0)]:
                del held[name]
        return held, len(sent) < len(lacking)

    def _send_copies(self, stamps: dict[str, Stamp]) -> dict[str, Files]:
        """Copy checkpoints of the program, and send the copies that are whole."""
        spool, copies = self._folder.pinned.mirror_scratch, {}
        try:
            for number, (name, stamp) in enumerate(stamps.items()):
                path = self._cwd / name
                copy = spool / str(number) / path.name
                if program_files.copy_if_whole(path, stamp, copy):
                    copies[name] = copy
                elif stamp_of(path) == stamp:
                    self._damaged[name] = stamp, "it is not whole"
            return {
                name: self._sender.send(
                    ((file, _read(copy / file), date) for file, (_, date) in stamps[name].items()),
                    go_on,
                    f"program/{name.lstrip('/')}",
                )
                for name, copy in copies.items()
            }
        finally:
            shutil.rmtree(spool, ignore_errors=True)

    # The other files

    def _send_files(self, saved_step: int | None) -> Files:
        """Send the record, journal, metrics, logs and all else that is no checkpoint."""
        run, stored = self._folder.pinned, self.index.files
        self._folder.journal.sync()
        record = self._folder.record
        sources: list[_Source] = [(run.record.name, _record(record, saved_step), _date(record))]
        files, stamps = {}, {}
        for path in self._other_files():
            name = self._name(path)
            if not (stamp := stamp_of(path).get(".")):
                continue
            before = stored.get(name)
            is_same = before is not None and (before.size, before.modified) == stamp
            if before:
                files[name] = before
            if path in (run.journal, run.metrics):
                sources.append((name, _read(path, _whole_lines(path)), stamp[1]))
            elif not is_same and self._is_fit(path):
                sources.append((name, _read(path, stamp[0]), stamp[1]))
                stamps[name] = stamp
        for name, file in self._sender.send(sources, go_on).items():
            # A file that grows is whole at any length. One that is being replaced is not.
            is_steady = name not in stamps or stamp_of(run.root / name).get(".") == stamps[name]
            if is_steady or begins_with(run.root / name, file):
                files[name] = file
        return files

    def _other_files(self) -> Iterator[Path]:
        """Yield the files outside the checkpoints, but no lock, draft or cluster's secret."""
        run, program = self._folder.pinned, self._program
        skipped = {run.record, run.loops, *self._checkpoints.by_step(), *self._checkpoints.named()}
        own = {(program.cwd / name).resolve() for name in program.names()} if program else set()
        waiting = [run.root]
        while waiting:
            folder, entries = waiting.pop(), []
            with contextlib.suppress(FileNotFoundError, PermissionError):
                entries = list(folder.iterdir())
            for path in entries:
                is_hidden = path.name.startswith(".") and path != run.config_copy
                is_aside = path.name.startswith((paths.DAMAGED, paths.SUPERSEDED))
                is_link = path.is_symlink() and path != run.checkpoints
                is_step = folder == run.checkpoints and _is_step(path.name)
                if is_hidden or is_aside or is_link or is_step or path in skipped:
                    continue
                if own and path.resolve() in own:
                    continue
                if path.is_dir():
                    waiting.append(path)
                elif path.is_file():
                    yield path

    def _is_fit(self, path: Path) -> bool:
        """Tell whether a file can be read, and is no checkpoint of the script's that is torn."""
        if os.access(path, os.R_OK):
            return not (path.name.endswith(SUFFIXES) and damage_of(path))
        if (name := self._name(path)) not in self._unreadable and path.exists():
            self._unreadable.add(name)
            self._folder.say(f"{name} is not mirrored, as it cannot be read")
        return False

    # The commit, and pruning

    def _take_stock(self) -> None:
        """List the bucket, once: to delete what earlier launches left, and resend what is lost."""
        if self._listed_after == (wipes := self._lease.wipes):
            return
        sizes = self._bucket.sizes(MirrorKey.FILES) | self._bucket.sizes(MirrorKey.INDEXES)
        turn = self._lease.head.turn
        # A later turn's objects are never ours to delete, though we may not know of it yet.
        self._sender.written |= {key for key in sizes if 0 < (turn_of(key) or 0) <= turn}

        def is_there(file: StoredFile) -> bool:
            return file.sizes().items() <= sizes.items()

        def whole(groups: dict[str, Files]) -> dict[str, Files]:
            return {n: files for n, files in groups.items() if all(map(is_there, files.values()))}

        index = self.index
        files = {name: file for name, file in index.files.items() if is_there(file)}
        self.index = Index(index.created, files, whole(index.checkpoints), whole(index.program))
        self._sender.rely_on(self.index.every_file())
        self._listed_after = wipes

    def _commit(self, index: Index) -> None:
        content = index.render()
        self._lease.commit(Piece(self._sender.put(MirrorKey.INDEX, content), checksum(content)))
        before, self.index = self.index, index
        self._sender.rely_on(index.every_file())
        if surplus := self._sender.written - self._needed(index, before):
            self._bucket.delete(surplus)
            self._sender.written -= surplus

    def _needed(self, index: Index, before: Index) -> set[str]:
        """Return the keys to keep. The index before, with its small files, is a second copy."""
        files = (*index.every_file(), *before.files.values())
        indexes = (f"{MirrorKey.INDEX}@{each.label}" for each in self._lease.head.indexes)
        return {*indexes, *(key for file in files for key in file.sizes())}


def _is_step(name: str) -> bool:
    return paths.step_of(PurePosixPath(name).name) is not None


def _read(path: Path, size: int | None = None) -> Iterator[bytes]:
    """Yield a file's pieces, opening it only when the first is asked for."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        yield from pieces_of(file, os.fstat(file.fileno()).st_size if size is None else size)


def _whole_lines(path: Path) -> int:
    """Return how many bytes of a file are whole lines."""
    offset, last = next(lines_from_end(path), (0, b""))
    return offset + len(last) if last.endswith(b"\n") else offset


def _record(record: Record, saved_step: int | None) -> Iterator[bytes]:
    """Yield `run.json` as it holds for the mirror, which may be behind the folder."""
    yield replace(record, saved_step=saved_step).render()


def _date(record: Record) -> int:
    return int((record.updated or record.created) * 1e9)
