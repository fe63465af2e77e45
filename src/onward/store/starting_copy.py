"""A run's own copy of the weights that it began with, and what the journal says of them.

Saved state covers only what the script tracks. With this copy, an untracked teacher or anything
else that was derived from the weights is the same after a restart, even if the source is gone.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onward.errors import CheckpointError
from onward.runs import durable
from onward.runs.journal import read_journal
from onward.runs.paths import STATE_FILE, RunPaths
from onward.store.checkpoints import Checkpoints
from onward.store.manifest import Manifest, file_checksum

NAME = "starting-weights"
EVENT = "weights"


@dataclass(frozen=True)
class Beginning:
    source: str  # as the user wrote it
    path: str  # the checkpoint or file that this led to
    untracked: bool  # whether a module took weights that no snapshot holds
    is_this_launch: bool


def folder_of(paths: RunPaths) -> Path:
    return paths.checkpoints / NAME


def read_beginning(paths: RunPaths, asked: bool) -> Beginning | None:
    """None if the run's last start from step 0 was without weights."""
    last, is_this_launch = None, False
    likely = asked or folder_of(paths).exists()
    for entry in read_journal(paths.journal):
        if entry["event"] == EVENT:
            last, is_this_launch = entry, True
        elif entry["event"] == "launch":
            is_this_launch = False
        elif not likely and entry["event"] == "checkpoint":
            break  # Most runs have no weights, and their restarts need not read a long journal.
    if not last or not last.get("source"):
        return None
    return Beginning(last["source"], last["path"], last["untracked"], is_this_launch)


def write_copy(paths: RunPaths, write_state: Callable[[Path], None]) -> None:
    """It is a named checkpoint, so it is checksummed, appears whole and is never pruned."""
    checkpoints, draft = Checkpoints(paths.checkpoints), None
    try:
        draft = checkpoints.draft()
        write_state(file := draft / STATE_FILE)
        durable.sync(file)
        files = {STATE_FILE: {"bytes": file.stat().st_size, "xxh3": file_checksum(file)}}
        checkpoints.commit(draft, Manifest(0, 0, False, NAME, time.time(), {}, files))
    except OSError as error:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)
        raise CheckpointError(
            f"Cannot save {folder_of(paths)}: {error.strerror or error}. "
            "Make room or mend its permissions, and launch again."
        ) from None
