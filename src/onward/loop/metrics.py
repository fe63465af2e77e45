"""`run.log`: gathers each step's values into one row, and watches the metric of `--best`."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from onward.errors import UsageError, announce, suggestion
from onward.loop.attempt import Attempt
from onward.loop.images import as_png, is_picture
from onward.runs.lines import Entry
from onward.runs.vis import image_path, write_image
from onward.tensors.trees import is_number

_FLUSH_EVERY = 0.25  # seconds
LONGEST_LIST = 1000
_READY = frozenset({float, int, str, bool, type(None)})


class MetricLog:
    def __init__(self, attempt: Attempt, on_best: Callable[[], None]) -> None:
        self._attempt, self._on_best = attempt, on_best
        self._goal = attempt.settings.best
        # More may be logged at this step, so its row is part of the state.
        self._row: Entry = {"step": 0}
        self._finished: list[Entry] = []
        self._latest: Entry = {}
        self._best: float | None = None
        self._flush_at = 0.0
        self._warned_of_lost_image = False

    def log(self, values: Mapping[str, object]) -> None:
        if "step" in values:
            raise UsageError("run.log adds the step by itself. Give the value another name.")
        step = self._attempt.position.step
        if self._row["step"] != step:
            self.finish_row()
            self._row = {"step": step}
        for name, value in values.items():
            if type(value) in _READY:
                self._row[name] = value
            elif is_picture(value):
                self._log_image(name, as_png(name, value))
            else:
                self._row[name] = _held(name, value)
        if self._goal and self._goal.metric in values:
            self._judge(_plain(self._row.get(self._goal.metric)))

    def _log_image(self, name: str, png: bytes) -> None:
        """The row gets only the file's path, so no snapshot holds an image."""
        if self._attempt.catching_up_to or not self._attempt.group.is_rank_zero:
            return
        path = image_path(name, self._row["step"])
        try:
            write_image(self._attempt.dir / path, png)
        except OSError as error:
            if not self._warned_of_lost_image:
                announce(f"cannot write {path}: {error.strerror}. Training goes on without it.")
            self._warned_of_lost_image = True
        else:
            self._row[name] = path

    def _judge(self, value: Any) -> None:
        assert self._goal
        if is_number(value) and math.isfinite(value) and self._goal.beats(value, self._best):
            self._best = value
            self._on_best()

    def finish_row(self) -> None:
        if len(self._row) > 1 and not self._attempt.catching_up_to:
            self._finished.append(self._row)
        self._row = {"step": self._row["step"]}

    def flush_if_due(self, now: float) -> None:
        if now >= self._flush_at:
            self.flush()

    def flush(self) -> None:
        """Hand every row of an earlier step to the store."""
        self._flush_at = time.monotonic() + _FLUSH_EVERY
        if self._row["step"] != self._attempt.position.step:
            self.finish_row()
        if self._finished:
            rows, self._finished = list(map(_plain_row, self._finished)), []
            for row in rows:
                self._latest.update(row)
            self._attempt.store.log(rows)

    def latest(self) -> Entry:
        """The last finite number logged under each name."""
        values = {**self._latest, **_plain_row(self._row)}
        del values["step"]
        return {k: v for k, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}

    def warn_of_missing_goal(self) -> None:
        if self._goal and self._best is None:
            names = self.latest()
            advice = suggestion(self._goal.metric, names) or f" There are: {', '.join(names)}."
            announce(f"--best names {self._goal.metric!r}, which was never logged.{advice}")

    def state_dict(self) -> dict[str, Any]:
        goal = self._goal and [self._goal.metric, self._goal.lower_is_better]
        row = _plain_row(self._row)
        return {"row": row, "latest": self._latest, "goal": goal, "best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._row, self._latest, self._finished = state["row"], state["latest"], []
        self._best = state["best"] if state["goal"] == self.state_dict()["goal"] else None


def _held(name: str, value: Any) -> object:
    """The value as it is now. A GPU's tensor is copied there, since reading it means waiting."""
    if isinstance(value, torch.Tensor) and value.numel() <= (
        LONGEST_LIST if value.dim() == 1 else 1
    ):
        return _plain(value) if value.is_cpu else value.detach().clone()
    if is_number(value):
        return value.item() if hasattr(value, "item") else float(value)
    is_row = isinstance(value, numpy.ndarray | list | tuple) and len(value) <= LONGEST_LIST
    if is_row and all(map(is_number, value)):
        return [_plain(_held(name, item)) for item in value]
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


def _plain_row(row: Entry) -> Entry:
    if _READY.issuperset(map(type, row.values())):
        return row
    return {name: _plain(value) for name, value in row.items()}
