"""Runs a shortened training twice undisturbed and once with kills, for `onward check`."""

import enum
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onward.config.units import format_duration
from onward.debug.compare import (
    Difference,
    LostVariable,
    Trace,
    first_difference,
    lost_for_good,
    suspects,
    with_steady_end,
    without,
    wrong_when_read,
)
from onward.debug.files import FileFindings, compare_files
from onward.debug.kills import plan_kills
from onward.debug.orders import AFTER_LOOP, Point, Reading, Shortcut, TraceOrders, pass_length
from onward.debug.scratch_run import QuietDisplay, scratch_folder, scratch_run
from onward.errors import FINISHED, WRONG_USAGE, OnwardError, UsageError
from onward.format import Event
from onward.report.narrator import Narrator
from onward.runs.journal import read_journal
from onward.runs.launch import Launch
from onward.runs.lines import Entry, read_entries
from onward.runs.paths import RunPaths
from onward.supervisor.failures import Failure

_KEEP_VARIABLES = "Leave out --variables off, or use --resume-at epoch if it lives within an epoch."


class Verdict(enum.StrEnum):
    """Names the answers that a check can give."""

    RESUMABLE = "resumable"
    NOT_REPEATABLE = "not repeatable"  # It differs from itself with no kill at all.
    UNTRACKED_STATE = "untracked state"
    FAILS_TO_RESUME = "fails to resume"
    INCOMPLETE = "incomplete"  # Nothing differs, but an epoch's end was out of reach.


@dataclass(frozen=True)
class Unsaved:
    """Names something that the script holds and that no snapshot does."""

    name: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class Coverage:
    """Says how much of the training the check has seen."""

    epoch_ends: int = 0
    loops: int = 1
    pass_length: int = 0
    shortcuts: list[Shortcut] = field(default_factory=list)
    # The shortcuts that were given up, each with how the script failed under it.
    forbidden: dict[str, str] = field(default_factory=dict)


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
    # Variables that snapshots hold, and that go wrong all the same.
    spoilt: list[LostVariable] = field(default_factory=list)
    unsaved: list[Unsaved] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # what else the launches said of resuming
    files: FileFindings = field(default_factory=FileFindings)
    coverage: Coverage = field(default_factory=Coverage)
    keeps_variables: bool = False


@dataclass(frozen=True)
class _Launched:
    """Holds what one launch has left behind."""

    trace: Trace
    failure: Failure | None
    run: RunPaths
    shortcuts: list[Shortcut]  # in the order in which they were taken
    events: list[Entry]
    warnings: list[str]

    @property
    def unseen_training(self) -> list[str]:
        return [str(e.get("cause")) for e in self.events if e["event"] == Event.UNSEEN_TRAINING]


class Check:
    """Makes the three launches of `onward check`, and compares their traces and their files.

    The second launch shows whether the script repeats itself at all. Only then can a difference in
    the third, which is killed at some safe points, be put down to state that was not restored.

    All three take the same shortcuts through the training. If the first fails after one, as a
    script that counts on the length of a pass does, it is made again without that kind.
    """

    def __init__(
        self, launch: Launch, steps: int, ignored: Sequence[str], narrator: Narrator
    ) -> None:
        self._launch, self._steps, self._ignored, self._narrator = launch, steps, ignored, narrator
        self._forbidden: dict[str, str] = {}

    def run(self) -> CheckResult:
        """Return the result, or raise if the script cannot be checked."""
        with scratch_folder() as scratch:
            return self._run_in(scratch)

    def _run_in(self, scratch: Path) -> CheckResult:
        first = self._first_launch(scratch)
        result = self._describe(first)
        if not (kills := plan_kills(first.trace, self._steps)):
            raise UsageError(
                f"The stretch ends at step {result.steps}, with no safe point on the way "
                "for a kill. Raise --steps, or let the script train for longer."
            )
        second = _sound(self._launch_in(scratch, "undisturbed again", []))
        traces = [with_steady_end(x.trace, first.trace, second.trace) for x in (first, second)]
        if difference := first_difference(*traces):
            return replace(result, verdict=Verdict.NOT_REPEATABLE, difference=difference)
        killed = self._launch_in(scratch, "with kills", kills)
        struck = [reading.back_to for reading in killed.trace if reading.back_to]
        if killed.failure and not struck:
            raise _failed(killed.failure)
        result = self._with_causes(replace(result, kills=struck), first, killed)
        if killed.failure:
            cause = killed.failure.report or killed.failure.cause
            lost = wrong_when_read(first.trace, second.trace, killed.trace)
            result = _with_iterators(_with_variables(result, [], lost), first.trace)
            return replace(result, verdict=Verdict.FAILS_TO_RESUME, failure=cause)
        files = compare_files(first.run, second.run, killed.run, self._ignored)
        disturbed = with_steady_end(killed.trace, first.trace, second.trace)
        return judge(replace(result, files=files), traces[0], traces[1], disturbed)

    def _first_launch(self, scratch: Path) -> _Launched:
        while True:
            launched = self._launch_in(scratch, "undisturbed", [])
            if not launched.failure or not launched.shortcuts:
                return _sound(launched)
            self._forbidden[launched.shortcuts[-1]] = launched.failure.cause

    def _describe(self, first: _Launched) -> CheckResult:
        """Begin the result with what the first launch has covered."""
        trace = first.trace
        tracked = {name: None for r in trace for name, parts in r.tracked.items() if parts}
        if not tracked:
            raise UsageError(
                "The script tracks nothing, so a restart would lose all its training. "
                "Call run.track(model=model, optimizer=optimizer) before the loop."
            )
        coverage = Coverage(
            epoch_ends=trace[-1].point.epoch,
            loops=len({r.point.loop for r in trace if r.point.within != AFTER_LOOP}),
            pass_length=pass_length(self._steps),
            shortcuts=list(dict.fromkeys(first.shortcuts)),
            forbidden=self._forbidden,
        )
        return CheckResult(
            Verdict.RESUMABLE,
            trace[-1].point.step,
            list(tracked),
            coverage=coverage,
            keeps_variables=trace[0].keeps_variables,
        )

    def _with_causes(self, result: CheckResult, first: _Launched, killed: _Launched) -> CheckResult:
        """Add what the launches have themselves found to be unsaved."""
        unsaved = {
            entry["name"]: Unsaved(entry["name"], entry["cause"], entry["remedy"])
            for entry in (*first.events, *killed.events)
            if entry["event"] == Event.NOT_KEPT
        }
        said = dict.fromkeys((*first.unseen_training, *first.warnings, *killed.warnings))
        warnings = [text for text in said if not any(f": {name} (" in text for name in unsaved)]
        return replace(
            result,
            unsaved=[each for name, each in unsaved.items() if name not in self._ignored],
            warnings=warnings,
        )

    def _launch_in(self, scratch: Path, title: str, kills: list[Point]) -> _Launched:
        """Launch the script anew, so that code before `onward.start` counts too."""
        display, folder = QuietDisplay(self._narrator.show), Path(tempfile.mkdtemp(dir=scratch))
        run = RunPaths(folder / "run")
        trace_file, shortcuts_file = folder / "trace.jsonl", folder / "shortcuts.jsonl"
        orders = TraceOrders(
            str(trace_file), str(shortcuts_file), self._steps, list(self._forbidden), kills
        )
        flags = {"dir": run.root, "max_restarts": 1 if kills else 0}
        began = time.monotonic()
        with self._narrator.working(self._steps):
            over = scratch_run(self._launch.with_flags(flags), orders, display)
        self._narrator.say((f"ran {title} in {format_duration(time.monotonic() - began)}", "dim"))
        if over.exit_code != FINISHED and not over.failure:
            raise _CheckStopped(over.exit_code)
        for large in (run.checkpoints, run.loops):
            shutil.rmtree(large, ignore_errors=True)
        failure = over.failure
        return _Launched(
            without([Reading.of(entry) for entry in read_entries(trace_file)], self._ignored),
            failure and replace(failure, report=failure.report or display.last_output()),
            run,
            [Shortcut(entry["shortcut"]) for entry in read_entries(shortcuts_file)],
            list(read_journal(run.journal)),
            display.warnings,
        )


def _sound(launched: _Launched) -> _Launched:
    """Return an undisturbed launch, or raise if it has failed or has made no step."""
    has_stepped = bool(launched.trace and launched.trace[-1].point.step)
    if launched.failure and (has_stepped or not launched.unseen_training):
        raise _failed(launched.failure)
    if not has_stepped:
        advice = (
            "The script made no step that Onward could see. It has to call onward.start(), "
            "and train within run.epochs over a run.loader, or within run.steps."
        )
        raise UsageError("\n".join([advice, *launched.unseen_training]))
    return launched


def judge(result: CheckResult, first: Trace, second: Trace, killed: Trace) -> CheckResult:
    """Give the verdict on a script whose two undisturbed launches agree."""
    slight: list[LostVariable] = []
    if difference := first_difference(first, killed):
        if not difference.kills:
            return replace(result, verdict=Verdict.NOT_REPEATABLE, difference=difference)
        result = replace(result, difference=difference)
        blamed = suspects(first, second, killed, difference)
    else:
        blamed, slight = lost_for_good(first, second, killed)
    wrong = wrong_when_read(first, second, killed)
    if difference:  # From there on, anything may differ.
        wrong = [lost for lost in wrong if lost.point.step < difference.point.step]
    wrong = [lost for lost in wrong if lost.name not in _names(blamed)]
    result = replace(result, harmless=[lost for lost in slight if lost.name not in _names(wrong)])
    result = _with_variables(result, blamed, wrong)
    if difference or blamed or wrong or result.files.different or result.unsaved:
        return replace(_with_iterators(result, first), verdict=Verdict.UNTRACKED_STATE)
    if Shortcut.LONG_EPOCH in result.coverage.shortcuts:
        return replace(result, verdict=Verdict.INCOMPLETE)
    return result


def _with_variables(
    result: CheckResult, blamed: list[LostVariable], wrong: list[LostVariable]
) -> CheckResult:
    """Add the variables that went wrong. They are only to blame if snapshots leave them out."""
    if result.keeps_variables:
        return replace(result, suspects=blamed, spoilt=wrong)
    return replace(result, suspects=blamed + wrong)


def _with_iterators(result: CheckResult, trace: Trace) -> CheckResult:
    """Add the iterators that begin anew on a restart, as variables are not being saved."""
    iterators = {name: what for reading in trace for name, what in reading.iterators.items()}
    unsaved = [Unsaved(name, what, _KEEP_VARIABLES) for name, what in iterators.items()]
    return replace(result, unsaved=result.unsaved + unsaved)


def _names(variables: Sequence[LostVariable]) -> set[str]:
    return {variable.name for variable in variables}


class _CheckStopped(OnwardError):
    def __init__(self, exit_code: int) -> None:
        super().__init__("The check was stopped before it came to a verdict.")
        self.exit_code = exit_code


def _failed(failure: Failure) -> OnwardError:
    kind = UsageError if failure.exit_code == WRONG_USAGE else OnwardError
    where = f" at step {failure.step}" if failure.training else ""
    return kind(f"The script fails{where} with no kill at all: {failure.cause}\n{failure.report}")
