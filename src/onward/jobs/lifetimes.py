"""Tells a program's failures apart by how long it had run, where nothing shows how far it got.

A bug strikes after much the same time in each try. A kill from outside comes at any time.
"""

import math
import time

_SHORTEST = 60.0  # seconds; below this, the time of starting up scatters too much
_TOLERANCE = 0.1


class Lifetimes:
    """Times each attempt, and gives attempts of about the same length the same value."""

    def __init__(self) -> None:
        self._began_at = 0.0
        self._known: list[float] = []

    def begin(self) -> None:
        """Start timing an attempt."""
        self._began_at = time.monotonic()

    def end(self) -> float:
        """Return the attempt's lifetime, as `like` rounds it."""
        return self.like(time.monotonic() - self._began_at)

    def like(self, seconds: float) -> float:
        """Return the earlier lifetime that this one is close to, or else this one.

        There is room for only so many different ones, so the restarts have an end.
        """
        seconds = max(seconds, _SHORTEST)
        for known in self._known:
            if math.isclose(seconds, known, rel_tol=_TOLERANCE):
                return known
        self._known.append(seconds)
        return seconds
