"""Runs the first steps of a script twice undisturbed and once with kills, for `onward check`."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onward.config.units import format_duration
from onward.debug.compare import (
    Difference,
    LostVariable,
    Trace,
    first_difference,
    lost_for_good,
    suspects,
    without,
)
from onward.debug.orders import Point, Reading, TraceOrders
from onward.debug.scratch_run import QuietDisplay, scratch_folder, scratch_run
from onward.errors import FINISHED, WRONG_USAGE, OnwardError, UsageError
from onward.report.narrator import Narrator
from onward.runs.launch import Launch
from onward.runs.lines import read_entries
from onward.supervisor.failures import Failure

# By then an optimizer has state, and a counter that starts over is out of step with most periods.
_EARLY_STEP = 3


def plan_kills(readings: Sequence[Reading]) -> list[Point]:
    """Choose the points to restart from: in each loop an epoch's end, an early and a late step."""
    boundaries, inside = _candidates(readings)
    chosen: list[Point] = []
    for loop in sorted({reading.point.loop for reading in readings}):
        steps = [reading.point.step for reading in readings if reading.point.loop == loop]
        chosen += [point for point in boundaries if point.loop == loop][:1]
        late_step = (2 * (steps[-1] - steps[0]) // 3) | 1  # made odd, so that few periods divide it
        for offset in (_EARLY_STEP, late_step):
            # A kill comes a safe point after its snapshot, and must not run into the next.
            free = [
                point
                for point in inside
                if point.loop == loop and all(abs(point.step - c.step) > 1 for c in chosen)
            ]
            chosen += sorted(free, key=lambda point: abs(point.step - steps[0] - offset))[:1]
    return sorted(chosen)


def _candidates(readings: Sequence[Reading]) -> tuple[list[Point], list[Point]]:
    """Return where a run might take a snapshot: between two epochs, and between two steps."""
    boundaries, inside = [], []
    for before, here, after in zip(readings, readings[1:], readings[2:], strict=False):
        point = here.point
        if not here.resumable or not before.point.loop == point.loop == after.point.loop:
            continue
        if point.within is None and after.point.within is not None:
            boundaries.append(point)
        elif before.point.step < point.step < after.point.step:  # which the end of a pass is not
            inside.append(point)
    return boundaries, inside


class Verdict(enum.StrEnum):
    """Names the answers that a check can give."""

    RESUMABLE = "resumable"
    NOT_REPEATABLE = "not repeatable"  # It differs from itself with no kill at all.
    UNTRACKED_STATE = "untracked state"
    FAILS_TO_RESUME = "fails to resume"


@dataclass(frozen=True)
class CheckResult:
    """Holds the verdict, and the evidence for it."""

    verdict: Verdict
    steps: int
    tracked: list[str]
    kills: list[Point] = field(default_factory=list)  # where each restart went on from
    difference: Difference | None = None
    # Untracked variables: those that the verdict is likely due to, and those that seem harmless.
    suspects: list[LostVariable] = field(default_factory=list)
    harmless: list[LostVariable] = field(default_factory=list)
    failure: str | None = None


@dataclass(frozen=True)
class Check:
    """Makes the three launches of `onward check`, and compares their traces.

    The second launch shows whether the script repeats itself at all. Only then can a difference in
    the third, which is killed at some safe points, be put down to state that was not restored.
    """

    launch: Launch
    steps: int
    ignored: Sequence[str]
    narrator: Narrator

    def run(self) -> CheckResult:
        """Return the result, or raise if the script cannot be checked."""
        first = self._undisturbed("undisturbed")
        tracked = [name for name, parts in first[-1].tracked.items() if parts]
        if not tracked:
            raise UsageError(
                "The script tracks nothing, so a restart would lose all its training. "
                "Call run.track(model=model, optimizer=optimizer) before the loop."
            )
        if not (kills := plan_kills(first)):
            raise UsageError(
                f"The stretch ends at step {first[-1].point.step}, with no safe point on the way "
                "for a kill. Raise --steps, or let the script train for longer."
            )
        result = CheckResult(Verdict.RESUMABLE, first[-1].point.step, tracked)
        second = self._undisturbed("undisturbed again")
        if difference := first_difference(first, second):
            return replace(result, verdict=Verdict.NOT_REPEATABLE, difference=difference)
        killed, failure = self._trace("with kills", kills)
        struck = sum(reading.killed for reading in killed)
        if failure and not struck:
            raise _failed(failure)
        result = replace(result, kills=kills[:struck])
        if failure:
            cause = failure.report or failure.cause
            return replace(result, verdict=Verdict.FAILS_TO_RESUME, failure=cause)
        return judge(result, first, second, killed)

    def _undisturbed(self, title: str) -> Trace:
        trace, failure = self._trace(title, [])
        if failure:
            raise _failed(failure)
        if not trace or not trace[-1].point.step:
            raise UsageError(
                "The script made no step that Onward could see. It has to call onward.start(), "
                "and train within run.epochs over a run.loader, or within run.steps."
            )
        return trace

    def _trace(self, title: str, kills: list[Point]) -> tuple[Trace, Failure | None]:
        """Launch the script anew, so that code before `onward.start` counts too."""
        display = QuietDisplay(self.narrator.show)
        began = time.monotonic()
        with self.narrator.working(self.steps), scratch_folder() as scratch:
            file = scratch / "trace.jsonl"
            flags = {"dir": scratch / "run", "max_restarts": 1 if kills else 0}
            orders = TraceOrders(str(file), self.steps, kills)
            over = scratch_run(self.launch.with_flags(flags), orders, display)
            trace = without([Reading.of(entry) for entry in read_entries(file)], self.ignored)
        self.narrator.say((f"ran {title} in {format_duration(time.monotonic() - began)}", "dim"))
        if over.exit_code != FINISHED and not over.failure:
            raise _CheckStopped(over.exit_code)
        if over.failure and not over.failure.report:
            return trace, replace(over.failure, report=display.last_output())
        return trace, over.failure


def judge(result: CheckResult, first: Trace, second: Trace, killed: Trace) -> CheckResult:
    """Give the verdict on a script whose two undisturbed launches agree."""
    if difference := first_difference(first, killed):
        if not difference.kills:
            return replace(result, verdict=Verdict.NOT_REPEATABLE, difference=difference)
        blamed = suspects(first, second, killed, difference)
        verdict = Verdict.UNTRACKED_STATE
        return replace(result, verdict=verdict, difference=difference, suspects=blamed)
    grave, slight = lost_for_good(first, second, killed)
    verdict = Verdict.UNTRACKED_STATE if grave else Verdict.RESUMABLE
    return replace(result, verdict=verdict, suspects=grave, harmless=slight)


class _CheckStopped(OnwardError):
    def __init__(self, exit_code: int) -> None:
        super().__init__("The check was stopped before it came to a verdict.")
        self.exit_code = exit_code


def _failed(failure: Failure) -> OnwardError:
    kind = UsageError if failure.exit_code == WRONG_USAGE else OnwardError
    where = f" at step {failure.step}" if failure.training else ""
    return kind(f"The script fails{where} with no kill at all: {failure.cause}\n{failure.report}")
