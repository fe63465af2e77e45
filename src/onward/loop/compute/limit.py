"""What is known about the size that fits in memory, and how a lane is cut to stay within it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

_CLOSE = 0.9  # With the two sizes this close, another try between them is not worth a failure.
_PROBE = 1.25  # How far beyond the smallest failure a probe may go.


@dataclass(frozen=True)
class Limit:
    """Sizes are in units of a loader's cost."""

    fitted: float = 0.0  # the largest size that fitted
    failed: float = math.inf  # the smallest that did not
    calm: int = 0  # batches since the last failure
    patience: int = 50  # calm batches before a probe; doubles with each probe that fails

    @property
    def probing(self) -> bool:
        return self.calm >= self.patience

    @cached_property
    def bound(self) -> float:
        """The largest size that is tried whole."""
        if self.probing:
            return self.failed * _PROBE
        return (
            self.fitted if self.fitted >= _CLOSE * self.failed else (self.fitted + self.failed) / 2
        )

    def after_success(self, size: float) -> "Limit":
        if self.failed == math.inf:
            return Limit(size) if size > self.fitted else self
        failed = size * _PROBE if size >= self.failed else self.failed
        return Limit(max(self.fitted, size), failed, self.calm + 1, self.patience)

    def after_failure(self, size: float) -> "Limit":
        # A size that once fitted may fail later, when there is less memory or it is fragmented.
        fitted = self.fitted if self.fitted < size else size / 2
        patience = 2 * self.patience if self.probing else self.patience
        return replace(
            self, fitted=fitted, failed=min(self.failed, size), calm=0, patience=patience
        )


def size_of(costs: Sequence[float], padded: bool) -> float:
    return len(costs) * max(costs) if padded else sum(costs)


def cut(costs: Sequence[float], padded: bool, bound: float, start: int = 0) -> list[range]:
    """Neighbouring samples in pieces within the bound. A single sample is always tried."""
    if len(costs) == 1 or size_of(costs, padded) <= bound:
        return [range(start, start + len(costs))]
    left, right = _running_sizes(costs, padded), _running_sizes(costs[::-1], padded)[::-1]
    middle = min(
        range(1, len(costs)),
        key=lambda at: (max(left[at - 1], right[at]), abs(2 * at - len(costs))),
    )
    first = cut(costs[:middle], padded, bound, start)
    return first + cut(costs[middle:], padded, bound, start + middle)


def _running_sizes(costs: Sequence[float], padded: bool) -> list[float]:
    if padded:
        return [n * largest for n, largest in enumerate(itertools.accumulate(costs, max), 1)]
    return list(itertools.accumulate(costs))
