"""Compares two runs for `onward diff`: their config, source, packages and results."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from onward.config.tree import dotted, leaves
from onward.config.units import format_duration
from onward.errors import printable
from onward.report.details import RunDetails, as_text
from onward.report.terminal import Column, heading, number, table

# For each key: its value in run "a" and in run "b". A run that lacks the key is left out.
Differences = dict[str, dict[str, Any]]

_PATCH_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_ENVIRONMENT = ("python", "git", "hardware")
_ABSENT = "(not set)"


def compare(a: RunDetails, b: RunDetails) -> dict[str, Any]:
    warnings = a.warnings + b.warnings
    warnings += [
        f"{details.run.name} has no record of a launch, so source and packages are not compared."
        for details in (a, b)
        if not details.launch
    ]
    recorded = bool(a.launch and b.launch)
    return {
        "a": a.run.name,
        "b": b.run.name,
        "config": _differences(_config(a), _config(b)),
        "source": _patches(a, b) if recorded else None,
        "packages": _differences(_packages(a), _packages(b)) if recorded else None,
        "surroundings": _differences(_environment(a), _environment(b)) if recorded else None,
        "results": _side_by_side(_results(a), _results(b)),
        "warnings": warnings,
    }


def _side_by_side(a: Mapping[str, Any], b: Mapping[str, Any]) -> Differences:
    sides = {"a": a, "b": b}
    return {key: {n: side[key] for n, side in sides.items() if key in side} for key in {**a, **b}}


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Differences:
    # By repr, because NaN is unequal to itself, and True equal to 1.
    return {
        key: pair
        for key, pair in _side_by_side(a, b).items()
        if len(pair) == 1 or repr(pair["a"]) != repr(pair["b"])
    }


def _config(details: RunDetails) -> dict[str, Any]:
    return {"(command)": details.command, **details.config}


def _section(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    return section if isinstance(section, dict) else {}


def _packages(details: RunDetails) -> dict[str, Any]:
    return _section(details.launch, "packages")


def _environment(details: RunDetails) -> dict[str, Any]:
    facts = {key: value for key in _ENVIRONMENT if (value := details.launch.get(key))}
    return {dotted(path): value for path, value in leaves(facts)}


def _results(details: RunDetails) -> dict[str, Any]:
    run = details.run
    results = {"state": run.state, "step": run.step, "restarts": run.restarts}
    results["seconds"] = round(sum(details.seconds.values()), 2)
    if run.best:
        results[f"best {run.best['metric']}"] = run.best_value
    last = {f"last {name}": curve.figures().get("last") for name, curve in details.curves.items()}
    return results | last


def _patches(a: RunDetails, b: RunDetails) -> dict[str, str]:
    """Return a unified diff for each source file that differs."""
    checksums = (_section(_section(details.launch, "source"), "files") for details in (a, b))
    patches = {}
    for name, pair in sorted(_differences(*checksums).items()):
        old, new = _lines(a, name) if "a" in pair else [], _lines(b, name) if "b" in pair else []
        lines = []
        if old is not None and new is not None:
            lines = list(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm=""))
        patches[name] = "\n".join(lines) or f"{name} differs, in a way that cannot be shown"
    return patches


def _lines(details: RunDetails, name: str) -> list[str] | None:
    if not details.source or Path(name).is_absolute() or ".." in Path(name).parts:
        return None
    try:
        return (details.source / name).read_text("utf-8", errors="replace").splitlines()
    except (OSError, ValueError):
        return None


def comparison_lines(found: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{heading(side)}  {printable(found[side])}" for side in "ab")
    yield from (printable(warning) for warning in found["warnings"])
    for title in ("results", "config", "packages", "surroundings", "source"):
        if (part := found[title]) is None:
            continue
        yield from ("", heading(title.capitalize()))
        if not part:
            yield "  the same"
        elif title == "source":
            for line in "\n".join(part.values()).split("\n"):
                yield click.style(printable(line), fg=_PATCH_COLOURS.get(line[:1]))
        else:
            rows = [[key, *(_shown(title, key, part[key], side) for side in "ab")] for key in part]
            yield from table([Column("", keep_end=True), Column("a"), Column("b")], rows, "  ")


def _shown(title: str, key: str, pair: Mapping[str, Any], side: str) -> str:
    if side not in pair:
        return _ABSENT if title == "config" else "-"
    value = pair[side]
    if title == "config":
        return as_text(value)
    if key == "seconds":
        return format_duration(value)
    return number(value) if isinstance(value, float | None) else str(value)
