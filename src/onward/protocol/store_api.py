"""What ranks other than 0 have in place of a store. Rank 0 logs and saves for all."""

from collections.abc import Callable
from typing import Any

from onward.runs.lines import Entry


class NonZeroRankStore:
    def __init__(self, log_event: Callable[[str, Entry], None]) -> None:
        self.log_event = (
            log_event  # A rank journals its own decisions, since no other knows of them in time.
        )

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: None
