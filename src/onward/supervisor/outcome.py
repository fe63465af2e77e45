"""How an attempt has ended on one machine, and what follows from those of several."""

from collections.abc import Sequence
from dataclasses import dataclass

from onward.supervisor.policy import Failure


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
    causes = [f for f in failures if not f.secondhand and not (loss and f.is_hang)]
    if cause := next(iter(causes), loss):
        return Outcome(failure=cause)
    if failures and not any(outcome.again for outcome in outcomes):
        return Outcome(failure=failures[0])
    return Outcome(again=True)
