"""Finds the checkpoints of a `cycle` or `splits` run, which its program keeps in another folder."""

import contextlib
import glob
import itertools
import json
import os
from pathlib import Path

from onward.errors import OnwardError
from onward.format import SHARD_RECEIPT, JobKind, JobOption
from onward.runs.find import LATEST
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.store.foreign import folders

# dcm-net's file for each epoch.
EPOCH_FILES = "checkpoint-epoch*.pth"
# What `splits` leaves in the folder of each shard that it has finished.
RECEIPT = ".onward-finished.json"


def choose_files(
    place: Path, name: str | None, epoch: int | None, step: int | None = None
) -> list[Path]:
    """Choose as `folders.choose_files` does, also where `place` is a `cycle` or `splits` run.

    A name or an epoch is looked for beside the newest checkpoint, and so in the last shard.
    """
    if not (saved := saved_by_program(place)):
        return folders.choose_files(place, name, epoch, step)
    if name in (None, LATEST) and epoch is None and step is None:
        return saved
    # `cycle` takes the first number in a name for its epoch, labelled or not.
    numbered = [path for path in saved if folders.number_of(path)[:1] == (epoch,)]
    return numbered[:1] or folders.choose_files(saved[0].parent, name, epoch, step)


def saved_by_program(run: Path) -> list[Path]:
    """List the checkpoint of each finished epoch or shard, newest first. Other runs have none."""
    try:
        command = read_record(RunPaths(run).record).command
    except OnwardError:
        return []
    if not (output := command.options.get(JobOption.OUTPUT)):
        return []
    if command.kind == JobKind.CYCLE:
        return _of_epochs(command, output)
    return _of_shards(Path(output))


def _of_epochs(command: Command, output: str) -> list[Path]:
    default = os.path.join(glob.escape(output), EPOCH_FILES)
    pattern = command.options.get(JobOption.CHECKPOINTS) or default
    found = folders.matching(pattern, Path(command.cwd))
    return [path for path in found if folders.number_of(path) and path.suffix != ".txt"]


def _of_shards(output: Path) -> list[Path]:
    found: list[Path] = []
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # at the first unfinished
        for folder in (output / f"run{number}" for number in itertools.count()):
            receipt = SHARD_RECEIPT.load(dict(json.loads((folder / RECEIPT).read_bytes())))
            found.append(folder / receipt["checkpoint"])
    return found[::-1]
