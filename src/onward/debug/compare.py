"""Compares the traces of two launches: where they part, and which variables may be to blame."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onward.debug.orders import AFTER_LOOP, END_OF_SCRIPT, HASHED, Point, Reading, Variable

Trace = Sequence[Reading]

POSITION = "position"
# A time that is rounded may be the same in two launches by chance, so its name has to tell.
_TIME = re.compile(
    r"(^|[._])(time|elapsed|sec(ond)?|minute|hour|duration|eta|speed|throughput)s?($|[._])", re.I
)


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
            iterators={name: what for name, what in reading.iterators.items() if stays(name)},
        )
        for reading in trace
    ]


def with_steady_end(trace: Trace, first: Trace, second: Trace) -> list[Reading]:
    """Leave out, at the script's end, what differs there in the two undisturbed launches.

    The code after the training need not repeat itself: it may note a duration, or draw samples.
    """
    unsteady = [
        path
        for name, parts in first[-1].tracked.items()
        for path, found in parts.items()
        if second[-1].tracked.get(name, {}).get(path) != found
    ]
    return [
        without([reading], unsteady)[0] if reading.point.within == END_OF_SCRIPT else reading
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
            if reading.keeps_variables:  # What was restored can only have suffered from the cause.
                is_suspect = is_fresh and variable.is_live and not _TIME.search(name)
            else:  # What the step itself has computed is an effect, but a loop's index is not.
                is_suspect = not is_there or is_fresh or variable.kind == "counter"
            if is_suspect:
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
    losses = [pair for pair in _losses(first, second, killed) if _is_in_loop(pair[0])]
    last, at_the_end = losses[-1]
    restored = next(reading for reading in killed if reading.kills == last.kills)
    grave: list[LostVariable] = []
    slight: list[LostVariable] = []
    for name, variable in at_the_end.items():
        has_moved = restored.variables.get(name, variable) != variable
        is_state = variable.kind == "optimization" or (variable.kind == "stateful" and has_moved)
        point = next(reading.point for reading, lost in losses if name in lost)
        if is_state or variable.is_live or not last.keeps_variables:
            (grave if is_state else slight).append(LostVariable(name, variable.type, point))
    return grave, slight


def wrong_when_read(first: Trace, second: Trace, killed: Trace) -> list[LostVariable]:
    """List the variables that the loop changes, that can be read again, and that a kill spoils.

    One has to be wrong for longer than a step, as the script may overwrite it before it reads it.
    """
    values: dict[str, set[str | None]] = {name: set() for r in first for name in r.variables}
    for reading in (reading for reading in first if reading.variables):
        for name, seen in values.items():
            variable = reading.variables.get(name)
            seen.add(variable.fingerprint if variable else None)
    restored_at = _restored_at(killed)
    found: dict[str, LostVariable] = {}
    for reading, lost in _losses(first, second, killed):
        for name, variable in lost.items():
            has_lasted = reading.point.step > restored_at[reading.kills]
            if has_lasted and variable.is_live and len(values[name]) > 1 and not _TIME.search(name):
                found.setdefault(name, LostVariable(name, variable.type, reading.point))
    return list(found.values())


def _is_in_loop(reading: Reading) -> bool:
    return reading.point.within not in (AFTER_LOOP, END_OF_SCRIPT)


def _restored_at(killed: Trace) -> dict[int, int]:
    """Return the step that each attempt began with, by the number of kills before it."""
    return {reading.kills: reading.point.step for reading in reversed(killed)}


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
    restored_at = _restored_at(killed)
    for reference, reading in _pairs(first, killed):
        expected = reference.variables if reference and reading.kills else {}
        lost = {
            name: variable
            for name, variable in reading.variables.items()
            if name not in unsteady
            and expected.get(name, variable).fingerprint != variable.fingerprint
        }
        missing = {
            name: variable
            for name, variable in expected.items()
            if variable.is_live and name not in unsteady and name not in reading.variables
        }
        # At the restore itself, a variable may be yet to be set by the step.
        yield reading, lost | (missing if reading.point.step > restored_at[reading.kills] else {})
