"""Turns logged names and values into curves, for every viewer alike."""

import math
import sys
from collections.abc import Iterator

from onward.runs.lines import Entry

# A longer list is no set of curves that anyone could read.
_MOST_CURVES = 32


def split_name(name: str) -> tuple[str, str]:
    """Return the loader and the measure: `val/loss` has both, and `loss` has no loader."""
    loader, _, measure = name.partition("/")
    return (loader, measure) if loader and measure else ("", name)


def numbers_in(row: Entry) -> Iterator[tuple[str, float]]:
    """Yield a row's numbers by name. A list's are `name/0`, `name/1` and so on; null is NaN."""
    for name, value in row.items():
        if type(value) is float:
            yield name, value
        elif isinstance(value, list) and len(value) <= _MOST_CURVES:
            # The index must not pass for the measure of a name that has no loader.
            stem = f"{name}/" if split_name(name)[0] else f"{name}_"
            yield from numbers_in({f"{stem}{index}": item for index, item in enumerate(value)})
        elif isinstance(value, int) and name != "step":
            yield name, float(value) if abs(value) <= sys.float_info.max else math.nan
        elif value is None:
            yield name, math.nan


def losses_in(row: Entry) -> Entry:
    """Return a row's finite losses. Other numbers, such as a time, may vary from run to run."""
    return {k: v for k, v in row.items() if split_name(k)[1] == "loss" and isinstance(v, float)}
