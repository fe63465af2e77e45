"""Writes files so that they survive a kill or a power cut: whole or not at all."""

import contextlib
import errno
import os
from collections.abc import Iterable
from pathlib import Path

_LARGE = 1 << 20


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


def rename(source: Path, target: Path) -> None:
    """Rename a file or folder, and wait until its new name is on disk."""
    os.replace(source, target)
    sync(target.parent)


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
