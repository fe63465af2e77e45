"""How an attempt has ended on one machine, and what follows from those of several."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Whether a failure is worth another try: a pure function of the failures so far.


class FailureKind(enum.Enum):
    """How an attempt failed. Recovery goes by this, and never by the words of `Failure.cause`."""

    KILLED = enum.auto()  # by SIGKILL: from outside, or by the kernel for memory
    SIGNAL = enum.auto()  # by any other signal, such as a segmentation fault
    HANG = enum.auto()
    EXCEPTION = enum.auto()  # that the worker reported in a `Crash`
    EXIT_CODE = enum.auto()  # that the task does not accept, with no word of why
    MACHINE_LOST = enum.auto()  # no fault of the run's, so it does not count as a try
    SUPERVISOR = enum.auto()  # found by a supervisor or its job, not in how a worker ended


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
    signature: tuple[object, ...]
    kind: FailureKind = FailureKind.SUPERVISOR
    report: str = ""  # a traceback, or every thread's stack
    exit_code: int | None = None  # set if no restart can help
    planned: bool = False  # the restart is the cure, as after a decision
    training: bool = False  # whether the loop had begun
    suspect_until: int = 0
    rank: int = 0
    caused_by_peer: bool = False  # This rank has only lost another, or waited for it.
    kill: Kill | None = None


def repeats_without_progress(history: Sequence[Failure]) -> int:
    """How many tries in a row have ended at a spot where the run had failed, or first fails."""
    tries = 0
    for number in reversed(range(len(history))):
        failure = history[number]
        if not any(earlier.signature == failure.signature for earlier in history[:number]):
            return tries + (not failure.planned)
        tries += 1
    return tries


def should_restart(history: Sequence[Failure], max_restarts: int) -> bool:
    """`history` ends with the failure in question."""
    return history[-1].exit_code is None and repeats_without_progress(history) <= max_restarts


def still_relevant(history: Sequence[Failure], resumed_at: int) -> list[Failure]:
    """The run will not come past steps before the one that it goes on from."""
    return [failure for failure in history if failure.step >= resumed_at]


# How an attempt has ended on one machine, and what follows from those of several.


@dataclass(frozen=True)
class Outcome:
    """With nothing set, the workers were ended for something that happened on another machine."""

    done: int | None = None  # the exit code, if the task accepts it
    stop: int | None = None  # the exit code of a stop
    failure: Failure | None = None
    again: bool = False  # Nothing has failed, but other processes are to go on.


def combine(outcomes: Sequence[Outcome], loss: Failure | None) -> Outcome:
    """`outcomes` are in the order in which they were heard of; `loss` is that of a machine."""
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    if final := next((failure for failure in failures if failure.exit_code), None):
        return Outcome(failure=final)
    if not loss and all(outcome.done is not None for outcome in outcomes):
        return outcomes[0]
    if stop := max(outcome.stop or 0 for outcome in outcomes):
        return Outcome(stop=stop)
    # Those that wait for a machine that is lost seem to hang, or see their connections break.
    causes = [
        f for f in failures if not f.caused_by_peer and not (loss and f.kind is FailureKind.HANG)
    ]
    if cause := next(iter(causes), loss):
        return Outcome(failure=cause)
    if failures and not any(outcome.again for outcome in outcomes):
        return Outcome(failure=failures[0])
    return Outcome(again=True)
