"""Finds out whether a SIGKILL was for memory, and learns from it if so.

A needless split would change the result, so memory is blamed only on evidence of memory.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from onward.format import Event
from onward.protocol.messages import Leak
from onward.runs.journal import Journal
from onward.store.free_memory import SHORTEST_PAUSE, free_memory, kernel_kills, pause_for
from onward.supervisor.failures import Failure, MemoryEvidence

_RECENT = 15.0  # seconds; a large process takes a while to die
_SHORT = 0.1  # the share of the memory that is free


class MemoryWatch:
    """Follows the machine's memory during one attempt, as it is free again after a kill."""

    def __init__(self) -> None:
        self._kills = kernel_kills()
        self._look_at = time.monotonic() + SHORTEST_PAUSE
        self._counted_at = self._short_at = -math.inf

    def tick(self) -> None:
        """Look at the memory, if that is due."""
        if (now := time.monotonic()) >= self._look_at:
            free = free_memory()
            self._look_at = now + pause_for(free.size)
            self._count_kills()
            if free.share < _SHORT:
                self._short_at = now

    def evidence(self) -> MemoryEvidence:
        """Return what was seen lately. An older kill for memory was that of another process."""
        self._count_kills()
        since = time.monotonic() - _RECENT
        if self._counted_at > since:
            return MemoryEvidence.COUNTED
        return MemoryEvidence.SHORT if self._short_at > since else MemoryEvidence.NONE

    def _count_kills(self) -> None:
        if (kills := kernel_kills()) > self._kills:
            self._kills, self._counted_at = kills, time.monotonic()


def blame_memory(failure: Failure, history: Sequence[Failure], journal: Journal) -> Failure:
    """Journal that the piece in flight is too large, if a SIGKILL was evidently for memory.

    The evidence is that the kernel has counted a kill for memory, or that the same work was killed
    twice with the memory nearly full. Returns the failure, which is a planned restart if there is
    now a decision to replay, or a leak to win back.
    """
    kill = failure.kill
    if not kill or kill.memory is MemoryEvidence.NONE:
        return failure
    if kill.memory is MemoryEvidence.COUNTED:
        cause = "killed by the kernel for memory"
    elif any(e.kill == kill and e.signature[:2] == failure.signature[:2] for e in history):
        cause = "killed again, likely for memory"
    else:
        return failure
    failure = replace(failure, from_outside=False)
    if kill.is_leaking:
        cause += ", which had grown step by step"
        return replace(failure, cause=cause, planned=True, leak=Leak(failure.step))
    if not kill.piece:
        advice = ", which no split of a batch would save: lower num_workers, or ask for more"
        return replace(failure, cause=cause + advice if failure.training else cause)
    journal.write(Event.OUT_OF_MEMORY, **kill.piece, restart=True)
    cause += f", with a batch of size {kill.piece['size']:,.0f}"
    return replace(failure, cause=cause, planned=True)
