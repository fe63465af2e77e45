"""Reads a run's logged numbers as curves, and thins a curve without losing its spikes."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

from onward.runs.lines import read_entries
from onward.runs.series import numbers_in, split_name


@dataclass(frozen=True)
class Curve:
    steps: NDArray[Any]
    values: NDArray[Any]  # all finite
    nonfinite_steps: NDArray[Any]

    def figures(self) -> dict[str, Any]:
        """Return the first, last, lowest and highest value, each with its step."""
        figures: dict[str, Any] = {
            "points": len(self.steps),
            "nonfinite": len(self.nonfinite_steps),
        }
        if len(self.steps):
            indices: dict[str, Any] = {
                "first": 0,
                "last": -1,
                "min": self.values.argmin(),
                "max": self.values.argmax(),
            }
            for name, index in indices.items():
                figures[name] = float(self.values[index])
                figures[f"{name}_step"] = int(self.steps[index])
        return figures

    def extremes(self, most: int) -> "Curve":
        """Keep at most so many real points: both ends, and each bucket's lowest and highest."""
        count = len(self.steps)
        if count <= most:
            return self
        size = math.ceil(count / (most // 2 - 1))
        buckets = numpy.pad(self.values, (0, -count % size), mode="edge").reshape(-1, size)
        starts = numpy.arange(0, count, size)
        indices = [starts + buckets.argmin(1), starts + buckets.argmax(1), [0, count - 1]]
        kept = numpy.unique(numpy.concatenate(indices))
        return Curve(self.steps[kept], self.values[kept], self.nonfinite_steps)

    def means(self, most: int) -> "Curve":
        """Return the mean of each of so many buckets, at its middle."""
        count = len(self.steps)
        if count <= most:
            return self
        bounds = numpy.linspace(0, count, most + 1).astype(int)
        sizes = numpy.diff(bounds)
        # Divided first, as a sum of huge values would overflow.
        means = numpy.add.reduceat(self.values / numpy.repeat(sizes, sizes), bounds[:-1])
        return Curve(self.steps[bounds[:-1] + sizes // 2], means, self.nonfinite_steps)


def read_curves(path: Path) -> dict[str, Curve]:
    """Read every curve by name, losses first. Damaged lines are passed over."""
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in read_entries(path):
        step = row.get("step")
        if type(step) is int and 0 <= step < 1 << 53:
            for name, value in numbers_in(row):
                points[name].fromlist([step, value])
    return {name: _curve(points[name]) for name in sorted(points, key=_rank)}


def _rank(name: str) -> tuple[bool, bool, bool, str]:
    measure = split_name(name)[1]
    is_rate = measure.partition("_")[0] == "lr"
    return measure != "loss", "loss" not in measure, is_rate, measure


def _curve(pairs: "array[float]") -> Curve:
    steps, values = numpy.frombuffer(pairs).reshape(-1, 2).T
    steps, is_finite = steps.astype(numpy.int64), numpy.isfinite(values)
    return Curve(steps[is_finite], values[is_finite], steps[~is_finite])
