"""Writes the text of `onward show`, the most urgent first."""

import shlex
import textwrap
import time
from collections.abc import Iterator

import click

from onward.config.units import counted, format_duration, format_size
from onward.errors import printable
from onward.format import Event, JobKind
from onward.report import terminal
from onward.report.curves import Curve
from onward.report.details import ACTIVITIES, RunDetails, as_text
from onward.report.terminal import Cell, Column, date, heading, number, table

_INDENT = "  "
_BLOCKS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH, _BAR_WIDTH = 16, 24
_MOST_INCIDENTS, _MOST_CHECKPOINTS, _MOST_SAMPLES = 20, 10, 20
_SERIOUS = ("failure", "failed", "died", "damaged checkpoint", "failed save", "not saved")
_KINDS = {
    JobKind.PROGRAM: "unchanged program",
    JobKind.SPLITS: "onward splits",
    JobKind.CYCLE: "onward cycle",
    JobKind.PIPELINE: "onward pipeline",
}
_RESUMABLE = (Event.STOPPED, Event.FAILED, "dead")


def summary_lines(details: RunDetails, everything: bool) -> Iterator[str]:
    yield from _overview(details)
    sections = {
        "Could not be read": [line for text in details.warnings for line in _wrapped(text)],
        "Metrics": _metrics(details),
        "Incidents": list(_incidents(details, everything)),
        "Memory and skips": [
            line for text in decisions(details, everything) for line in _wrapped(text)
        ],
        "Kept with the tracked state": _wrapped(", ".join(details.kept)) if details.kept else [],
        "Time": _time(details),
        "Checkpoints": _checkpoints(details, everything),
        "Config": [
            line
            for key, value in details.config.items()
            for line in _wrapped(f"{key}: {as_text(value)}")
        ],
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", heading(title), *lines)


def _overview(details: RunDetails) -> Iterator[str]:
    run = details.run
    state = "dead without notice" if run.state == "dead" else run.state
    yield f"{heading(run.name)}  {click.style(state, fg=terminal.STATE_COLOURS[run.state])}"
    facts = {"folder": run.path}
    if run.state != "damaged":
        facts = {"kind": _KINDS.get(run.kind, run.kind)}
        if run.has_steps:
            facts["step"] = run.progress + (f", epoch {run.epoch}" if run.epoch else "")
        elif run.epoch:
            facts["epoch"] = str(run.epoch)
        if parent := run.parent:
            is_behind = run.step < parent["step"]
            replay = "; it has yet to replay up to there" if is_behind else ""
            facts["parent"] = f"{parent['name']}, forked at step {parent['step']:,}{replay}"
        if best := run.best:
            facts["best"] = f"{best['metric']} {number(run.best_value)} at step {best.get('step')}"
        heard = terminal.age(time.time() - (run.updated or run.created))
        facts |= {
            "restarts": str(run.restarts),
            "began": date(run.created),
            "updated": f"{heard} ago, on {run.host}",
            "command": details.command or "(interactive)",
            "folder": run.path,
        }
        if mirror := details.mirror:
            has = mirror["file"] or "no checkpoint yet"
            has = has if mirror["step"] is None else f"step {mirror['step']}"
            outage = f"; it cannot be updated: {mirror['outage']}" if mirror["outage"] else ""
            facts["mirror"] = f"{mirror['url']} has {has}{outage}"
        if details.mismatch:
            facts["mismatch"] = details.mismatch
        if run.state in _RESUMABLE and details.command:
            facts["go on"] = f"onward resume {shlex.quote(run.name)}"
    for label, text in facts.items():
        yield from _wrapped(text, f"{_INDENT}{label:<10}")


def _wrapped(text: str, first: str = _INDENT) -> list[str]:
    """Wrap a line to the terminal's width, so that nothing is cut."""
    text, room = printable(text), terminal.width()
    if len(first + text) <= room:
        return [first + text]
    rest = " " * max(len(first), 4)
    return textwrap.TextWrapper(max(int(room), 20), first, rest, break_on_hyphens=False).wrap(text)


def _metrics(details: RunDetails) -> list[str]:
    columns = [
        Column(""),
        Column("LAST", is_number=True),
        Column("MIN", is_number=True, drop_order=1),
        Column("AT STEP", is_number=True, drop_order=4),
        Column("MAX", is_number=True, drop_order=2),
        Column("AT STEP", is_number=True, drop_order=4),
        Column("TREND" if terminal.can_draw() else "", drop_order=3),
        Column("", drop_order=5),
    ]
    rows = []
    for name, curve in details.curves.items():
        figures = curve.figures()
        keys = ("last", "min", "min_step", "max", "max_step")
        values = [
            f"{figures[key]:,}" if "step" in key and key in figures else number(figures.get(key))
            for key in keys
        ]
        nonfinite = f"{figures['nonfinite']:,} non-finite" if figures["nonfinite"] else ""
        rows.append([name, *values, _trend(curve), nonfinite])
    return table(columns, rows, _INDENT) if rows else []


def _trend(curve: Curve) -> str:
    if len(curve.values) < 2 or not terminal.can_draw():
        return ""
    halves = (curve.means(_TREND_WIDTH).values / 2).tolist()  # so that no difference overflows
    low, span = min(halves), max(halves) - min(halves)
    is_flat = span <= 1e-9 * abs(low)
    return "".join(_BLOCKS[0 if is_flat else round((v - low) / span * 7)] for v in halves)


def _incidents(details: RunDetails, everything: bool) -> Iterator[str]:
    shown = details.incidents if everything else details.incidents[-_MOST_INCIDENTS:]
    if not shown:
        yield f"{_INDENT}none"
    if left_out := len(details.incidents) - len(shown):
        yield from _wrapped(f"({left_out:,} earlier ones: see --all)")
    for incident in shown:
        kind = click.style(incident.kind, fg="red" if incident.kind in _SERIOUS else "yellow")
        where = "" if incident.step is None else f" at step {incident.step:,}"
        yield f"{_INDENT}{date(incident.time)[5:] or '-'}  {kind}{where}"
        lost = f"; lost {incident.cost}" if incident.cost else ""
        verdict = f"; {incident.verdict.text}" if incident.verdict else ""
        yield from _wrapped(incident.description + lost + verdict, _INDENT * 2)
        is_why_it_failed = details.run.state == Event.FAILED and incident is shown[-1]
        if everything or is_why_it_failed:
            yield from (f"{_INDENT * 3}{printable(s)}" for s in incident.report.splitlines())


def decisions(details: RunDetails, everything: bool = False) -> Iterator[str]:
    """Describe the memory limits that the run has found, and what it has skipped."""
    found = details.decisions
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
            f"index {', '.join(shown)}{', ...' if len(shown) < len(samples) else ''}"
        )


def _time(details: RunDetails) -> list[str]:
    if not (total := sum(details.seconds.values())):
        return []
    block = "█" if terminal.can_draw() else "#"
    rows = [
        [
            ACTIVITIES.get(key, key),
            format_duration(seconds),
            f"{seconds / total:.1%}",
            block * round(_BAR_WIDTH * seconds / total),
        ]
        for key, seconds in details.seconds.items()
    ]
    columns = [
        Column(""),
        Column("", is_number=True),
        Column("", is_number=True),
        Column("", drop_order=1),
    ]
    return table(columns, [*rows, ["in all", format_duration(total), "", ""]], _INDENT)


def _checkpoints(details: RunDetails, everything: bool) -> list[str]:
    shown = details.checkpoints if everything else details.checkpoints[-_MOST_CHECKPOINTS:]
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
    columns = [
        Column(""),
        Column("STEP", is_number=True),
        Column("EPOCH", is_number=True, drop_order=2),
        Column("SIZE", is_number=True, drop_order=1),
        Column("SAVED", drop_order=3),
        Column(""),
    ]
    lines = table(columns, rows, _INDENT) if rows else []
    left_out = len(details.checkpoints) - len(shown)
    return lines + (_wrapped(f"({left_out:,} earlier ones: see --all)") if left_out else [])
