"""A run's story as lines of text, the most urgent first."""

import shlex
import textwrap
import time
from collections.abc import Iterator

import click

from onward.config.units import counted, format_duration, format_size
from onward.report import terminal
from onward.report.curves import Curve
from onward.report.story import ACTIVITIES, Story, as_text
from onward.report.terminal import Cell, Column, date, heading, number, printable, table

_INDENT = "  "
_BLOCKS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH, _BAR_WIDTH = 16, 24
_MOST_INCIDENTS, _MOST_CHECKPOINTS, _MOST_SAMPLES = 20, 10, 20
_GRAVE = ("failure", "failed", "died", "damaged checkpoint", "failed save")
_KINDS = {
    "program": "unchanged program",
    "splits": "onward splits",
    "cycle": "onward cycle",
    "pipeline": "onward pipeline",
}
_RESUMABLE = ("stopped", "failed", "dead")


def summary_lines(story: Story, everything: bool) -> Iterator[str]:
    yield from _overview(story)
    sections = {
        "Could not be read": [line for text in story.warnings for line in _wrapped(text)],
        "Metrics": _metrics(story),
        "Incidents": list(_incidents(story, everything)),
        "Memory and skips": [
            line for text in decisions(story, everything) for line in _wrapped(text)
        ],
        "Time": _time(story),
        "Checkpoints": _checkpoints(story, everything),
        "Config": [
            line
            for key, value in story.config.items()
            for line in _wrapped(f"{key}: {as_text(value)}")
        ],
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", heading(title), *lines)


def _overview(story: Story) -> Iterator[str]:
    run = story.run
    state = "dead without notice" if run.state == "dead" else run.state
    yield f"{heading(run.name)}  {click.style(state, fg=terminal.STATE_COLOURS[run.state])}"
    facts = {"folder": run.path}
    if run.state != "damaged":
        facts = {"kind": _KINDS.get(run.kind, run.kind)}
        if run.has_steps:
            facts["step"] = run.progress + (f", epoch {run.epoch}" if run.epoch else "")
        elif run.epoch:
            facts["epoch"] = str(run.epoch)
        if best := run.best:
            facts["best"] = f"{best['metric']} {number(run.best_value)} at step {best.get('step')}"
        heard = terminal.age(time.time() - (run.updated or run.created))
        facts |= {
            "restarts": str(run.restarts),
            "began": date(run.created),
            "updated": f"{heard} ago, on {run.host}",
            "command": story.command or "(interactive)",
            "folder": run.path,
        }
        if run.state in _RESUMABLE and story.command:
            facts["go on"] = f"onward resume {shlex.quote(run.name)}"
    for label, text in facts.items():
        yield from _wrapped(text, f"{_INDENT}{label:<10}")


def _wrapped(text: str, first: str = _INDENT) -> list[str]:
    """A narrow terminal gets more lines, and loses nothing."""
    text, room = printable(text), terminal.width()
    if len(first + text) <= room:
        return [first + text]
    rest = " " * max(len(first), 4)
    return textwrap.TextWrapper(max(int(room), 20), first, rest, break_on_hyphens=False).wrap(text)


def _metrics(story: Story) -> list[str]:
    spare = {"LAST": 0, "MIN": 1, "AT STEP": 4, "MAX": 2}
    columns = [Column(""), *(Column(title, True, spare[title]) for title in (*spare, "AT STEP"))]
    columns += [Column("TREND" * terminal.can_draw(), spare=3), Column("", spare=5)]
    rows = []
    for name, curve in story.curves.items():
        figures = curve.figures()
        keys = ("last", "min", "min_step", "max", "max_step")
        values = [
            f"{figures[key]:,}" if "step" in key and key in figures else number(figures.get(key))
            for key in keys
        ]
        nonfinite = f"{figures['nonfinite']:,} non-finite" * bool(figures["nonfinite"])
        rows.append([name, *values, _trend(curve), nonfinite])
    return table(columns, rows, _INDENT) if rows else []


def _trend(curve: Curve) -> str:
    if len(curve.values) < 2 or not terminal.can_draw():
        return ""
    halves = (curve.means(_TREND_WIDTH).values / 2).tolist()  # so that no difference overflows
    low, span = min(halves), max(halves) - min(halves)
    is_flat = span <= 1e-9 * abs(low)
    return "".join(_BLOCKS[0 if is_flat else round((v - low) / span * 7)] for v in halves)


def _incidents(story: Story, everything: bool) -> Iterator[str]:
    shown = story.incidents if everything else story.incidents[-_MOST_INCIDENTS:]
    if not shown:
        yield f"{_INDENT}none"
    if left_out := len(story.incidents) - len(shown):
        yield from _wrapped(f"({left_out:,} earlier ones: see --all)")
    for incident in shown:
        kind = click.style(incident.kind, fg="red" if incident.kind in _GRAVE else "yellow")
        where = "" if incident.step is None else f" at step {incident.step:,}"
        yield f"{_INDENT}{date(incident.time)[5:] or '-'}  {kind}{where}"
        lost = f"; lost {incident.cost}" if incident.cost else ""
        yield from _wrapped(incident.story + lost, _INDENT * 2)
        is_why_it_failed = story.run.state == "failed" and incident is shown[-1]
        if everything or is_why_it_failed:
            yield from (f"{_INDENT * 3}{printable(s)}" for s in incident.report.splitlines())


def decisions(story: Story, everything: bool = False) -> Iterator[str]:
    """What the run has learned about memory, and what it has left out, in sentences."""
    found = story.decisions
    for purpose, limit in found["memory_limits"].items():
        yield (
            f"memory limit ({purpose}): a size of {number(limit['fitted'])} fits, "
            f"{number(limit['failed'])} does not"
        )
    if count := found["split_batches"]:
        yield f"{counted(count, 'batch', 'batches')} split to fit in memory"
    if count := found["skipped_updates"]:
        yield f"{counted(count, 'non-finite update')} skipped"
    for loader, samples in found["skipped_samples"].items():
        shown = list(samples)[: None if everything else _MOST_SAMPLES]
        yield (
            f"{counted(len(samples), 'sample')} of {loader} skipped "
            f"{counted(sum(samples.values()), 'time')}: "
            f"index {', '.join(shown)}{', ...' * (len(shown) < len(samples))}"
        )


def _time(story: Story) -> list[str]:
    if not (total := sum(story.seconds.values())):
        return []
    block = "█" if terminal.can_draw() else "#"
    rows = [
        [
            ACTIVITIES.get(key, key),
            format_duration(seconds),
            f"{seconds / total:.1%}",
            block * round(_BAR_WIDTH * seconds / total),
        ]
        for key, seconds in story.seconds.items()
    ]
    columns = [Column(""), Column("", True), Column("", True), Column("", spare=1)]
    return table(columns, [*rows, ["in all", format_duration(total), "", ""]], _INDENT)


def _checkpoints(story: Story, everything: bool) -> list[str]:
    shown = story.checkpoints if everything else story.checkpoints[-_MOST_CHECKPOINTS:]
    rows: list[list[str | Cell]] = [
        [c["name"], "-", "-", "-", "-", Cell(f"damaged: {c['damage']}", "red")]
        if c["damage"]
        else [
            c["name"],
            f"{c['step']:,}",
            str(c["epoch"]),
            format_size(c["bytes"]),
            date(c["time"]),
            "",
        ]
        for c in shown
    ]
    columns = [Column(""), Column("STEP", True), Column("EPOCH", True, 2), Column("SIZE", True, 1)]
    lines = table([*columns, Column("SAVED", spare=3), Column("")], rows, _INDENT) if rows else []
    left_out = len(story.checkpoints) - len(shown)
    return lines + (_wrapped(f"({left_out:,} earlier ones: see --all)") if left_out else [])
