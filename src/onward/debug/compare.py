"""Compares the traces of two launches: where they part, and which variables may be to blame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onward.debug.orders import HASHED, Point, Reading, Variable

Trace = Sequence[Reading]

POSITION = "position"


@dataclass(frozen=True)
class Difference:
    """Describes the first safe point at which two traces differ."""

    point: Point
    kills: int  # how many came before it
    objects: list[str]  # all that differ there, the likeliest origin first
    path: str  # the first part that does
    expected: str | None
    found: str | None


@dataclass(frozen=True)
class LostVariable:
    """Names a variable that is the same in both undisturbed launches, and not after a kill."""

    name: str
    type: str
    point: Point  # where it first differs


def without(trace: Trace, ignored: Sequence[str]) -> list[Reading]:
    """Leave out objects, their parts and variables, by name or path."""

    def stays(path: str) -> bool:
        return not any(path == name or path.startswith(f"{name}/") for name in ignored)

    return [
        replace(
            reading,
            tracked={
                name: {path: found for path, found in parts.items() if stays(path)}
                for name, parts in reading.tracked.items()
            },
            variables={name: found for name, found in reading.variables.items() if stays(name)},
        )
        for reading in trace
    ]


def first_difference(expected: Trace, found: Trace) -> Difference | None:
    """Return where the tracked state or the position first differs, if anywhere."""
    for reference, reading in _pairs(expected, found):
        if reference is None:
            return _elsewhere(reading, None)
        if reading.tracked != reference.tracked:
            return _difference(reference, reading)
    if found[-1].point != expected[-1].point:
        return _elsewhere(found[-1], expected[-1].point)
    return None


def _pairs(expected: Trace, found: Trace) -> Iterator[tuple[Reading | None, Reading]]:
    """Pair each reading with its counterpart. A launch that restarts passes some points twice."""
    by_point: dict[Point, list[Reading]] = {}
    for reference in expected:
        by_point.setdefault(reference.point, []).append(reference)
    for reading in found:
        there = by_point.get(reading.point, [])
        equal = [reference for reference in there if reference.tracked == reading.tracked]
        yield next(iter(equal or there), None), reading


def _elsewhere(reading: Reading, expected_end: Point | None) -> Difference:
    """Describe a script that has left a pass or a loop sooner or later than expected."""
    expected = expected_end and f"an end at step {expected_end.step}"
    found = f"step {reading.point.step} in epoch {reading.point.epoch}"
    return Difference(reading.point, reading.kills, [POSITION], POSITION, expected, found)


def _difference(reference: Reading, reading: Reading) -> Difference:
    parts = []
    for name in {**reference.tracked, **reading.tracked}:
        old, new = reference.tracked.get(name, {}), reading.tracked.get(name, {})
        paths = [path for path in {**old, **new} if old.get(path) != new.get(path)]
        parts += [(name, path, old.get(path), new.get(path)) for path in paths]
    # A number, such as a learning rate, is more likely the origin than the weights that follow it.
    parts.sort(key=lambda part: (part[2] or part[3] or "").startswith(HASHED))
    objects = list(dict.fromkeys(part[0] for part in parts))
    return Difference(reading.point, reading.kills, objects, *parts[0][1:])


def suspects(
    first: Trace, second: Trace, killed: Trace, difference: Difference
) -> list[LostVariable]:
    """List the variables that went wrong before the tracked state did, and may be the cause."""
    found: dict[str, tuple[Variable, Point]] = {}
    attempt = 0
    for reading, lost in _losses(first, second, killed):
        is_there = (reading.point, reading.kills) == (difference.point, difference.kills)
        is_fresh, attempt = reading.kills != attempt, reading.kills
        for name, variable in lost.items():
            # What the step itself has computed is an effect, but a loop's index is not.
            if not is_there or is_fresh or variable.kind == "counter":
                found.setdefault(name, (variable, reading.point))
        if is_there:
            break
    ranked = sorted(found.items(), key=lambda item: item[1][0].kind in ("counter", "value"))
    return [LostVariable(name, variable.type, point) for name, (variable, point) in ranked]


def lost_for_good(
    first: Trace, second: Trace, killed: Trace
) -> tuple[list[LostVariable], list[LostVariable]]:
    """List the variables that still differ at the end: those with training state, and others.

    A scheduler may first change the rate long after the checked steps, and an average of the
    weights never acts on them. But a module that is only overwritten from time to time is no state.
    """
    losses = list(_losses(first, second, killed))
    last, at_the_end = losses[-1]
    restored = next(reading for reading in killed if reading.kills == last.kills)
    grave: list[LostVariable] = []
    slight: list[LostVariable] = []
    for name, variable in at_the_end.items():
        has_moved = restored.variables.get(name, variable) != variable
        is_state = variable.kind == "optimization" or (variable.kind == "stateful" and has_moved)
        point = next(reading.point for reading, lost in losses if name in lost)
        (grave if is_state else slight).append(LostVariable(name, variable.type, point))
    return grave, slight


def _losses(
    first: Trace, second: Trace, killed: Trace
) -> Iterator[tuple[Reading, dict[str, Variable]]]:
    """Yield each reading under kills, with its repeatable variables that differ there."""
    unsteady = {
        name
        for reference, reading in _pairs(first, second)
        for name, variable in reading.variables.items()
        if reference and reference.variables.get(name) != variable
    }
    for reference, reading in _pairs(first, killed):
        expected = reference.variables if reference and reading.kills else {}
        lost = {
            name: variable
            for name, variable in reading.variables.items()
            if name not in unsteady and expected.get(name, variable) != variable
        }
        yield reading, lost
