"""`run.log`: gathers each step's values into one row, and watches the metric of `--best`."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy
import torch

from onward import format
from onward.errors import UsageError, announce, suggestion
from onward.loop.attempt import Attempt
from onward.loop.images import as_png, is_picture
from onward.runs.lines import Entry
from onward.runs.vis import image_path, write_image
from onward.tensors.readout import Readout, from_bytes, read_out, to_bytes
from onward.tensors.trees import is_number

_FLUSH_EVERY = 0.25  # seconds
LONGEST_LIST = 1000
_READY = frozenset({float, int, str, bool, type(None)})
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class MetricLog:
    """Collects one row for each step, and hands finished rows to the store a few times a second.

    A value from a GPU stands in its row as a `Readout`, which gives it by its name, and the row
    is held back until that has arrived. So logging waits only for the metric of `--best`.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._goal = attempt.settings.best
        # More may be logged at this step, so its row is part of the state.
        self._row: Entry = {"step": 0}
        self._finished: list[Entry] = []
        self._latest: Entry = {}
        self._best: float | None = None
        self._flush_at = 0.0
        self._warned_of_lost_image = False

    def log(self, values: Mapping[str, object]) -> bool:
        """Add values to the current step's row. Returns whether `--best` has a new best."""
        if "step" in values:
            raise UsageError("run.log adds the step by itself. Give the value another name.")
        step = self._attempt.position.step
        if self._row["step"] != step:
            self.finish_row()
            self._row = {"step": step}
        on_device = {}
        for name, value in values.items():
            if type(value) in _READY or type(value) is Readout:
                self._row[name] = value
            elif is_picture(value):
                self._log_image(name, as_png(name, value))
            elif _is_few_numbers(value) and type(value) in _PLAIN and not value.is_cpu:
                self._row[name], on_device[name] = None, value
            else:
                self._row[name] = _held(name, value)
        if on_device:
            self._row.update(dict.fromkeys(on_device, self._read_out(on_device)))
        return self._goal is not None and self._goal.metric in values and self._is_new_best()

    def _read_out(self, tensors: dict[str, torch.Tensor]) -> Readout[dict[str, torch.Tensor]]:
        """Send tensors to the host as they are now, in one copy."""
        names, values = list(tensors), list(tensors.values())
        data, layout = to_bytes(values, values[0].device)
        copy = read_out(data, self._attempt.status)
        return copy.then(lambda data: dict(zip(names, from_bytes(data, layout), strict=True)))

    def _log_image(self, name: str, png: bytes) -> None:
        """Write an image to its file. The row gets only the path, so no snapshot holds it."""
        if self._attempt.is_resuming or not self._attempt.group.is_rank_zero:
            return
        path = image_path(name, self._row["step"])
        try:
            write_image(self._attempt.folder.link / path, png)
        except OSError as error:
            if not self._warned_of_lost_image:
                announce(f"cannot write {path}: {error.strerror}. Training goes on without it.")
            self._warned_of_lost_image = True
        else:
            self._row[name] = path

    def _is_new_best(self) -> bool:
        assert self._goal
        value: Any = _plain_row(self._row).get(self._goal.metric)
        if is_number(value) and math.isfinite(value) and self._goal.beats(value, self._best):
            self._best = value
            return True
        return False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Drop the numbers that are logged inside, and let none count as the best."""
        kept = self._row, self._goal, self._finished
        self._row, self._goal, self._finished = {"step": self._attempt.position.step}, None, []
        try:
            yield
        finally:
            self._row, self._goal, self._finished = kept

    def finish_row(self) -> None:
        if len(self._row) > 1 and not self._attempt.resume_target:
            self._finished.append(self._row)
        self._row = {"step": self._row["step"]}

    def flush_if_due(self, now: float) -> None:
        if now >= self._flush_at:
            self.flush(wait=False)

    def flush(self, wait: bool = True) -> None:
        """Hand every row of an earlier step to the store or, without `wait`, those at hand."""
        if rows := self.take_rows(wait):
            self._attempt.store.log(rows)

    def take_rows(self, wait: bool = True) -> list[Entry]:
        """Return those rows, for the caller to hand to the store."""
        self._flush_at = time.monotonic() + _FLUSH_EVERY
        if wait:
            self._attempt.backlog.work_off(wait=True)
        if self._row["step"] != self._attempt.position.step:
            self.finish_row()
        ready = self._finished if wait else itertools.takewhile(_has_arrived, self._finished)
        rows = list(map(_plain_row, ready))
        del self._finished[: len(rows)]
        for row in rows:
            self._latest.update(row)
        return rows

    def latest(self) -> Entry:
        """Return the last finite number logged under each name."""
        values = {**self._latest, **_plain_row(self._row)}
        del values["step"]
        return {k: v for k, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}

    def warn_of_missing_goal(self) -> None:
        if self._goal and self._best is None:
            names = self.latest()
            advice = suggestion(self._goal.metric, names) or f" There are: {', '.join(names)}."
            announce(f"--best names {self._goal.metric!r}, which was never logged.{advice}")

    def state_dict(self) -> dict[str, Any]:
        return format.METRIC_LOG.dump(self, _row=_plain_row(self._row), _goal=self._stored_goal())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = format.METRIC_LOG.load(state)
        self._row, self._latest, self._finished = saved["_row"], saved["_latest"], []
        self._best = saved["_best"] if saved["_goal"] == self._stored_goal() else None

    def _stored_goal(self) -> list[object] | None:
        return [self._goal.metric, self._goal.lower_is_better] if self._goal else None


def _is_few_numbers(value: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor):
        return False
    return value.numel() <= (LONGEST_LIST if value.dim() == 1 else 1)


def _held(name: str, value: Any) -> object:
    """Return the value as it is now, in plain numbers or text."""
    if _is_few_numbers(value):
        return _plain(value)
    if is_number(value):
        return value.item() if hasattr(value, "item") else float(value)
    is_row = isinstance(value, numpy.ndarray | list | tuple) and len(value) <= LONGEST_LIST
    if is_row and all(map(is_number, value)):
        return [_held(name, item) for item in value]
    if isinstance(value, str):
        return str(value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise UsageError(
        f"The metric {name!r} is a {type(value).__name__}{shape}; "
        f"expected a number, text, an image, or up to {LONGEST_LIST} numbers in a row."
    )


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value.tolist()
    return value


def _has_arrived(row: Entry) -> bool:
    if Readout not in map(type, row.values()):
        return True
    return all(value.is_ready() for value in row.values() if type(value) is Readout)


def _plain_row(row: Entry) -> Entry:
    """Return the row in plain values. A name that its readout turns out to lack is left out."""
    if Readout not in map(type, row.values()):
        return row
    return {
        name: _plain(value.get()[name]) if type(value) is Readout else value
        for name, value in row.items()
        if type(value) is not Readout or name in value.get()
    }
