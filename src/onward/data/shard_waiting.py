"""Waits for a shard, and tells a load that is slow from one that is stuck."""

import contextlib
import itertools
from collections.abc import Callable

import psutil

_INTERVAL = 0.5  # seconds between two looks
_LEAST_SECONDS, _LEAST_BYTES = 0.025, 1 << 16  # of work in an interval
_LONGEST_COMPUTING = 1800  # seconds; an endless loop computes too


def wait_for_load(is_over: Callable[[float], bool], alive: Callable[[], None]) -> None:
    """`is_over(seconds)` waits that long at most. `alive` is called while the load works."""
    if is_over(_INTERVAL / 2):
        return
    for look in itertools.count():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        seconds, read = _work_of(family)
        if is_over(_INTERVAL):
            return
        seconds_now, read_now = _work_of(family)
        computes = seconds_now - seconds > _LEAST_SECONDS and look * _INTERVAL < _LONGEST_COMPUTING
        if computes or read_now - read > _LEAST_BYTES:
            alive()


def _work_of(processes: list[psutil.Process]) -> tuple[float, int]:
    """The CPU time that they have used, and the bytes that they have read."""
    seconds, read = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError):  # Only Linux counts the bytes.
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            read += counters.read_chars + counters.read_bytes
    return seconds, read
