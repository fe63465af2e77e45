"""What ranks other than 0 have in place of a keeper. Rank 0 logs and saves for all."""

from collections.abc import Callable
from typing import Any

from onward.runs.lines import Entry


class Follower:
    def __init__(self, note: Callable[[str, Entry], None]) -> None:
        self.note = note  # A rank journals its own lessons, since no other knows of them in time.

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: None
