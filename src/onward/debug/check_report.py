"""Puts the result of `onward check` into words."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from onward.config.units import counted
from onward.debug.check import CheckResult, Verdict
from onward.debug.compare import POSITION, Difference, LostVariable
from onward.debug.orders import HASHED, Point
from onward.report.narrator import Narrator

_MOST_LISTED = 6

_HEADLINES = {
    Verdict.RESUMABLE: "Resumable: kills leave no trace in the tracked state.",
    Verdict.NOT_REPEATABLE: "Not repeatable: two launches differ with no kill at all.",
    Verdict.UNTRACKED_STATE: "Untracked state: the script repeats itself, but not after a kill.",
    Verdict.FAILS_TO_RESUME: "Fails to resume: the script runs undisturbed, but not after a kill.",
}
_ADVICE = {
    Verdict.NOT_REPEATABLE: """\
Look for a generator with no seed, the clock, the order of a folder's files, or a random draw
before onward.start(). On a GPU, add --deterministic. For a value that is meant to differ, such
as a timing, give --ignore NAME.""",
    Verdict.UNTRACKED_STATE: """\
Give objects and generators to run.track(...), keep numbers in run.state, and count batches
with loader.position instead of enumerate.""",
    Verdict.FAILS_TO_RESUME: """\
A restart runs the script again from onward.start(), and finished steps set no variables.
Keep what later code needs in run.state.""",
}


def tell_verdict(narrator: Narrator, result: CheckResult) -> None:
    """Print the verdict, and the details below it."""
    narrator.verdict(result.verdict == Verdict.RESUMABLE, _HEADLINES[result.verdict])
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
    if result.verdict == Verdict.RESUMABLE and _misses_a_boundary(result.kills):
        lines.append("No epoch ended within the stretch. To cover that too, raise --steps.")
    for paragraph in (result.failure, _ADVICE.get(result.verdict)):
        if paragraph:
            lines += ["", *paragraph.splitlines()]
    return lines


def _misses_a_boundary(kills: Sequence[Point]) -> bool:
    return all(point.within and not point.epoch for point in kills)


def _place(point: Point) -> str:
    if point.within:
        return f"step {point.step:,}, within epoch {point.epoch}"
    if point.epoch:
        return f"step {point.step:,}, before epoch {point.epoch}"
    return f"step {point.step:,}"


def _difference(difference: Difference, kills: Sequence[Point]) -> list[str]:
    step, restored_at = difference.point.step, kills[difference.kills - 1] if kills else None
    when = f"after step {step - 1:,}" if step else "before the first step"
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
