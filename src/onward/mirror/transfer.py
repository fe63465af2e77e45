"""Moves files to and from a bucket, several pieces at a time, and checks each piece."""

import contextlib
import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

import xxhash

from onward.format import PIECE_SIZE
from onward.mirror.bucket import Bucket
from onward.mirror.index import Files, Piece, StoredFile, checksum, stem_for
from onward.runs import durable

Check = Callable[[], None]  # raises to end a transfer

_AT_ONCE = 8
_CHECK_EVERY = 0.2


def go_on() -> None:
    """Be the `Check` of a transfer that nothing ends."""


def in_parallel(jobs: Iterable[Callable[[], None]], check: Check = go_on) -> None:
    """Do jobs on a few threads, and raise the first error. A job is made when a thread is free.

    It is no executor, as those hold up the process's exit for a request that hangs. If `check`
    raises, the jobs in hand are left to end by themselves.
    """
    waiting, taking = iter(jobs), threading.Lock()
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while True:
                with taking:
                    job = None if errors else next(waiting, None)
                if not job:
                    return
                job()
                del job  # It holds a piece.
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(_AT_ONCE)]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            while thread.is_alive():
                check()
                thread.join(_CHECK_EVERY)
    except BaseException as error:
        errors.append(error)
        raise
    if errors:
        raise errors[0]


class Sender:
    """Uploads files for one holder of the lease, and skips the pieces that the bucket has."""

    def __init__(self, bucket: Bucket, turn: int) -> None:
        self._bucket, self._turn = bucket, turn
        self._numbers = itertools.count(1)
        self._labels: dict[tuple[str, int, str], str] = {}  # by stem, place and checksum
        self.written: set[str] = set()  # every key that was tried, for the pruning

    def rely_on(self, files: Iterable[StoredFile]) -> None:
        """Take these files' pieces, and no others, to be in the bucket."""
        self._labels = {
            (file.stem, number, piece.checksum): piece.label
            for file in files
            for number, piece in enumerate(file.pieces)
        }

    def put(self, stem: str, content: bytes) -> str:
        """Write an object under a new key, and return its label."""
        label = f"{self._turn}-{next(self._numbers)}"
        self.written.add(key := f"{stem}@{label}")
        self._bucket.put(key, content)
        return label

    def send(
        self, sources: Iterable[tuple[str, Iterator[bytes], int]], check: Check, prefix: str = ""
    ) -> Files:
        """Upload files, each given by its path, its pieces and its date, and return their entries.

        The files are read one after another. No request is under way when this returns or raises.
        """
        read: dict[str, tuple[str, int, int, list[str]]] = {}
        labels = self._labels

        def put(place: tuple[str, int, str], content: bytes) -> None:
            labels[place] = self.put(place[0], content)

        def jobs() -> Iterator[Callable[[], None]]:
            for name, pieces, modified in sources:
                stem, size, checksums = stem_for(str(Path(prefix, name))), 0, []
                for number, content in enumerate(pieces):
                    check()
                    size += len(content)
                    checksums.append(checksum(content))
                    if (place := (stem, number, checksums[-1])) not in labels:
                        yield partial(put, place, content)
                read[name] = stem, size, modified, checksums

        in_parallel(jobs())
        return {
            name: StoredFile(
                stem,
                size,
                modified,
                [Piece(labels[stem, n, c], c) for n, c in enumerate(checksums)],
            )
            for name, (stem, size, modified, checksums) in read.items()
        }


def pieces_of(file: BinaryIO, size: int, digest: xxhash.xxh3_64 | None = None) -> Iterator[bytes]:
    """Yield the first `size` bytes of a file, or as many as it has, and add them to `digest`."""
    for start in range(0, size, PIECE_SIZE):
        wanted = min(PIECE_SIZE, size - start)
        if content := file.read(wanted):
            if digest:
                digest.update(content)
            yield content
        if len(content) < wanted:
            return


def begins_with(path: Path, stored: StoredFile) -> bool:
    """Tell whether a local file has all of a stored one at its beginning."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        found = [checksum(content) for content in pieces_of(file, stored.size)]
        return found == [piece.checksum for piece in stored.pieces]
    return False


def reserve(path: Path, stored: StoredFile) -> None:
    """Make a file of the right size that takes no room yet, for `fill`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(stored.size)


def _allocate(path: Path, size: int) -> None:
    """Give a file its room at once, if its disk can, which makes writing at several places faster.

    Where the disk cannot, `os.posix_fallocate` would write the whole file instead.
    """
    if allocate := getattr(ctypes.CDLL(None), "fallocate64", None):
        with path.open("r+b") as file:
            allocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))


def fill(bucket: Bucket, path: Path, stored: StoredFile, number: int) -> str | None:
    """Download one piece into its place in a file. If it is damaged, leave zeros and say how."""
    start, size = number * PIECE_SIZE, stored.piece_size(number)
    digest, arrived = xxhash.xxh3_64(), 0
    with path.open("r+b") as file:
        file.seek(start)
        for chunk in bucket.get(stored.key(number)):
            digest.update(chunk)
            if (arrived := arrived + len(chunk)) > size:
                break
            file.write(chunk)
        if digest.hexdigest() == stored.pieces[number].checksum:
            return None
        file.seek(start)
        file.write(bytes(size))
    return "does not match its checksum" if arrived else "is missing"


def receive(
    bucket: Bucket, files: Mapping[str, StoredFile], folder: Path, check: Check
) -> dict[str, str]:
    """Download files, and return what is wrong with each damaged one. It has holes there."""
    damage: dict[str, str] = {}

    def get(name: str, number: int) -> None:
        if found := fill(bucket, folder / name, files[name], number):
            damage[name] = found

    for name, stored in files.items():
        reserve(folder / name, stored)
        if len(stored.pieces) > 1:
            _allocate(folder / name, stored.size)
    places = ((name, n) for name, stored in files.items() for n in range(len(stored.pieces)))
    in_parallel((partial(get, *place) for place in places), check)
    for name, stored in files.items():
        os.utime(folder / name, ns=(stored.modified, stored.modified))
    return damage


def sync_all(paths: Iterable[Path]) -> None:
    """Wait until files and folders are on disk. A run can have thousands of small ones."""
    in_parallel(partial(durable.sync, path) for path in paths)


def sync_trees(paths: Iterable[Path]) -> None:
    """Wait until files, and folders with all in them, are on disk."""
    sync_all(each for path in paths for each in (*path.rglob("*"), path))
