"""What TensorBoard shows for a row of metrics, and for a launch."""

import ast
import contextlib
import functools
import shlex
import struct
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.compat.proto.types_pb2 import DT_STRING  # type: ignore[import-untyped]

from onward.config.layers import dump
from onward.errors import OnwardError
from onward.runs.lines import Entry
from onward.runs.paths import RunPaths
from onward.runs.provenance import without_secrets
from onward.runs.record import read_record
from onward.runs.series import numbers_in, split_name
from onward.runs.vis import is_image

_NO_LOADER = "script"


def row_events(paths: RunPaths, row: Entry, wall_time: float) -> dict[str, Any]:
    """An event for each loader that the row names. Their tags are alike, so curves overlay."""
    events: dict[str, Any] = {}
    adders: dict[str, Any] = {}  # Each look-up inside a message makes a new Python object.
    step = row["step"]

    def add(name: str) -> Any:
        loader, tag = _place(name)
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
def _place(name: str) -> tuple[str, str]:
    loader, tag = split_name(name)
    return loader or _NO_LOADER, _utf8(tag).decode()


def launch_event(
    paths: RunPaths, step: int, command: Sequence[str], config: Mapping[Any, Any], wall_time: float
) -> Any:
    texts = {"command": shlex.join(command), "config": dump(config)}
    if description := config.get("description") or _docstring(paths):
        texts["description"] = str(description)
    event = Event(wall_time=wall_time, step=step)
    for tag, text in texts.items():
        _set_text(event.summary.value.add(tag=tag), without_secrets(_utf8(text).decode()))
    return event


def _docstring(paths: RunPaths) -> str | None:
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
