"""Keeps a run's own copy of the weights that it began with, and reads their journal event.

Saved state covers only what the script tracks. With this copy, an untracked teacher or anything
else that was derived from the weights is the same after a restart, even if the source is gone.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onward.errors import CheckpointError
from onward.format import Event, FileEntry
from onward.runs import durable
from onward.runs.journal import read_journal
from onward.runs.paths import STARTING_WEIGHTS, STATE_FILE, RunPaths
from onward.store.checkpoints import Checkpoints, Manifest, file_checksum

NAME = STARTING_WEIGHTS


@dataclass(frozen=True)
class Beginning:
    """Says where a run's starting weights came from."""

    source: str  # as the user wrote it
    path: str  # the checkpoint or file that this led to
    untracked: bool  # whether a module took weights that no snapshot holds
    is_this_launch: bool  # or the run is a fork, which never reads the source anew


def folder_of(paths: RunPaths) -> Path:
    return paths.checkpoints / NAME


def read_beginning(paths: RunPaths, asked: bool) -> Beginning | None:
    """Find the starting weights in the journal. None if the last start from step 0 had none."""
    last, is_this_launch, is_fork = None, False, False
    likely = asked or folder_of(paths).exists()
    for entry in read_journal(paths.journal):
        if entry["event"] == Event.WEIGHTS:
            last, is_this_launch = entry, True
        elif entry["event"] == Event.LAUNCH:
            is_this_launch = is_fork
        elif entry["event"] == Event.FORKED:
            is_fork = True
        elif not likely and entry["event"] == Event.CHECKPOINT:
            break  # Most runs have no weights, and their restarts need not read a long journal.
    if not last or not last.get("source"):
        return None
    return Beginning(last["source"], last["path"], last["untracked"], is_this_launch)


def write_copy(paths: RunPaths, write_state: Callable[[Path], None]) -> None:
    """Store the weights as a named checkpoint: checksummed, whole or absent, and never pruned."""
    checkpoints, draft = Checkpoints(paths.checkpoints), None
    try:
        draft = checkpoints.draft()
        file = draft / STATE_FILE
        write_state(file)
        durable.sync(file)
        entry = {FileEntry.SIZE: file.stat().st_size, FileEntry.CHECKSUM: file_checksum(file)}
        manifest = Manifest(
            step=0,
            epoch=0,
            epoch_ended=False,
            name=NAME,
            time=time.time(),
            metrics={},
            files={STATE_FILE: entry},
        )
        checkpoints.commit(draft, manifest)
    except OSError as error:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)
        raise CheckpointError(
            f"Cannot save {folder_of(paths).resolve()}: {error.strerror or error}. "
            "Make room or mend its permissions, and launch again."
        ) from None
