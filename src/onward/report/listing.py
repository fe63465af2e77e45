"""Describes each run in one line, for `onward ls`, at a cost that does not grow with its length."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.format import Event
from onward.report.terminal import STATE_COLOURS, Cell, Column, age, number, table
from onward.runs.lines import parse_line
from onward.runs.remote import is_url
from onward.runs.series import split_name
from onward.runs.status import RunStatus

_TAIL = 4096  # bytes of `metrics.jsonl` in which to look for the latest loss


@dataclass(frozen=True)
class Listed:
    """Holds one row of `onward ls`. The field names are the keys of its `--json`."""

    name: str
    path: str
    state: str
    kind: str  # of job
    has_steps: bool  # An unchanged program tells of none.
    step: int
    last_step: int | None
    epoch: int
    saved_step: int | None
    best: dict[str, Any] | None
    loss: float | None
    restarts: int
    created: float
    updated: float
    host: str
    trouble: str | None

    @property
    def best_value(self) -> float | None:
        return self.best.get("value") if self.best else None

    @property
    def progress(self) -> str:
        if not self.has_steps:
            return f"epoch {self.epoch}" if self.epoch else "-"
        # A run that ends early, by `break`, has finished all the same.
        if not self.last_step or self.step > self.last_step or self.state == Event.FINISHED:
            return f"{self.step:,}"
        return f"{self.step:,}/{self.last_step:,} {100 * self.step // self.last_step}%"


ORDERS: dict[str, Callable[[Listed], Any]] = {
    "name": lambda run: 0,  # Runs are found in this order, with 1000 after 999.
    "age": lambda run: -run.created,
    "updated": lambda run: -run.updated,
    "state": lambda run: run.state,
    "step": lambda run: run.step,
    "best": lambda run: run.best_value,
    "loss": lambda run: run.loss,
    "restarts": lambda run: run.restarts,
}


def run_name(folder: Path, root: Path) -> str:
    """Return what to call a run, which is also a way to give it as RUN."""
    path, top = str(folder), f"{root}{os.sep}"
    return path.removeprefix(top) if path.startswith(top) else min(path, _relative(path), key=len)


def _relative(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative == os.curdir else relative


def listed(status: RunStatus, name: str) -> Listed:
    record = status.record
    return Listed(
        name=name,
        path=name if is_url(name) else str(status.paths.root),
        state=status.state,
        kind=record.command.kind,
        has_steps=bool(record.fixed or record.step),
        step=record.step,
        last_step=record.last_step,
        epoch=record.epoch,
        saved_step=record.saved_step,
        best=record.best,
        loss=_latest_loss(status.paths.metrics),
        restarts=record.restarts,
        created=record.created,
        updated=record.updated,
        host=record.host,
        trouble=status.trouble,
    )


def _latest_loss(path: Path) -> float | None:
    """Read the first loss in the last row that has one. A validation's counts only if alone."""
    tail = b""
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
        tail = file.read(_TAIL)
    lines = [line for line in tail.splitlines(keepends=True) if b'loss"' in line]
    losses = [
        (split_name(name)[0].startswith(("val", "test")), value)
        for line in reversed(lines[-3:])
        for name, value in (parse_line(line) or {}).items()
        if split_name(name)[1] == "loss" and isinstance(value, float)
    ]
    return min(losses, key=lambda loss: loss[0])[1] if losses else None


def in_order(runs: Sequence[Listed], order: str, reverse: bool) -> list[Listed]:
    """Sort the runs. Those that lack the value come last, in either direction."""
    key = ORDERS[order]
    having = sorted((run for run in runs if key(run) is not None), key=key)
    if reverse:
        having.reverse()
    return having + [run for run in runs if key(run) is None]


def listing_lines(runs: Sequence[Listed]) -> list[str]:
    columns = [
        Column("RUN", keep_end=True),
        Column("STATE"),
        Column("STEP", is_number=True),
        Column("LOSS", is_number=True, drop_order=2),
        Column("BEST", drop_order=1),
        Column("RESTARTS", is_number=True, drop_order=3),
        Column("AGE", is_number=True, drop_order=4),
        Column("UPDATED", is_number=True, drop_order=5),
    ]
    now = time.time()
    rows: list[list[str | Cell]] = [
        [
            run.name,
            Cell(run.state, STATE_COLOURS[run.state]),
            run.progress,
            number(run.loss),
            f"{run.best['metric']} {number(run.best_value)}" if run.best else "-",
            str(run.restarts),
            age(now - run.created) if run.created else "-",
            f"{age(now - run.updated)} ago" if run.updated else "-",
        ]
        for run in runs
    ]
    return table(columns, rows)
