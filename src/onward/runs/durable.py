"""Writes files so that they survive a kill or a power cut: whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from onward.runs.paths import MOVING

_LARGE = 1 << 20
# EMFILE is how gcsfuse says that a folder holds more files than its `rename-dir-limit`.
_CANNOT_RENAME = (errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)


def write_new(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file that nobody reads yet, and wait until it is on disk."""
    with path.open("wb") as file:
        for chunk in chunks:
            size = file.write(chunk)
            if size >= _LARGE and hasattr(os, "posix_fadvise"):
                # On Linux this sets the disk to work now, while the next chunk is being copied.
                with contextlib.suppress(OSError):
                    start = file.tell() - size
                    os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """Give a file new content; a reader sees the old or the new, never a mix."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        write_new(draft, [content])
        rename(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def append(path: Path, content: bytes, *, wait: bool) -> None:
    """Add to a file, or leave it as it was. With `wait`, return once it is on disk."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        size = os.fstat(descriptor).st_size
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            if wait:
                os.fsync(descriptor)
        except OSError:
            os.ftruncate(descriptor, size)
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path, *, wait: bool = True) -> Path:
    """Rename a file or folder, and return `target`. With `wait`, once that is on disk.

    Some mounts of buckets cannot rename. There a folder is moved by `move_folder`, and a file is
    copied, which they make visible all at once.
    """
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        if source.is_dir():
            move_folder(source, target)
        else:
            _move_file(source, target)
    if wait:
        sync(target.parent)
    return target


def _move_file(source: Path, target: Path) -> None:
    try:
        shutil.copyfile(source, target)
        sync(target)
    except OSError:
        target.unlink(missing_ok=True)
        raise
    source.unlink()


def move_folder(source: Path, target: Path) -> None:
    """Move a folder to a name beside it, file by file, or finish a move that a kill cut short.

    Meanwhile a marker beside them names both, so that neither half is taken for whole.
    """
    marker = _marker_of(target)
    if not marker.exists() or marker.read_bytes() != os.fsencode(source.name):
        write_new(marker, [os.fsencode(source.name)])
        sync(marker.parent)
    try:
        _move_entries(source, target)
    except OSError:
        _move_entries(target, source)
        marker.unlink()
        raise
    marker.unlink()


def _move_entries(source: Path, target: Path) -> None:
    if source.exists():
        target.mkdir(exist_ok=True)
        for path in list(source.iterdir()):
            rename(path, target / path.name, wait=False)
        sync(target)
        source.rmdir()


def _marker_of(target: Path) -> Path:
    return target.with_name(MOVING + target.name)


def is_arriving(folder: Path) -> bool:
    """Tell whether `move_folder` has yet to finish filling this folder."""
    return folder in unfinished_moves([_marker_of(folder)])


def unfinished_moves(entries: Iterable[Path]) -> dict[Path, Path]:
    """Return the source of each move that is under way among a folder's entries, by its target."""
    moves = {}
    for marker in (path for path in entries if path.name.startswith(MOVING)):
        with contextlib.suppress(OSError, ValueError):
            source = marker.with_name(os.fsdecode(marker.read_bytes()))
            moves[marker.with_name(marker.name.removeprefix(MOVING))] = source
    return moves


def sync(path: Path) -> None:
    """Wait until a file's content or a folder's entries are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and say so in this way.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
