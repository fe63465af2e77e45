"""What the supervisor needs from whoever shows a run to the user."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Status:
    step: int
    last_step: int | None  # where the current loop will end, if that is known
    epoch: int
    metrics: Mapping[str, object]


class Display(Protocol):
    def write(self, descriptor: int, data: bytes) -> None:
        """Pass output on to standard output (1) or standard error (2). Any thread may call this."""

    def show(self, status: Status | None) -> str | None:
        """Called several times a second. Returns a line of progress when one is due for the log."""
