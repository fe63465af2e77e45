"""Tells a config that fits no sample from a sample that is bad."""

from collections.abc import Callable
from typing import TypeVar

from onward.data.batch import DataSetError
from onward.data.workers import is_death_of_worker
from onward.errors import describe
from onward.tensors.memory import is_out_of_memory

T = TypeVar("T")

_MOST_TRIED = 8


class CheckedReader:
    """Reads a split's samples, and ends the run if there is none that can be read.

    A sample that raises is skipped by the loader. But a model's `transform` also raises if, say,
    `in_channels` is wrong. So until a first sample has been read, a failure has others tried.
    """

    def __init__(self, split: str, count: int) -> None:
        self._split, self._has_read = split, False
        self._others = range(0, count, max(count // _MOST_TRIED, 1))[:_MOST_TRIED]

    def read(self, read: Callable[[int], T], number: int) -> T:
        try:
            sample = read(number)
        except Exception as error:
            if self._has_read or _may_pass(error):
                raise
            if any(_works(read, other) for other in (number, *self._others)):
                self._has_read = True
                raise
            raise DataSetError(
                f"No {self._split} sample can be prepared: {describe(error).rstrip('.')}. "
                "Check that the config's model section fits its data set."
            ) from error
        self._has_read = True
        return sample


def _works(read: Callable[[int], object], number: int) -> bool:
    try:
        read(number)
    except Exception as error:
        return _may_pass(error)
    return True


def _may_pass(error: Exception) -> bool:
    """Tell whether an error may be the machine's, and so says nothing about the config."""
    is_storage = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    return is_storage or is_out_of_memory(error) or is_death_of_worker(error)
