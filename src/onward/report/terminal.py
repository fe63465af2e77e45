"""Text for a terminal or a pipe: tables that fit, colour where it is wanted, and strict JSON."""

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

STATE_COLOURS = {
    "running": "cyan",
    "finished": "green",
    "stopped": "yellow",
    "failed": "red",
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
    spare: int = 0  # On a narrow terminal, columns with a higher number are left out first.
    keep_end: bool = False  # If it has to be cut, as for a path.


class Cell(NamedTuple):
    text: str
    colour: str | None = None


def printable(text: str) -> str:
    """The user's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.expandtabs())


def with_only_colours(text: str) -> str:
    """A program's output, without the escapes that move the cursor or do worse."""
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
    """Whether block characters will arrive as such."""
    return "utf" in (sys.stdout.encoding or "").lower()


def width() -> float:
    """A pipe has no width, so nothing is cut for it."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf


def table(
    columns: Sequence[Column], rows: Iterable[Sequence[str | Cell]], indent: str = ""
) -> list[str]:
    cells = [[_cell(value) for value in row] for row in rows]
    if any(column.title for column in columns):
        cells.insert(0, [Cell(printable(column.title), "bright_black") for column in columns])
    needs = [max((cell_len(row[n].text) for row in cells), default=0) for n in range(len(columns))]
    widths = fit(columns, needs, width() - len(indent))
    return [
        indent + _GAP.join(_drawn(row[n], columns[n], size) for n, size in widths.items()).rstrip()
        for row in cells
    ]


def fit(columns: Sequence[Column], needs: Sequence[int], room: float) -> dict[int, int]:
    """The width of each column that stays: spare ones go, and then the widest is cut."""
    widths = {index: need for index, need in enumerate(needs) if need}

    def excess() -> float:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    for index in sorted(widths, key=lambda index: -columns[index].spare):
        if columns[index].spare and excess() > 0:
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


def print_lines(lines: Iterable[str]) -> None:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    text, encoding = "\n".join(lines), sys.stdout.encoding or "utf-8"
    # With `color=None`, click keeps the colours only on a terminal.
    click.echo(
        text.encode(encoding, "backslashreplace").decode(encoding),
        color=False if is_plain else None,
    )


def print_json(value: object) -> None:
    click.echo(json.dumps(as_json(value), indent=2))


def as_json(value: object) -> object:
    """What JSON has no word for, such as infinity, becomes text."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    is_plain = isinstance(value, str | int | None)
    return value if is_plain or (isinstance(value, float) and math.isfinite(value)) else str(value)
