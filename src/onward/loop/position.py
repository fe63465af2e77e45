"""Where a run stands. Sample order and every random draw follow from this and the seed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Cursor:
    """How far one pass over a training loader has come."""

    number: int  # how many passes over this loader came before
    first_batch: int  # how many batches they held
    batches: int = 0
    samples: int = 0
    exhausted: bool = False


@dataclass
class Progress:
    """One training loader's passes."""

    passes: int = 0
    batches: int = 0
    open: list[Cursor] = field(default_factory=list)


@dataclass
class Position:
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
    loaders: dict[str, Progress] = field(default_factory=dict)
    turns: dict[str, int] = field(default_factory=dict)  # of each `run.steps` within this epoch
    # How often each thing has happened since the last step ended. Seeds and decisions refer to it.
    tally: dict[str, int] = field(default_factory=dict)

    def count(self, what: str) -> int:
        """Note one more occurrence, and return its number."""
        number = self.tally.get(what, 0)
        self.tally[what] = number + 1
        return number

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self.loaders = {
            name: Progress(saved["passes"], saved["batches"], [Cursor(**c) for c in saved["open"]])
            for name, saved in state["loaders"].items()
        }
