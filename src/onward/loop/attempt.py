"""What a worker is given to work with, whether a supervisor gives it or the worker itself."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

import torch

from onward.config.settings import Settings
from onward.errors import announce
from onward.format import Seed
from onward.loop.position import Position
from onward.protocol.messages import ResumePoint
from onward.protocol.status import WorkerStatus
from onward.protocol.store_api import Store
from onward.runs.handle import FolderHandle
from onward.runs.lines import Entry
from onward.store.snapshots import SnapshotFiles
from onward.tensors.distributed.group import Group
from onward.tensors.readout import Backlog
from onward.tensors.seeds import READING, Generators, stream

E = TypeVar("E", bound=BaseException)


class Host(Protocol):
    """Whatever sees to the end of the script's process."""

    def end_now(self, error: BaseException) -> NoReturn:
        """End the process as if this exception had reached the top of the script."""


class SetUp:
    """Follows the script from `start` to its first loop, for a worker that can restart from there.

    This base class puts nothing off. In a subclass each call may return twice: in this process,
    and later in a fork, whose attempt has another `resume_point`.
    """

    def progress(self) -> None:
        """Hear that the script has made another part of its training."""

    def with_device(self, action: Callable[[], None]) -> None:
        """Do something that needs the device: now, or as soon as that is started."""
        action()

    def before_device(self) -> None:
        """Hear that the device is about to be used."""

    def before_use(self) -> None:
        """Hear that the device and the process group are about to be used."""

    def at_loop(self) -> None:
        """Hear that a loop is about to restore the state."""


@dataclass
class Attempt:
    """One life of one worker: its settings, its way to the store and the other ranks, its seeds.

    An attempt that goes on from saved state is *resuming* until the script has run up to the place
    where that state was taken. Nothing that it does meanwhile is journalled, logged or saved.

    An attempt is *over* once Onward has raised a stop, a restart or a failure. The script may catch
    that, to clean up. But if it comes back to train, its process is ended.
    """

    folder: FolderHandle
    settings: Settings
    device: torch.device
    store: Store
    status: WorkerStatus
    resume_point: ResumePoint
    supervised: bool
    group: Group
    first_format: int  # under which the run was begun
    host: Host | None = None  # None in a notebook, whose process is not Onward's to end
    position: Position = field(default_factory=Position)
    set_up: SetUp = field(default_factory=SetUp)

    def __post_init__(self) -> None:
        self.generators, READING.device = Generators(self.device), self.device
        self.set_root_seed(self.settings.seed)
        self.own_lanes = range(self.group.rank, self.settings.lanes, self.group.size)
        self.ended_by: BaseException | None = None  # set once it is over
        self.backlog = Backlog()  # It is worked off before any state is saved.
        self._decisions: dict[str, dict[int, list[Entry]]] = defaultdict(dict)
        self.go_on_from(self.resume_point)

    def go_on_from(self, point: ResumePoint) -> None:
        """Take up what the supervisor has for this attempt, in place of what it had for another."""
        self.resume_point = point
        # The state that the script is running up to. The core clears it on arrival.
        self.resume_target: SnapshotFiles | None = point.saved
        for by_step in self._decisions.values():
            by_step.clear()
        for decision in point.decisions:
            self._remember(decision)

    @property
    def is_resuming(self) -> bool:
        return self.resume_target is not None

    def say(self, text: str) -> None:
        """Tell the user something that every rank knows, once."""
        if self.group.is_rank_zero:
            announce(text)

    def end_with(self, error: E) -> E:
        """Note that the attempt is over, and return the error for the caller to raise."""
        if self.host:
            self.refuse_if_over()
        self.ended_by = error
        return error

    def refuse_if_over(self) -> None:
        """End the process if the script has caught what ended the attempt. It would do so again."""
        if self.ended_by:
            if self.host:
                self.host.end_now(self.ended_by)
            raise self.ended_by

    def set_root_seed(self, seed: int) -> None:
        """Set what all streams follow from: `--seed`, joined with the script's own if any."""
        self.root_seed = seed
        self.step_seeds = self.seeds(Seed.STEP)

    def seeds(self, *name: object) -> int:
        """Return the first seed of a named stream; see `format.Seed`."""
        return stream(self.root_seed, *name)

    def log_event(self, event: str, **facts: Any) -> None:
        """Add an event to the journal, at the current step unless `step` is given."""
        if not self.is_resuming:
            self.store.log_event(event, {"step": self.position.step, **facts})

    def decisions(self, event: str) -> dict[int, list[Entry]]:
        """Return the journalled decisions of one kind, by step. The dict stays up to date."""
        return self._decisions[event]

    def record_decision(self, event: str, all_know: bool = False, **facts: Any) -> None:
        """Put a decision on disk, which has to happen before it changes the result.

        With `all_know`, every rank makes this call, and rank 0 alone writes.
        """
        if self.group.is_rank_zero or not all_know:
            self.log_event(event, **facts)
        if not self.is_resuming:
            self._remember({"event": event, "step": self.position.step, **facts})

    def _remember(self, decision: Entry) -> None:
        self._decisions[decision["event"]].setdefault(decision["step"], []).append(decision)
