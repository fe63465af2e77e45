"""Builds TensorBoard's events, and keeps them in files that can be cut back to a step.

TensorBoard's `RecordWriter` frames the records. Its `EventFileWriter` is not used: that loads
TensorFlow where it is installed, and can only append, so a reader that does not purge would see
the steps before a rollback twice.
"""

import ast
import bisect
import contextlib
import functools
import io
import os
import re
import shlex
import struct
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.types_pb2 import DT_STRING  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from onward.config.layers import dump
from onward.errors import OnwardError
from onward.runs import durable
from onward.runs.lines import Entry
from onward.runs.paths import RunPaths
from onward.runs.record import read_record
from onward.runs.secrets import Blanker
from onward.runs.series import numbers_in, split_name
from onward.runs.vis import is_image

_NO_LOADER = "script"  # the folder for names without a slash

# Records can only be read forwards, so a file's size bounds the time that a cut takes.
_FILE_SIZE = 8 << 20
_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.onward\.from-step-([0-9]+)")
_HEADER, _FOOTER = 12, 4  # bytes around a record's data; the header begins with its length


def row_events(paths: RunPaths, row: Entry, wall_time: float) -> dict[str, Any]:
    """Build an event for each loader that the row names. Tags are alike, so curves overlay."""
    events: dict[str, Any] = {}
    adders: dict[str, Any] = {}  # Each look-up inside a message makes a new Python object.
    step = row["step"]

    def add(name: str) -> Any:
        loader, tag = _folder_and_tag(name)
        if loader not in events:
            events[loader] = Event(wall_time=wall_time, step=step)
            adders[loader] = events[loader].summary.value.add
        return adders[loader](tag=tag)

    for name, number in numbers_in(row):
        add(name).simple_value = number
    for name, value in row.items():
        if not isinstance(value, str):
            continue
        if is_image(name, step, value):
            with contextlib.suppress(OSError, struct.error):  # Someone has tidied `vis/`.
                png = (paths.root / value).read_bytes()
                width, height = struct.unpack_from(">II", png, 16)
                image = add(name).image
                image.width, image.height, image.encoded_image_string = width, height, png
        else:
            _set_text(add(name), value)
    return events


@functools.lru_cache(maxsize=4096)
def _folder_and_tag(name: str) -> tuple[str, str]:
    loader, tag = split_name(name)
    return loader or _NO_LOADER, _utf8(tag).decode()


def launch_event(
    paths: RunPaths, step: int, command: Sequence[str], config: Mapping[Any, Any], wall_time: float
) -> Any:
    """Build the event with a launch's command, config and description, without secrets."""
    texts = {"command": shlex.join(command), "config": dump(config)}
    if description := config.get("description") or _docstring(paths):
        texts["description"] = str(description)
    event = Event(wall_time=wall_time, step=step)
    for tag, text in texts.items():
        _set_text(event.summary.value.add(tag=tag), Blanker().text(text))
    return event


def _docstring(paths: RunPaths) -> str | None:
    """Read the docstring of the run's script, if it has a script."""
    with contextlib.suppress(OnwardError, OSError, SyntaxError, ValueError):
        command = read_record(paths.record).command
        for word in command.words[:1]:
            if ".py" in word:
                script = Path(command.cwd, word.rpartition(".py")[0] + ".py")
                return ast.get_docstring(ast.parse(script.read_bytes()))
    return None


def _set_text(value: Any, text: str) -> None:
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    # TensorBoard renders Markdown, in which only an indented block stays as it was written.
    value.tensor.string_val.append(_utf8(textwrap.indent(text, "    ")))


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class EventFolder:
    """Appends events, in rising order of steps, to one folder. Others' files are left alone."""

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
        """Begin a file with a START event, which makes a reader forget the steps from here on.

        An open TensorBoard has already read what a cut removes. It takes the very first START for
        no restart, so the first file needs one too.
        """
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
        """List each file's serial number, first step and path, oldest first."""
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        matches = filter(None, map(_NAME.fullmatch, names))
        return sorted((int(m[1]), int(m[2]), self._folder / m[0]) for m in matches)


def _end_before(content: bytes, step: int) -> int:
    """Return the offset at which the sound records of earlier steps end."""
    bounds = [0]
    while (start := bounds[-1]) + _HEADER <= len(content):
        (size,) = struct.unpack_from("<Q", content, start)
        end = start + _HEADER + size + _FOOTER
        if end > len(content):
            break
        bounds.append(end)

    def is_dropped(number: int) -> bool:
        record = content[bounds[number] : bounds[number + 1]]
        data = record[_HEADER:-_FOOTER]
        return record != _framed([data]) or Event.FromString(data).step >= step

    return bounds[bisect.bisect_left(range(len(bounds) - 1), True, key=is_dropped)]


def _records(events: Sequence[Any]) -> bytes:
    return _framed([event.SerializeToString() for event in events])


def _framed(contents: Sequence[bytes]) -> bytes:
    """Frame records in memory, so that one append writes all of them or none."""
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for data in contents:
        writer.write(data)
    return buffer.getvalue()
