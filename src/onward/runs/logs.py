"""Reads `logs/`, while the run may still be adding to it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from onward.format import RunState
from onward.runs.paths import RunPaths
from onward.runs.status import read_status

_ATTEMPT = re.compile(r"attempt-([0-9]+)")
_POLL = 0.2  # seconds


class Line(NamedTuple):
    attempt: int
    text: str


def attempts_logged(paths: RunPaths, rank: int) -> list[int]:
    """List the attempts that have a log of this rank."""
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(paths.logs)
    numbers = {int(match[1]) for match in map(_ATTEMPT.match, names) if match}
    return sorted(number for number in numbers if paths.log(number, rank).is_file())


class LogReader:
    """Reads one rank's output, of one attempt or of each in turn. No line is given twice."""

    def __init__(self, paths: RunPaths, rank: int, attempt: int | None) -> None:
        self._paths, self._rank, self._only = paths, rank, attempt
        self._attempt, self._offset = attempt or 0, 0
        self._is_over = False

    def read(self, more_to_come: bool) -> Iterator[Line]:
        """Yield the new lines. With `more_to_come`, hold back one that is still being written."""
        attempts = [n for n in attempts_logged(self._paths, self._rank) if n >= self._attempt]
        for attempt in attempts:
            if self._only not in (None, attempt):
                self._is_over = True
                return
            if attempt != self._attempt:
                self._attempt, self._offset = attempt, 0
            yield from self._lines(is_growing=more_to_come and attempt == attempts[-1])

    def follow(self) -> Iterator[Line]:
        """Yield lines as they come, across restarts, until the run or the attempt has ended."""
        while not self._is_over:
            self._is_over = read_status(self._paths.root).state != RunState.RUNNING
            yield from self.read(more_to_come=not self._is_over)
            if not self._is_over:
                time.sleep(_POLL)

    def _lines(self, is_growing: bool) -> Iterator[Line]:
        with self._paths.log(self._attempt, self._rank).open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if is_growing and not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                # A progress bar redraws its line, and only the last drawing counts.
                last = line.rstrip(b"\r\n").rpartition(b"\r")[2]
                yield Line(self._attempt, last.decode(errors="replace"))
