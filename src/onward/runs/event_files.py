"""One folder of TensorBoard event files, which can be cut back to a step.

TensorBoard's own writer can only append, and importing it loads TensorFlow where that is
installed. So only its message types are used here.
"""

import bisect
import functools
import os
import re
import struct
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]

from onward.runs import durable

# Records can only be read forwards, so a file's size bounds the time that a cut takes.
_FILE_SIZE = 8 << 20
_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.onward\.from-step-([0-9]+)")
_HEADER, _FOOTER = 12, 4
_MANY = 32  # records of one size, from which on NumPy is the faster


class EventFolder:
    """Its events' steps never fall. Files that other writers put here are left alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._current: Path | None = None
        self._serial = max((serial for serial, _, _ in self._files()), default=0)

    def append(self, events: Sequence[Any]) -> None:
        if self._current is None or self._current.stat().st_size > _FILE_SIZE:
            self._begin_file(events[0].step)
        assert self._current
        durable.append(self._current, _records(events), wait=False)

    def cut(self, first_step: int) -> None:
        """Remove the events from that step on, and a record that a kill has torn."""
        removed = False
        for _, starts_at, path in reversed(self._files()):
            size = path.stat().st_size
            end = _end_before(path.read_bytes(), first_step) if starts_at < first_step else 0
            if end < size:
                os.truncate(path, end)  # An open reader would stall at a file that has gone.
                removed = True
            if end:
                break
        if removed:
            self._begin_file(first_step)

    def _begin_file(self, step: int) -> None:
        """A TensorBoard that is open has read what a cut removes. A new file's START event makes
        it forget every step from there on; it takes the very first START for no restart."""
        self._current, now = None, time.time()
        # Readers take the files in the order of their names.
        self._serial = max(self._serial + 1, int(now))
        path = self._folder / f"events.out.tfevents.{self._serial:010d}.onward.from-step-{step}"
        version = Event(wall_time=now, step=step, file_version="brain.Event:2")
        start = Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START))
        self._folder.mkdir(parents=True, exist_ok=True)
        durable.append(path, _records([version, start]), wait=False)
        self._current = path

    def _files(self) -> list[tuple[int, int, Path]]:
        """Each file's serial number, first step and path, oldest first."""
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        matches = filter(None, map(_NAME.fullmatch, names))
        return sorted((int(m[1]), int(m[2]), self._folder / m[0]) for m in matches)


def _end_before(content: bytes, step: int) -> int:
    """Where the whole records of earlier steps end."""
    bounds = [0]
    while (start := bounds[-1]) + _HEADER <= len(content):
        (size,) = struct.unpack_from("<Q", content, start)
        end = start + _HEADER + size + _FOOTER
        if end > len(content) or not content.startswith(_header(size), start):
            break
        bounds.append(end)

    def is_dropped(number: int) -> bool:
        data = content[bounds[number] + _HEADER : bounds[number + 1] - _FOOTER]
        is_sound = content.startswith(_checksum(data), bounds[number + 1] - _FOOTER)
        return not is_sound or Event.FromString(data).step >= step

    return bounds[bisect.bisect_left(range(len(bounds) - 1), True, key=is_dropped)]


def _records(events: Sequence[Any]) -> bytes:
    contents: list[bytes] = [event.SerializeToString() for event in events]
    by_size = defaultdict(list)
    for data in contents:
        by_size[len(data)].append(data)
    checksums: dict[bytes, bytes] = {}
    for alike in by_size.values():
        found = _checksums(alike) if len(alike) >= _MANY else map(_checksum, alike)
        checksums.update(zip(alike, found, strict=True))
    return b"".join(_header(len(data)) + data + checksums[data] for data in contents)


@functools.lru_cache(maxsize=1024)
def _header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + _checksum(length)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C of the TFRecord format."""
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return struct.pack("<I", _masked(crc))


def _checksums(alike: Sequence[bytes]) -> list[bytes]:
    """The same for records of one size, all at once. Most rows of a run make such records."""
    crcs, table = numpy.full(len(alike), 0xFFFFFFFF, numpy.int64), numpy.array(_CRC_TABLE)
    for column in numpy.frombuffer(b"".join(alike), numpy.uint8).reshape(len(alike), -1).T:
        crcs = table[(crcs ^ column) & 0xFF] ^ (crcs >> 8)
    return [struct.pack("<I", crc) for crc in _masked(crcs).tolist()]


def _masked(crc: Any) -> Any:
    crc = crc ^ 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
