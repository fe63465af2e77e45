"""Lets whatever reads a run folder read a mirror's URL, through a temporary copy of the run.

Another process downloads it, `onward.mirror.copy`. The client of the object store starts threads
and does not survive a fork, and a training script is forked for every restart.
"""

import contextlib
import enum
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from onward.config.settings import MIRROR_SCHEMES, mirror_url
from onward.errors import WRONG_USAGE, OnwardError, UsageError

_copies: dict[Path, tempfile.TemporaryDirectory[str]] = {}
_urls: dict[Path, str] = {}  # Of discarded copies too, since an error may still name one.


class Extent(enum.Enum):
    """Says how much of a run is downloaded. The state files that are not are there, but hollow."""

    OUTLINE = "outline"  # enough to look at it: no weights
    CHECKPOINT = "checkpoint"  # one checkpoint, or the one before if that is damaged
    STATE = "state"  # all that a run needs to go on from one step, or from the newest
    WHOLE = "whole"


def is_url(spec: object) -> bool:
    return isinstance(spec, str) and spec.startswith(tuple(f"{s}://" for s in MIRROR_SCHEMES))


def local_copy(url: str, extent: Extent, choice: Mapping[str, object] | None = None) -> Path:
    """Download a run to a folder that lasts until `discard`, or until this process ends.

    `choice` has the `name`, `epoch` or `step` of the checkpoint that is wanted.
    """
    try:
        checked = mirror_url(url)
    except ValueError as expected:
        raise UsageError(f"The URL is no mirror's; expected {expected}.") from None
    scratch = tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True)
    folder = Path(scratch.name, "run")
    _copies[folder], _urls[folder] = scratch, str(checked)
    words = [str(checked), str(folder), extent.value, json.dumps(dict(choice or {}), default=int)]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "onward.mirror.copy", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        discard(folder)
        kind = UsageError if done.returncode == WRONG_USAGE else OnwardError
        raise kind(done.stdout.strip() or f"The download of {url} has died.")
    return folder


def with_urls(text: object) -> str:
    """Name each temporary copy in a path or a message by its URL, which is what the user knows."""
    shown = str(text)
    for folder, url in _urls.items():
        shown = shown.replace(str(folder), url)
    return shown


@contextlib.contextmanager
def read_once(folder: Path) -> Iterator[None]:
    """Discard a folder after the block. An error from within names its URL in its place."""
    try:
        yield
    except OnwardError as error:
        if folder in _urls:
            error.args = (with_urls(error),)
        raise
    finally:
        discard(folder)


def discard(folder: Path) -> None:
    """Delete a folder if it is from `local_copy`. Files that are open or mapped stay readable."""
    if scratch := _copies.pop(folder, None):
        scratch.cleanup()
