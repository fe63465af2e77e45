"""Where a run stands. Sample order and every random draw follow from this and the seed.

These are plain records. Anyone may read them; only `loop/core.py` writes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onward import format


@dataclass
class Cursor:
    """How far one pass over a training loader has come, in batches consumed, not fetched."""

    number: int  # how many passes over this loader came before
    first_batch: int  # how many batches they held
    batches: int = 0
    samples: int = 0
    exhausted: bool = False


@dataclass
class LoaderProgress:
    """One training loader's passes: how many were begun, and the cursors of the open ones."""

    passes: int = 0
    batches: int = 0
    open: list[Cursor] = field(default_factory=list)


@dataclass
class Position:
    """The finished steps and epochs, and the place in the script's current loop and passes."""

    step: int = 0
    epoch: int = 0
    epoch_began_at: int = 0  # the step
    # The script's loops are numbered from 0, and each counts its own steps and epochs.
    loop: int = -1
    loop_step: int = 0
    loop_epoch: int = 0
    loop_left: bool = False  # by `break`, and so for good
    # A pass is labelled with its loader's name and a count, such as "train#0".
    within: str | None = None  # the pass that was about to go on; None at the top of an epoch
    cut: str | None = None  # the pass that a bound on the steps has cut short
    loaders: dict[str, LoaderProgress] = field(default_factory=dict)
    steps_in_epoch: dict[str, int] = field(default_factory=dict)  # of each inner `run.steps`
    # How often each thing has happened since the last step ended. Seeds and decisions refer to it.
    tally: dict[str, int] = field(default_factory=dict)
    # Not stored. It rises whenever the run moves on, which tells whether a snapshot is stale.
    revision: int = 0


def dump_position(position: Position) -> dict[str, Any]:
    """Return the position as it is stored."""
    loaders = {
        name: format.LOADER_PROGRESS.dump(
            progress, open=[format.CURSOR.dump(cursor) for cursor in progress.open]
        )
        for name, progress in position.loaders.items()
    }
    return format.POSITION.dump(position, loaders=loaders)


def parse_position(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes of a stored position."""
    attributes = format.POSITION.load(stored)
    loaders = {}
    for name, saved in attributes["loaders"].items():
        progress = format.LOADER_PROGRESS.load(saved)
        cursors = [Cursor(**format.CURSOR.load(cursor)) for cursor in progress.pop("open")]
        loaders[name] = LoaderProgress(**progress, open=cursors)
    return {**attributes, "loaders": loaders}
