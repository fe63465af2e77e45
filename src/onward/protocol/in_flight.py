"""Leaves the piece in flight on disk, where a kill for memory ends the supervisor too.

Kubernetes sets `memory.oom.group`, so the kernel kills the whole container. Nobody is left to
journal that the piece was too large, and each new launch would meet the same batch again.
"""

import contextlib
import json
from typing import Any

from onward.format import DECISION_FACTS, Event
from onward.protocol.status import WorkerStatus
from onward.runs.folder import RunFolder
from onward.store.free_memory import free_memory, is_killed_as_a_group

_TIGHT = 0.5  # of the memory; with more of it free, the piece in flight is under no suspicion
_FACTS = {"step", *DECISION_FACTS[Event.OUT_OF_MEMORY]}


class InFlightNote:
    """Keeps a file that names rank 0's piece while memory is tight, and learns from an old one.

    The file has two lines: the piece that the launch before died with, and the one in flight. The
    kernel's count of its kills goes with the container. So the evidence of memory is that two
    launches have died with the same piece.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._is_needed = folder, is_killed_as_a_group()
        self._has_warned = False
        earlier, self._last = self._read()
        if self._last and self._last == earlier:
            folder.journal.write(Event.OUT_OF_MEMORY, **self._last, restart=True)
            folder.say(
                f"two launches were killed at step {self._last['step']}, likely for memory, with "
                f"a batch of size {self._last['size']:,.0f}; it will be split"
            )
            self._last = None
        self._noted: dict[str, Any] | None = None
        self._write()

    def update(self, status: WorkerStatus) -> None:
        """Bring the file up to date. Call this many times a second."""
        if not (self._is_needed and status.began):
            return
        if not self._has_warned:
            self._has_warned = True
            self._folder.say(
                "memory.oom.group is set, so a kill for memory ends the whole container, and the "
                "steps since the last checkpoint are lost. Have the job launched again on failure."
            )
        piece = status.piece_in_flight() if free_memory().share < _TIGHT else None
        if piece != self._noted:
            self._noted = piece
            self._write()

    def close(self) -> None:
        """Remove the file, as this launch has come to an orderly end."""
        self._last = self._noted = None
        self._write()

    def _read(self) -> list[dict[str, Any] | None]:
        with contextlib.suppress(OSError, ValueError):
            pieces = list(map(json.loads, self._folder.paths.in_flight.read_text().splitlines()))
            if len(pieces) == 2:
                return [piece if _is_piece(piece) else None for piece in pieces]
        return [None, None]

    def _write(self) -> None:
        path = self._folder.paths.in_flight
        with contextlib.suppress(OSError):  # The page cache outlives the container: no sync.
            if self._last or self._noted:
                path.write_text(f"{json.dumps(self._last)}\n{json.dumps(self._noted)}\n")
            else:
                path.unlink(missing_ok=True)


def _is_piece(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() == _FACTS
        and all(isinstance(number, int | float) for number in value.values())
    )
