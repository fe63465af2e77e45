"""What a worker is given to work with, whether a supervisor gives it or the worker itself."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onward.config.settings import Settings
from onward.errors import announce
from onward.loop.position import Position
from onward.protocol.messages import ResumePoint
from onward.protocol.status import WorkerStatus
from onward.protocol.store_api import Store
from onward.runs.lines import Entry
from onward.store.snapshots import SnapshotFiles
from onward.tensors.distributed.group import Group
from onward.tensors.seeds import Generators, stream


@dataclass
class Attempt:
    dir: Path
    settings: Settings
    device: torch.device
    store: Store
    status: WorkerStatus
    plan: ResumePoint
    supervised: bool
    group: Group
    position: Position = field(default_factory=Position)

    def __post_init__(self) -> None:
        self.generators = Generators(self.device)
        self.own_lanes = range(self.group.rank, self.settings.lanes, self.group.size)
        # Set while the script runs code again that led up to this state. Nothing it does counts.
        self.catching_up_to: SnapshotFiles | None = self.plan.saved
        self.suspect_until = self.plan.suspect_until
        self._decisions: dict[str, dict[int, list[Entry]]] = defaultdict(dict)
        for decision in self.plan.decisions:
            self._remember(decision)

    def say(self, text: str) -> None:
        """Tell the user something that every rank knows."""
        if self.group.is_rank_zero:
            announce(text)

    def seeds(self, *name: object) -> int:
        """The first of a named sequence of seeds."""
        return stream(self.settings.seed, *name)

    def decisions(self, event: str) -> dict[int, list[Entry]]:
        """The journalled decisions of one kind, by step. The dict stays up to date."""
        return self._decisions[event]

    def record_decision(self, event: str, all_know: bool = False, **facts: Any) -> None:
        """Put a decision on disk, once if all ranks know it. Only then may it change the result."""
        if not self.catching_up_to:
            facts = {"step": self.position.step, **facts}
            if self.group.is_rank_zero or not all_know:
                self.store.log_event(event, facts)
            self._remember({"event": event, **facts})

    def _remember(self, decision: Entry) -> None:
        self._decisions[decision["event"]].setdefault(decision["step"], []).append(decision)
