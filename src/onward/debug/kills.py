"""Chooses where `onward check` kills a script, from the trace of an undisturbed launch."""

import itertools
import sys
from collections.abc import Sequence

from onward.debug.orders import AFTER_LOOP, END_OF_SCRIPT, Point, Reading

# By then an optimizer has state, and a counter that starts over is out of step with most periods.
_EARLY_STEP = 3
_MOST_PASSES = 4  # of an epoch, that get a kill of their own
_OUTSIDE_PASS = (None, AFTER_LOOP)


def plan_kills(readings: Sequence[Reading], steps: int = sys.maxsize) -> list[Point]:
    """Choose the points to restart from, in the order in which the script comes to them.

    Each loop gets an early step, a late one within its first `steps`, the top of an epoch, a step
    of an epoch after the first, a step of each pass of an epoch, and its own end.
    """
    readings = [reading for reading in readings if reading.point.within != END_OF_SCRIPT]
    chosen: set[Point] = set()
    for _, of_loop in itertools.groupby(readings, key=lambda reading: reading.point.loop):
        chosen.update(_in_loop(list(of_loop), steps))
    return list(dict.fromkeys(reading.point for reading in readings if reading.point in chosen))


def _in_loop(readings: Sequence[Reading], steps: int) -> list[Point]:
    first, last = readings[0].point, readings[-1].point
    boundaries, inside = _candidates(readings)
    only_at_epochs = not any(r.resumable for r in readings if r.point.within not in _OUTSIDE_PASS)
    chosen = boundaries[:2] if only_at_epochs else boundaries[:1]
    if last.within == AFTER_LOOP and last.step > first.step:
        chosen.append(last)

    def choose(points: list[Point], step: int) -> None:
        # A kill comes a safe point after its snapshot, and must not run into the next.
        free = [p for p in points if all(abs(p.step - other.step) > 1 for other in chosen)]
        chosen.extend(sorted(free, key=lambda point: abs(point.step - step))[:1])

    length = min(last.step - first.step, steps)
    choose(inside, first.step + _EARLY_STEP)
    choose(inside, first.step + ((2 * length // 3) | 1))  # made odd, so that few periods divide it
    later = [point for point in inside if point.epoch > first.epoch]
    for label in list(dict.fromkeys(point.within for point in later))[:_MOST_PASSES]:
        of_pass = [point for point in later if point.within == label]
        if set(of_pass).isdisjoint(chosen):
            choose(of_pass, of_pass[0].step + _EARLY_STEP - 1)
    return chosen


def _candidates(readings: Sequence[Reading]) -> tuple[list[Point], list[Point]]:
    """Return where a run might take a snapshot: between two epochs, and between two steps."""
    boundaries, inside = [], []
    for before, here, after in zip(readings, readings[1:], readings[2:], strict=False):
        point = here.point
        if not here.resumable:
            continue
        if point.within is None and after.point.within not in _OUTSIDE_PASS:
            boundaries.append(point)
        elif before.point.step < point.step < after.point.step:  # which the end of a pass is not
            inside.append(point)
    return boundaries, inside
