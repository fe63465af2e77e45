"""What `onward check` says about a script."""

from collections.abc import Sequence

from onward.config.units import counted
from onward.debug.check import Finding, Verdict
from onward.debug.compare import POSITION, Difference, Lost
from onward.debug.orders import HASHED, Point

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


def headline(finding: Finding) -> str:
    return _HEADLINES[finding.verdict]


def details(finding: Finding) -> list[str]:
    lines = [f"Compared: {', '.join(finding.tracked)}, over {counted(finding.steps, 'step')}."]
    if finding.kills:
        lines.append(f"Killed, and restored at: {'; '.join(map(_place, finding.kills))}.")
    if finding.difference:
        lines += _difference(finding.difference, finding.kills)
    if finding.suspects:
        lines.append(f"Not tracked, and different after a kill: {_listed(finding.suspects)}.")
    if finding.harmless:
        lines.append(
            f"Not restored, with no effect on that state so far: {_listed(finding.harmless)}."
        )
    if finding.verdict == Verdict.RESUMABLE and _misses_a_boundary(finding.kills):
        lines.append("No epoch ended within the stretch. To cover that too, raise --steps.")
    for paragraph in (finding.failure, _ADVICE.get(finding.verdict)):
        lines += ["", *paragraph.splitlines()] if paragraph else []
    return lines


def _misses_a_boundary(kills: Sequence[Point]) -> bool:
    return all(point.within and not point.epoch for point in kills)


def _place(point: Point) -> str:
    if point.within:
        return f"step {point.step:,}, within epoch {point.epoch}"
    return f"step {point.step:,}" + f", before epoch {point.epoch}" * bool(point.epoch)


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
    return "nothing" if not fingerprint else "a value" if fingerprint[0] == HASHED else fingerprint


def _listed(variables: Sequence[Lost]) -> str:
    names = [f"{v.name} ({v.type}, from step {v.point.step:,})" for v in variables]
    return ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
