"""Stores logged images as `vis/<name>/step-NNNNNNNNN.png`. A row of metrics holds the path."""

import contextlib
import os
import re
import zlib
from pathlib import Path

from onward.runs import durable
from onward.runs.paths import RunPaths, step_name, step_of

_UNFIT = re.compile(r"^\.|[^\w .+=@,-]")
_LONGEST = 50  # characters, of up to four bytes each


def folder_name(text: str) -> str:
    """Make a name that stays inside its parent, and that differs for different texts."""
    name = _UNFIT.sub("_", text)[:_LONGEST]
    if name and name == text:
        return name
    return f"{name}-{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def image_path(name: str, step: int) -> str:
    """Return an image's path, relative to the run folder."""
    folder = RunPaths(Path()).vis.joinpath(*map(folder_name, name.split("/")))
    return (folder / f"{step_name(step)}.png").as_posix()


def is_image(name: str, step: int, value: str) -> bool:
    """Tell whether a logged text is the path of the image with this name and step."""
    return value.endswith(".png") and value == image_path(name, step)


def write_image(path: Path, png: bytes) -> None:
    """Write an image whole or not at all, without making the training wait for the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    try:
        draft.write_bytes(png)
        durable.rename(draft, path, wait=False)
    finally:
        draft.unlink(missing_ok=True)


def drop_images_after(paths: RunPaths, step: int) -> None:
    """Delete the images of later steps. This step's stay, as the snapshot holds their row."""
    for folder, _, names in os.walk(paths.vis):
        for name in names:
            if name.endswith(".png") and (step_of(name.removesuffix(".png")) or 0) > step:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, name))
