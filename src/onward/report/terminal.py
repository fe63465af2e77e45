"""Formats text for a terminal or a pipe: tables that fit, colour where wanted, and strict JSON."""

import io
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from onward.errors import printable
from onward.format import Event

STATE_COLOURS = {
    "running": "cyan",
    Event.FINISHED: "green",
    Event.STOPPED: "yellow",
    Event.FAILED: "red",
    "dead": "red",
    "damaged": "magenta",
}

_GAP = "  "
_NARROWEST = 8
_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
_OTHER_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")


class Column(NamedTuple):
    title: str
    is_number: bool = False
    drop_order: int = 0  # A narrow terminal loses the highest first, and never a 0.
    keep_end: bool = False  # Cut it at the front if it must be cut, as for a path.


class Cell(NamedTuple):
    text: str
    colour: str | None = None


def with_only_colours(text: str) -> str:
    """Remove from a program's output the escapes that move the cursor or do worse."""
    parts = _COLOUR.split(_OTHER_ESCAPES.sub("", text))
    parts[::2] = ("\t".join(map(printable, part.split("\t"))) for part in parts[::2])
    return "".join(parts)


def heading(text: str) -> str:
    return click.style(printable(text), bold=True)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def date(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else "-"


def can_draw() -> bool:
    """Tell whether stdout can carry block characters."""
    return "utf" in (sys.stdout.encoding or "").lower()


def width() -> float:
    """Return the terminal's width, or infinity for a pipe, for which nothing is cut."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf


def table(
    columns: Sequence[Column], rows: Iterable[Sequence[str | Cell]], indent: str = ""
) -> list[str]:
    """Lay out a table as lines that fit the terminal.

    Rich measures and cuts the cells. Its `Table` cannot drop columns or cut a path at the front,
    and takes longer to draw 1,000 runs than all the rest of `onward ls`.
    """
    cells = [[_cell(value) for value in row] for row in rows]
    if any(column.title for column in columns):
        cells.insert(0, [Cell(printable(column.title), "bright_black") for column in columns])
    needs = [max((cell_len(row[n].text) for row in cells), default=0) for n in range(len(columns))]
    widths = _fit(columns, needs, width() - len(indent))
    return [
        indent + _GAP.join(_drawn(row[n], columns[n], size) for n, size in widths.items()).rstrip()
        for row in cells
    ]


def _fit(columns: Sequence[Column], needs: Sequence[int], room: float) -> dict[int, int]:
    """Return the width of each column that stays: drop what may go, then cut the widest."""
    widths = {index: need for index, need in enumerate(needs) if need}

    def excess() -> float:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    for index in sorted(widths, key=lambda index: -columns[index].drop_order):
        if columns[index].drop_order and excess() > 0:
            del widths[index]
    while excess() > 0:
        widest = max(widths, key=lambda index: (not columns[index].is_number, widths[index]))
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    return widths


def _cell(value: str | Cell) -> Cell:
    text, colour = value if isinstance(value, Cell) else (value, None)
    return Cell(printable(text), colour)


def _drawn(cell: Cell, column: Column, size: int) -> str:
    text = cell.text
    if cell_len(text) > size:
        mark = "…" if can_draw() else "~"
        if column.keep_end:
            text = mark + set_cell_size(text[::-1], size - 1)[::-1]
        else:
            text = set_cell_size(text, size - 1) + mark
    padding = " " * (size - cell_len(text))
    text = click.style(text, fg=cell.colour) if cell.colour else text
    return padding + text if column.is_number else text + padding


def escape_unencodable() -> None:
    """Have stdout print an escape, and not raise, for a character that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_lines(lines: Iterable[str]) -> None:
    escape_unencodable()
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    # With `color=None`, click keeps the colours only on a terminal.
    click.echo("\n".join(lines), sys.stdout, color=False if is_plain else None)


def print_json(value: object) -> None:
    click.echo(json.dumps(as_json(value), indent=2))


def as_json(value: object) -> object:
    """Convert a value for strict JSON. What that cannot hold, such as infinity, becomes text."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    is_plain = isinstance(value, str | int | None)
    return value if is_plain or (isinstance(value, float) and math.isfinite(value)) else str(value)
