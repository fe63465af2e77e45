"""How long to train between two snapshots."""

import math
import time

from onward.protocol.messages import Interruptions

_USUAL_SHARE = 0.01  # of the time
_MOST_SHARE = 0.1  # however often the run is interrupted


class Pacing:
    """Spaces snapshots to take 1% of the time, or more if the run keeps being killed.

    Each interruption loses half a pause on average. That loss and the snapshots' own time are
    least in sum at a pause of `sqrt(2 * cost * time between interruptions)` (Young, 1974).

    One slow snapshot says little of the next: a process's first fills caches, and any may meet a
    busy machine. So the cost is the lesser of the last two, and a launch's second comes soon.
    """

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._last_cost: float | None = None

    def pause_after(self, cost: float, earlier: Interruptions) -> float:
        """Return the seconds to train after a snapshot that has taken `cost` seconds."""
        last, self._last_cost = self._last_cost, cost
        if last is None and not earlier.count:
            return _pause_for(cost, _MOST_SHARE)
        cost, best = min(cost, last or cost), math.inf
        if earlier.count:
            between = (earlier.seconds + time.monotonic() - self._began) / earlier.count
            best = math.sqrt(2 * cost * between)
        return max(min(best, _pause_for(cost, _USUAL_SHARE)), _pause_for(cost, _MOST_SHARE))


def _pause_for(cost: float, share: float) -> float:
    return cost * (1 / share - 1)
