"""What a worker is given to work with, whether a supervisor gives it or the worker itself."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onward.config.settings import Settings
from onward.errors import announce
from onward.frameworks.distributed.group import Group
from onward.frameworks.seeds import Generators, stream
from onward.loop.position import Position
from onward.protocol.board import Board
from onward.protocol.messages import Plan
from onward.runs.lines import Entry
from onward.store.keeper import Keeper, Place


@dataclass
class Attempt:
    dir: Path
    settings: Settings
    device: torch.device
    keeper: Keeper
    board: Board
    plan: Plan
    supervised: bool
    group: Group
    position: Position = field(default_factory=Position)

    def __post_init__(self) -> None:
        self.generators = Generators(self.device)
        self.own_lanes = range(self.group.rank, self.settings.lanes, self.group.size)
        # Set while the script runs code again that led up to this state. Nothing it does counts.
        self.catching_up_to: Place | None = self.plan.saved
        self.suspect_until = self.plan.suspect_until
        self._lessons: dict[str, dict[int, list[Entry]]] = defaultdict(dict)
        for lesson in self.plan.lessons:
            self._remember(lesson)

    def say(self, text: str) -> None:
        """Tell the user something that every rank knows."""
        if self.group.leads:
            announce(text)

    def seeds(self, *name: object) -> int:
        """The first of a named sequence of seeds."""
        return stream(self.settings.seed, *name)

    def lessons(self, event: str) -> dict[int, list[Entry]]:
        """The journalled lessons of one kind, by step. The dict stays up to date."""
        return self._lessons[event]

    def learn(self, event: str, all_know: bool = False, **facts: Any) -> None:
        """Put a lesson on disk, once if all ranks know it. Only then may it change the result."""
        if not self.catching_up_to:
            facts = {"step": self.position.step, **facts}
            if self.group.leads or not all_know:
                self.keeper.note(event, facts)
            self._remember({"event": event, **facts})

    def _remember(self, lesson: Entry) -> None:
        self._lessons[lesson["event"]].setdefault(lesson["step"], []).append(lesson)
