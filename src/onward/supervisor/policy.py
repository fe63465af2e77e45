"""Whether a failure is worth another try: a pure function of the failures so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kill:
    """What is known about a SIGKILL, to tell whether it was for memory."""

    counted: bool  # by the kernel, as one for memory
    piece: dict[str, Any] | None  # of a batch, if one was in flight


@dataclass(frozen=True)
class Failure:
    cause: str  # one line, for the user
    step: int
    # Where and how it struck. Equal spots mean that the same thing has happened again.
    spot: tuple[object, ...]
    report: str = ""  # a traceback, or every thread's stack
    exit_code: int | None = None  # set if no restart can help
    planned: bool = False  # the restart is the cure, as after a lesson
    training: bool = False  # whether the loop had begun
    suspect_until: int = 0
    rank: int = 0
    secondhand: bool = False  # This rank has only lost another, or waited for it.
    is_hang: bool = False
    kill: Kill | None = None
    preempted: bool = False  # A machine was lost, which is no fault of the run's.


def tries_in_vain(history: Sequence[Failure]) -> int:
    """How many tries in a row have ended at a spot where the run had failed, or first fails."""
    tries = 0
    for number in reversed(range(len(history))):
        failure = history[number]
        if not any(earlier.spot == failure.spot for earlier in history[:number]):
            return tries + (not failure.planned)
        tries += 1
    return tries


def should_restart(history: Sequence[Failure], max_restarts: int) -> bool:
    """`history` ends with the failure in question."""
    return history[-1].exit_code is None and tries_in_vain(history) <= max_restarts


def still_relevant(history: Sequence[Failure], resumed_at: int) -> list[Failure]:
    """The run will not come past steps before the one that it goes on from."""
    return [failure for failure in history if failure.step >= resumed_at]
