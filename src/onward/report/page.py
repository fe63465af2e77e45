"""Writes the page of `onward report`. Python gathers the facts as JSON; `page.js` draws them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from onward.config.units import format_duration, format_size
from onward.errors import UsageError, announce, printable
from onward.report.curves import Curve
from onward.report.details import ACTIVITIES, Incident, RunDetails, as_text, read_details
from onward.report.summary import decisions
from onward.report.terminal import as_json
from onward.runs import durable
from onward.runs.secrets import Blanker
from onward.runs.series import split_name

# The plotting library takes 5 MB. These keep all the rest below as much again.
_POINTS = 140_000
_INCIDENTS = 1000
_REPORT_TEXT = 800_000
_POINTS_PER_CURVE = range(20, 6000)
_MEANS_PER_CURVE = 150
_MOST_CHECKPOINTS = 12


def write_page(names: Mapping[Path, str], target: Path) -> int:
    """Write the page for these run folders, each under its name, and return its size."""
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The page cannot be named {target.name!r}. End its name with .html.")
    all_details = [read_details(folder, name) for folder, name in names.items()]
    for details in all_details:
        for warning in details.warnings:
            announce(printable(warning))
    page = render(all_details).encode()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        durable.replace_file(target, page)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another -o.") from None
    return len(page)


def render(all_details: Sequence[RunDetails]) -> str:
    curves = sum(len(details.curves) for details in all_details)
    points = min(max(_POINTS // (curves or 1), _POINTS_PER_CURVE.start), _POINTS_PER_CURVE.stop)
    labels = _labels([details.run.name for details in all_details])
    runs = [
        _run(s, label, points, len(all_details))
        for s, label in zip(all_details, labels, strict=True)
    ]
    facts = json.dumps({"runs": runs, "activities": ACTIVITIES}, separators=(",", ":"))
    files = resources.files("onward.report")
    parts = {
        name: (files / name).read_text("utf-8") for name in ("page.css", "charts.js", "page.js")
    }
    parts["plotly"] = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(
        "utf-8"
    )
    # With no `<` in it, nothing that a user has written can end the element that holds it.
    parts["facts"] = facts.replace("<", "\\u003c")
    template = (files / "page.html").read_text("utf-8")
    return re.sub(r"/\*include (\S+)\*/", lambda match: parts[match[1]], template)


def _labels(names: Sequence[str]) -> list[str]:
    """Return the shortest endings of the names that still tell the runs apart."""
    paths = [name.split(os.sep) for name in names]
    for length in range(1, max(map(len, paths))):
        if len(set(labels := [os.sep.join(path[-length:]) for path in paths])) == len(names):
            return labels
    return list(names)


def _run(details: RunDetails, label: str, points: int, runs: int) -> dict[str, Any]:
    checkpoints = [
        {**checkpoint, "size": format_size(checkpoint.get("bytes", 0))}
        for checkpoint in details.checkpoints[-_MOST_CHECKPOINTS:]
    ]
    incidents = _most_serious(details.incidents, max(_INCIDENTS // runs, 1))
    return {
        "facts": as_json(asdict(details.run)),
        "label": label,
        "command": details.command,
        "config": [[key, as_text(value)] for key, value in details.config.items()],
        "curves": [_curve(name, curve, points) for name, curve in details.curves.items()],
        "incidents": list(_incidents(incidents, _REPORT_TEXT // runs)),
        "incidentsLeftOut": len(details.incidents) - len(incidents),
        "lessons": list(decisions(details)),
        "checkpoints": checkpoints,
        "seconds": [[key, s, format_duration(s)] for key, s in details.seconds.items()],
        "duration": format_duration(sum(details.seconds.values())),
        "warnings": [*details.warnings, *([details.mismatch] if details.mismatch else [])],
    }


def _curve(name: str, curve: Curve, points: int) -> dict[str, Any]:
    loader, measure = split_name(name)
    means, nonfinite = min(_MEANS_PER_CURVE, points // 4), curve.nonfinite_steps
    return {
        "name": name,
        "loader": loader,
        "measure": measure,
        "figures": curve.figures(),
        "points": _points(curve.extremes(points)),
        "means": _points(curve.means(means)) if len(curve.steps) > 2 * _MEANS_PER_CURVE else None,
        "nonfinite": nonfinite[:: len(nonfinite) // means + 1].tolist(),
    }


def _points(curve: Curve) -> dict[str, Any]:
    return {"x": curve.steps.tolist(), "y": [float(f"{y:.6g}") for y in curve.values.tolist()]}


def _most_serious(incidents: Sequence[Incident], most: int) -> list[Incident]:
    """Keep at most so many: mismatches, those with a cost or a traceback, and then the latest."""
    ranks = [(each.is_mismatch, bool(each.cost or each.report)) for each in incidents]
    indices = sorted(range(len(incidents)), key=ranks.__getitem__)
    return [incidents[index] for index in sorted(indices[-most:])]


def _incidents(incidents: Sequence[Incident], room: int) -> Iterator[dict[str, Any]]:
    longest = room // max(sum(bool(incident.report) for incident in incidents), 1)
    blanker = Blanker()  # The page gets passed around, and an older journal may hold a token.
    for incident in incidents:
        report = blanker.text(incident.report)
        yield {
            "kind": incident.kind,
            "step": incident.step,
            "time": incident.time,
            "cause": blanker.text(incident.description)[:500],
            "cost": incident.cost,
            "verdict": incident.verdict and [incident.verdict.result, incident.verdict.text[:500]],
            "report": report if len(report) <= longest else f"[...]\n{report[-longest:]}",
        }
