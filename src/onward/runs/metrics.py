"""Writes `metrics.jsonl`: one line per step, in rising order, rolled back with the weights."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from onward.runs.lines import Entry, LineWriter
from onward.runs.paths import RunPaths
from onward.runs.tensorboard import TensorBoard
from onward.runs.vis import drop_images_after


class MetricsFile:
    """Appends rows and rolls them back, and keeps `vis/` and `tensorboard/` in line with them."""

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._file = LineWriter(paths.metrics)
        self._tensorboard = TensorBoard(paths)
        self.feeds_tensorboard = True
        self.latest: Entry = {}

    def append(self, rows: list[Entry]) -> None:
        rows = [{name: _as_json(value) for name, value in row.items()} for row in rows]
        latest = dict(self.latest)  # Another thread shows it, so it is replaced, never edited.
        for row in rows:
            latest.update(row)
        self.latest = latest
        with contextlib.suppress(OSError):  # No checkpoint counts until `sync` has succeeded.
            self._file.append(rows, wait=False)
        if rows and self.feeds_tensorboard:
            self._tensorboard.rows_arrived(rows[-1]["step"])

    def roll_back(self, step: int) -> None:
        """Forget this step and all later ones. The snapshot holds what was logged at this one."""
        with contextlib.suppress(OSError):
            self._file.cut(step)
        drop_images_after(self._paths, step)
        if self.feeds_tensorboard:
            self._tensorboard.rolled_back(step)
        else:
            self._tensorboard.remember_rollback(step)

    def sync(self) -> None:
        """Put every row so far on disk, or raise an `OSError`."""
        self._file.append([], wait=True)

    def describe(self, step: int, command: Sequence[str], config: Mapping[Any, Any]) -> None:
        """Show in TensorBoard that this command and config are in force from this step on."""
        self._tensorboard.describe(step, command, config)

    def close(self) -> None:
        self.append([])
        self._tensorboard.close()


def _as_json(value: object) -> object:
    """Replace NaN and infinity, which JSON cannot hold, with None."""
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
