"""Where `onward check` kills a script: a pure function of the safe points that it came by."""

from collections.abc import Sequence

from onward.protocol.probing import Point, Reading

# By then an optimizer has state, and a counter that starts over is out of step with most periods.
_EARLY_STEP = 3


def plan_kills(readings: Sequence[Reading]) -> list[Point]:
    """The points to go on from. In each loop: an epoch boundary, an early step and a late one."""
    boundaries, inside = _candidates(readings)
    chosen: list[Point] = []
    for loop in sorted({reading.point.loop for reading in readings}):
        steps = [reading.point.step for reading in readings if reading.point.loop == loop]
        chosen += [point for point in boundaries if point.loop == loop][:1]
        for offset in (_EARLY_STEP, 2 * (steps[-1] - steps[0]) // 3 | 1):
            # A kill comes a safe point after its snapshot, and must not run into the next.
            free = [
                point
                for point in inside
                if point.loop == loop and all(abs(point.step - c.step) > 1 for c in chosen)
            ]
            chosen += sorted(free, key=lambda point: abs(point.step - steps[0] - offset))[:1]
    return sorted(chosen)


def _candidates(readings: Sequence[Reading]) -> tuple[list[Point], list[Point]]:
    """Where a run might take a snapshot: between two epochs, and between two steps."""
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
