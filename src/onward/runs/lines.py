"""Reads and appends JSON lines, in files that a kill may tear and a full disk may refuse."""

import contextlib
import json
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.runs import durable
from onward.runs.handle import is_same_file

Entry = dict[str, Any]

_BLOCK = 1 << 16


def parse_line(line: bytes) -> Entry | None:
    """Return the object on a line, or None if the line is torn or damaged."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and line.endswith(b"\n") else None


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield every whole entry, oldest first. A missing file has none."""
    return filter(None, read_lines(path))


def read_lines(path: Path) -> Iterator[Entry | None]:
    """Yield each line's entry, or None for one that is torn or damaged."""
    if path.exists():
        with path.open("rb") as file:
            yield from map(parse_line, file)


def lines_from_end(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset, newest first, reading only as far back as is asked for."""
    if not path.exists():
        return
    with path.open("rb") as file:
        start, rest = file.seek(0, os.SEEK_END), b""
        while start or rest:
            cut = rest.rfind(b"\n", 0, len(rest) - 1) + 1
            if cut or not start:
                yield start + cut, rest[cut:]
                rest = rest[:cut]
            else:
                size = min(_BLOCK, start)
                start = file.seek(start - size)
                rest = file.read(size) + rest


def row_at(path: Path, step: int) -> Entry:
    """Return the row of a step from a file in which the steps rise, or an empty one."""
    rows = (parse_line(line) or {} for _, line in lines_from_end(path))
    row = next((r for r in rows if isinstance(r.get("step"), int) and r["step"] <= step), {})
    return row if row.get("step") == step else {}


class LineWriter:
    """Appends entries. What the disk refuses waits in memory and goes out with the next.

    It keeps the file open for reading, so that it can write all of it again if it is deleted.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting = bytearray()
        self._lock = threading.Lock()
        offset, last = next(lines_from_end(path), (0, b"\n"))
        if not last.endswith(b"\n"):
            os.truncate(path, offset)
        self._original = os.open(path if path.exists() else os.devnull, os.O_RDONLY)
        weakref.finalize(self, os.close, self._original).atexit = False

    def append(self, entries: list[Entry], *, wait: bool) -> None:
        """Add entries, or raise an `OSError`. With `wait`, return once they are on disk."""
        with self._lock:
            self._waiting += "".join(json.dumps(entry) + "\n" for entry in entries).encode()
            self._restore()
            durable.append(self.path, bytes(self._waiting), wait=wait)
            self._waiting.clear()

    def _restore(self) -> None:
        """Write the file again if it is gone, and hold the one that now has the name."""
        if is_same_file(self._original, self.path):
            return
        if not self.path.exists():
            durable.append(self.path, self._read_original(), wait=False)
        with self.path.open("rb") as file:
            os.dup2(file.fileno(), self._original, inheritable=False)

    def _read_original(self) -> bytes:
        with (
            contextlib.suppress(OSError),  # On NFS, a file that another machine deletes is gone.
            open(self._original, "rb", closefd=False) as file,
        ):
            file.seek(0)
            return file.read()
        return b""

    def cut(self, first_step: int) -> None:
        """Drop the entries from that step on. Their steps rise, so they are the last."""

        def stays(line: bytes) -> bool:
            step = (parse_line(line) or {}).get("step")
            return isinstance(step, int) and step < first_step

        with self._lock:
            lines = bytes(self._waiting).splitlines(keepends=True)
            self._waiting = bytearray().join(line for line in lines if stays(line))
            self._restore()
            end = None
            for offset, line in lines_from_end(self.path):
                if stays(line):
                    break
                end = offset
            if end is not None:
                os.truncate(self.path, end)
