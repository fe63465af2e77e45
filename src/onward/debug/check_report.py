"""Puts the result of `onward check` into words."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from onward.config.units import counted
from onward.debug.check import CheckResult, Coverage, Verdict
from onward.debug.compare import POSITION, Difference, LostVariable
from onward.debug.orders import AFTER_LOOP, END_OF_SCRIPT, HASHED, MOST_LOOPS, Point, Shortcut
from onward.report.narrator import Narrator

_MOST_LISTED = 6

_HEADLINES = {
    Verdict.RESUMABLE: "Resumable: kills leave no trace in the tracked state.",
    Verdict.NOT_REPEATABLE: "Not repeatable: two launches differ with no kill at all.",
    Verdict.UNTRACKED_STATE: "Untracked state: the script repeats itself, but not after a kill.",
    Verdict.FAILS_TO_RESUME: "Fails to resume: the script runs undisturbed, but not after a kill.",
    Verdict.INCOMPLETE: "Incomplete: nothing differs, but an epoch's end was out of reach.",
}
_ONLY_UNSAVED = "Untracked state: the script holds something that a restart loses."
_CUT = {
    Shortcut.PASS: "training passes",
    Shortcut.SIDE_PASS: "passes read within steps",
    Shortcut.VALIDATION: "validations",
}
_NOT_COVERED = {
    Shortcut.LAST_LOOP: "the later steps, and the code after the loop. To go on, raise --steps.",
    Shortcut.MANY_LOOPS: f"all that follows the first {MOST_LOOPS} loops.",
    Shortcut.LONG_EPOCH: "the end of an epoch that could not be cut short. Raise --steps.",
}
_FOR_KEPT_VARIABLES = """\
Look for state that no snapshot holds: in a file, in a library, or in a loader's workers.
For a variable or a file that is meant to differ, give --ignore NAME."""
_ADVICE = {
    Verdict.NOT_REPEATABLE: """\
Look for a generator with no seed, the clock, the order of a folder's files, or a random draw
before onward.start(). On a GPU, add --deterministic. For a value that is meant to differ, such
as a timing, give --ignore NAME.""",
    Verdict.UNTRACKED_STATE: """\
Give objects and generators to run.track(...), keep numbers in run.state, and count batches
with loader.position instead of enumerate. Or leave out --variables off, which saves them all.""",
    Verdict.FAILS_TO_RESUME: """\
A restart runs the script again from onward.start(), and repeats the code around the loops.
That code has to bear running twice, and what it needs has to be saved, as in run.state.""",
}


def tell_verdict(narrator: Narrator, result: CheckResult) -> None:
    """Print the verdict, and the details below it."""
    has_differed = result.difference or result.suspects or result.spoilt or result.files.different
    is_foreseen = result.verdict == Verdict.UNTRACKED_STATE and not has_differed
    headline = _ONLY_UNSAVED if is_foreseen else _HEADLINES[result.verdict]
    narrator.verdict(result.verdict == Verdict.RESUMABLE, headline)
    for line in details(result):
        narrator.say(f"  {line}" if line else "")


def as_facts(result: CheckResult) -> Any:
    """Return what `--json` prints."""
    return _with_named_points(asdict(result))


def _with_named_points(value: Any) -> Any:
    if isinstance(value, Point):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _with_named_points(item) for key, item in value.items()}
    return list(map(_with_named_points, value)) if isinstance(value, list) else value


def details(result: CheckResult) -> list[str]:
    """Return the lines below the verdict: what was compared, what differs, and what to do."""
    lines = [f"Compared: {', '.join(result.tracked)}, over {counted(result.steps, 'step')}."]
    lines += _covered(result.coverage)
    if result.kills:
        lines.append(f"Killed, and restored at: {'; '.join(map(_place, result.kills))}.")
    if result.difference:
        lines += _difference(result.difference, result.kills)
    if result.suspects:
        lines.append(f"Not tracked, and different after a kill: {_listed(result.suspects)}.")
    if result.harmless:
        lines.append(
            f"Not restored, with no effect on that state so far: {_listed(result.harmless)}."
        )
    if result.spoilt:
        lines.append(f"Variables that differ after a kill: {_listed(result.spoilt)}.")
    lines += _files(result)
    lines += [f"Not saved: {each.name} ({each.cause}). {each.remedy}" for each in result.unsaved]
    lines += [f"Onward warned: {warning}" for warning in result.warnings]
    if result.verdict in (Verdict.RESUMABLE, Verdict.INCOMPLETE):
        lines += _not_covered(result.coverage)
    for paragraph in (result.failure, _advice(result)):
        if paragraph:
            lines += ["", *paragraph.splitlines()]
    return lines


def _advice(result: CheckResult) -> str | None:
    if result.verdict == Verdict.UNTRACKED_STATE and result.keeps_variables:
        has_cause = result.unsaved or result.warnings
        return None if has_cause else _FOR_KEPT_VARIABLES
    return _ADVICE.get(result.verdict)


def _covered(coverage: Coverage) -> list[str]:
    lines = []
    if coverage.epoch_ends or coverage.loops > 1:
        ends, loops = counted(coverage.epoch_ends, "epoch end"), counted(coverage.loops, "loop")
        lines.append(f"Crossed: {ends}, in {loops}.")
    if cut := [words for shortcut, words in _CUT.items() if shortcut in coverage.shortcuts]:
        lines.append(f"Cut short, at about {coverage.pass_length} batches: {', '.join(cut)}.")
    return lines


def _not_covered(coverage: Coverage) -> list[str]:
    gaps = [words for shortcut, words in _NOT_COVERED.items() if shortcut in coverage.shortcuts]
    if Shortcut.LOOP in coverage.shortcuts:
        gaps.insert(0, "the later steps of the loops that were ended early.")
    lines = [f"Not covered: {gap}" for gap in gaps]
    if not coverage.epoch_ends and Shortcut.LONG_EPOCH not in coverage.shortcuts:
        lines.append("No epoch ended, as the script counts in steps.")
    for shortcut, cause in coverage.forbidden.items():
        lines.append(f"With a {shortcut} cut short the script failed, so that was left: {cause}")
    return lines


def _files(result: CheckResult) -> list[str]:
    files, lines = result.files, []
    for name, what in list(files.different.items())[:_MOST_LISTED]:
        lines.append(f"The file {name} differs after a kill: {what}.")
    if files.different and not (result.difference or result.suspects or result.spoilt):
        again = "before and between its loops" if result.coverage.loops > 1 else "before its loop"
        lines.append(
            f"A restart runs the script's code {again} again, which may overwrite a file, and "
            "loses what was not flushed. Give each file its own name; open a log with 'a'."
        )
    for title, names in (
        ("Files that are the same", files.same),
        ("Files that gain lines, as a restart redoes some work", files.longer),
        ("Files not compared, as they differ with no kill too", files.unsteady),
    ):
        if names:
            more = " and more" if len(names) > _MOST_LISTED else ""
            lines.append(f"{title}: {', '.join(names[:_MOST_LISTED])}{more}.")
    return lines


def _place(point: Point) -> str:
    if point.within == AFTER_LOOP:
        return f"step {point.step:,}, after the loop"
    if point.within:
        return f"step {point.step:,}, within epoch {point.epoch}"
    if point.epoch:
        return f"step {point.step:,}, before epoch {point.epoch}"
    return f"step {point.step:,}"


def _difference(difference: Difference, kills: Sequence[Point]) -> list[str]:
    step, restored_at = difference.point.step, kills[difference.kills - 1] if kills else None
    when = f"after step {step - 1:,}" if step else "before the first step"
    if difference.point.within == END_OF_SCRIPT:
        when = "in the code after the last loop"
    if difference.kills and restored_at == difference.point:
        when = f"right on the restore at step {step:,}"
    lines = [f"First difference: {difference.path}, {when}{_values(difference)}."]
    if others := difference.objects[1:]:
        lines.append(f"Also different there: {', '.join(others)}.")
    return lines


def _values(difference: Difference) -> str:
    expected, found = difference.expected, difference.found
    if difference.path == POSITION:
        return f": it comes to {found}" + (f", not to {expected}" if expected else "")
    if (expected or found or "").startswith(HASHED) and expected and found:
        return ""
    expected, found = (_shown(fingerprint) for fingerprint in (expected, found))
    return f": {found} instead of {expected}"


def _shown(fingerprint: str | None) -> str:
    if not fingerprint:
        return "nothing"
    return "a value" if fingerprint.startswith(HASHED) else fingerprint


def _listed(variables: Sequence[LostVariable]) -> str:
    names = [f"{v.name} ({v.type}, from step {v.point.step:,})" for v in variables]
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
