"""Describes each run in one line, for `onward ls`, at a cost that does not grow with its length."""

import contextlib
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from onward.config.units import counted
from onward.errors import printable
from onward.format import Event
from onward.report.terminal import STATE_COLOURS, Cell, Column, age, number, table, width
from onward.runs.lines import parse_line
from onward.runs.record import Parent
from onward.runs.remote import is_url
from onward.runs.series import split_name
from onward.runs.status import RunStatus

_TAIL = 4096  # bytes of `metrics.jsonl` in which to look for the latest loss
_MOST_KEYS = 30  # of the config, as columns
_FIRST_KEYS = 4  # These are worth more than a run's age, in a narrow terminal.
_WIDEST_VALUE = 24
_WORD = re.compile(r"(?!(true|false|null|nan|inf)$)(?=[^\W\d]|/)[\w./:@+-]+")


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
    parent: dict[str, Any] | None  # of a fork: its `name`, `path` and `created`, and the `step`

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
        parent=_parent(record.parent, status.paths.root, name) if record.parent else None,
    )


def _parent(parent: Parent, folder: Path, name: str) -> dict[str, Any]:
    """Describe a fork's parent. One that lies beside it is named as the fork is."""
    place, own_name = os.path.split(parent.path)
    is_beside = place == str(folder.parent)
    shown = os.path.join(os.path.dirname(name), own_name) if is_beside else parent.path
    return {"name": shown, **vars(parent)}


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


def listing_lines(runs: Sequence[Listed], configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lay out the runs, with a column for each key of `configs` as far as there is room."""
    uses = Counter(key for config in configs for key in config)
    keys = [key for key, _ in uses.most_common(_MOST_KEYS)]
    columns = [
        Column("RUN", keep_end=True),
        Column("STATE"),
        Column("STEP", is_number=True),
        Column("LOSS", is_number=True, drop_order=2),
        Column("BEST", drop_order=1),
        Column("RESTARTS", is_number=True, drop_order=_FIRST_KEYS + 3),
        Column("AGE", is_number=True, drop_order=_FIRST_KEYS + 4),
        Column("UPDATED", is_number=True, drop_order=_FIRST_KEYS + 5),
        *(Column(k, drop_order=n + (3 if n < _FIRST_KEYS else 6)) for n, k in enumerate(keys)),
    ]
    now, is_cut = time.time(), width() < math.inf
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
            *(_shown(config[key], is_cut) if key in config else "-" for key in keys),
        ]
        for run, config in zip(runs, configs, strict=True)
    ]
    lines = table(columns, rows)
    titles = f"{click.unstyle(lines[0])}  "
    if hidden := len(uses) - sum(f"  {printable(key)}  " in titles for key in keys):
        lines.append(f"({counted(hidden, 'more key')} in --json)")
    return lines


def _shown(value: object, is_cut: bool) -> str:
    """Format a config's value. Text is quoted where it could pass for something else."""
    is_plain = type(value) in (int, float) or (isinstance(value, str) and _WORD.fullmatch(value))
    text = str(value) if is_plain else json.dumps(value, ensure_ascii=False, default=str)
    if is_cut and len(text) > _WIDEST_VALUE:
        half = _WIDEST_VALUE // 2 - 1  # Paths and names differ at either end.
        return f"{text[:half]}..{text[-half:]}"
    return text
