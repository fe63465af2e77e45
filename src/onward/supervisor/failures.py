"""Describes how an attempt has ended, and decides whether to restart. All of it is pure."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onward.format import FailedBy
from onward.protocol.messages import Forking, Leak

# So many kills in a row that get no further are no accident: something lies in wait for the run.
MOST_KILLS = 30
# A fault comes soon after a restart if it is within the first few steps, or within the second
# number and after just as many as the last time.
_SOON, _SOON_IF_REGULAR = 3, 20
_DEVICE_PAUSES = (5.0, 15.0, 45.0, 60.0)


class FailureKind(enum.Enum):
    """How an attempt failed. Recovery goes by this, and never by the words of `Failure.cause`."""

    KILLED = FailedBy.KILLED  # by SIGKILL: from outside, or by the kernel for memory
    SIGNAL = FailedBy.SIGNAL  # by any other signal, such as a segmentation fault
    HANG = FailedBy.HANG
    EXCEPTION = FailedBy.EXCEPTION  # that the worker reported in a `Crash`
    EXIT_CODE = FailedBy.EXIT_CODE  # that the task does not accept, with no word of why
    DEVICE = FailedBy.DEVICE  # an exception before the loop, as the GPU cannot be set up
    MACHINE_LOST = FailedBy.MACHINE_LOST  # no fault of the run's, so it does not count as a try
    SUPERVISOR = FailedBy.SUPERVISOR  # found by a supervisor or a job, not by a worker's end


class MemoryEvidence(enum.Enum):
    """What was seen of the machine's memory just before a kill."""

    NONE = enum.auto()
    SHORT = enum.auto()  # It had nearly run out, which is when a daemon such as earlyoom kills.
    COUNTED = enum.auto()  # The kernel has counted a kill for memory.


@dataclass(frozen=True)
class KillEvidence:
    """What is known about a SIGKILL, to tell whether it was for memory."""

    memory: MemoryEvidence
    piece: dict[str, Any] | None  # of a batch, if one was in flight in the host's memory
    is_leaking: bool = False  # The memory had been growing.


@dataclass(frozen=True)
class Failure:
    """Why an attempt has failed, where, and what the next one has to know."""

    cause: str  # one line, for the user
    step: int
    # Where and how it struck: equal signatures mean that the same thing has happened again.
    # It begins with the step, and is empty if no worker is at fault.
    signature: tuple[object, ...]
    kind: FailureKind = FailureKind.SUPERVISOR
    report: str = ""  # a traceback, or every thread's stack
    exit_code: int | None = None  # set if no restart can help
    planned: bool = False  # the restart is the cure, as after a decision
    training: bool = False  # whether the loop had begun
    suspect_until: int = 0  # as in `ResumePoint`
    rank: int = 0
    caused_by_peer: bool = False  # This rank has only lost another, or waited for it.
    kill: KillEvidence | None = None
    leak: Leak | None = None  # as in `ResumePoint`
    from_outside: bool = False  # a kill that nothing in the run explains
    # What has gone wrong, whatever the step. Empty unless it may be a bug of the script's.
    fault: tuple[object, ...] = ()
    steps_made: int = 0  # by the attempt
    in_a_row: int = 1  # attempts that this fault has ended; see `following`


def following(previous: Failure | None, failure: Failure) -> Failure:
    """Count a failure as one more in a row, if its fault has come back soon after the restart.

    Some bugs strike at the second step of any process, such as a missing `detach`. Restarts would
    carry the run past them one step at a time, to a result that the script cannot give.
    """
    if not (previous and failure.training and failure.fault and failure.fault == previous.fault):
        return failure
    is_regular = previous.steps_made == failure.steps_made <= _SOON_IF_REGULAR
    if is_regular or failure.steps_made <= _SOON:
        return replace(failure, in_a_row=previous.in_a_row + 1)
    return failure


def repeats_without_progress(history: Sequence[Failure]) -> int:
    """Count the tries in a row that have got no further.

    Those are the trailing failures that repeat an earlier signature, plus the one before them
    unless it was a planned restart, or else those that are `in_a_row`. Kills from outside are
    counted apart from all other failures.
    """
    last = history[-1]
    alike = [failure for failure in history if failure.from_outside == last.from_outside]
    return max(_repeats(alike), last.in_a_row if last.fault else 0)


def _repeats(history: Sequence[Failure]) -> int:
    tries = 0
    for number in reversed(range(len(history))):
        failure = history[number]
        if not any(earlier.signature == failure.signature for earlier in history[:number]):
            return tries if failure.planned else tries + 1
        tries += 1
    return tries


def should_restart(history: Sequence[Failure], max_restarts: int) -> bool:
    """Decide whether the last failure in `history` is worth another try."""
    last = history[-1]
    if last.from_outside and max_restarts:
        max_restarts = max(max_restarts, MOST_KILLS - 1)
    return last.exit_code is None and repeats_without_progress(history) <= max_restarts


def is_last_try(history: Sequence[Failure], max_restarts: int) -> bool:
    """Tell whether the run fails for good if the last failure in `history` comes once more."""
    return bool(history) and not should_restart([*history, history[-1]], max_restarts)


def pause_before_restart(history: Sequence[Failure]) -> float:
    """Return the seconds to wait. A driver may need them to free or to reset a GPU."""
    if not history or history[-1].kind is not FailureKind.DEVICE:
        return 0.0
    return _DEVICE_PAUSES[min(repeats_without_progress(history), len(_DEVICE_PAUSES)) - 1]


def safe_forking(history: Sequence[Failure], max_restarts: int) -> Forking:
    """Decide how late the attempt after the last failure in `history` may be forked.

    The template may be at fault if a failure repeats, or if a fork does not even reach the loop. So
    each such failure goes further back, and the last try does not depend on what may have failed.
    """
    last, is_last = history[-1], is_last_try(history, max_restarts)
    if last.from_outside or last.planned:
        return Forking.WARM
    if last.training:
        return Forking.EARLY if is_last or repeats_without_progress(history) > 1 else Forking.WARM
    is_second = len(history) > 1 and not (history[-2].training or history[-2].from_outside)
    return Forking.COLD if is_last or is_second else Forking.EARLY


def still_relevant(history: Sequence[Failure], resumed_at: int) -> list[Failure]:
    """Drop the failures before the step that the run goes on from, as they cannot come again."""
    return [failure for failure in history if failure.step >= resumed_at]


@dataclass(frozen=True)
class AttemptOutcome:
    """How an attempt has ended, on one machine or on all.

    With nothing set, the workers were ended for something that happened on another machine.
    """

    done: int | None = None  # the exit code, if the task accepts it
    stop: int | None = None  # the exit code of a stop
    failure: Failure | None = None
    again: bool = False  # Nothing has failed, but other processes are to go on.


def combine(outcomes: Sequence[AttemptOutcome], loss: Failure | None) -> AttemptOutcome:
    """Make one outcome of those of all machines, naming the failure that caused the others.

    `outcomes` are in the order in which they arrived. `loss` is set if a machine was lost.
    """
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    if final := next((failure for failure in failures if failure.exit_code), None):
        return AttemptOutcome(failure=final)
    if not loss and all(outcome.done is not None for outcome in outcomes):
        return outcomes[0]
    if stop := max(outcome.stop or 0 for outcome in outcomes):
        return AttemptOutcome(stop=stop)
    # Those that wait for a machine that is lost seem to hang, or see their connections break.
    causes = [
        f for f in failures if not f.caused_by_peer and not (loss and f.kind is FailureKind.HANG)
    ]
    if cause := next(iter(causes), loss):
        return AttemptOutcome(failure=cause)
    if failures and not any(outcome.again for outcome in outcomes):
        return AttemptOutcome(failure=failures[0])
    return AttemptOutcome(again=True)
