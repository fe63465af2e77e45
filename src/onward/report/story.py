"""All that a run's folder tells. A part that cannot be read is named, and the rest still shown."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from onward.config.layers import load_saved
from onward.config.merging import SETTINGS_SECTION
from onward.config.tree import dotted, leaves
from onward.errors import OnwardError
from onward.report.curves import Curve, read_curves
from onward.report.incidents import Incident, incidents_of
from onward.report.listing import Listed, listed
from onward.report.saved import NO_LESSONS, list_checkpoints, read_lessons
from onward.runs.journal import read_journal
from onward.runs.logs import attempts_logged
from onward.runs.provenance import LaunchPaths
from onward.runs.status import RunStatus, read_standing

T = TypeVar("T")

# The keys of a record's `seconds`, in the order and the words in which they are shown.
ACTIVITIES = {
    "running": "running",  # all that is known of an unchanged program
    "training": "training",
    "data": "waiting for data",
    "validation": "validation",
    "saving": "saving",
    "starting": "starting",
    "restarting": "restarting",
    "repeated": "repeated work",
    "other": "other",
}


@dataclass(frozen=True)
class Story:
    run: Listed
    command: str
    config: dict[str, Any]  # by dotted key, references unresolved
    curves: dict[str, Curve]
    checkpoints: list[dict[str, Any]]
    incidents: list[Incident]
    decisions: dict[str, Any]
    seconds: dict[str, float]
    launch: dict[str, Any]  # the record of the latest launch that has one
    source: Path | None  # the folder of that launch's source files
    warnings: list[str]

    def facts(self) -> dict[str, Any]:
        return {
            **asdict(self.run),
            "command": self.command,
            "config": self.config,
            "metrics": {name: curve.figures() for name, curve in self.curves.items()},
            "checkpoints": self.checkpoints,
            "incidents": [asdict(incident) for incident in self.incidents],
            **self.decisions,
            "seconds": self.seconds,
            "warnings": self.warnings,
        }


def read_story(folder: Path, name: str) -> Story:
    standing = read_standing(folder)
    paths, record = standing.paths, standing.record
    warnings = [standing.trouble] if standing.trouble else []

    def part(read: Callable[[], T], otherwise: T) -> T:
        try:
            return read()
        except OSError as error:
            warnings.append(f"Cannot read {error.filename}: {error.strerror}.")
        except OnwardError as error:
            warnings.append(str(error))
        return otherwise

    launch, source = part(lambda: _latest_launch(standing), None) or ({}, None)
    run = listed(standing, name)
    return Story(
        run=run,
        command=shlex.join(record.command.words),
        config=part(lambda: _config(standing), {}),
        curves=part(lambda: read_curves(paths.metrics), {}),
        checkpoints=part(lambda: list_checkpoints(paths), []),
        incidents=part(lambda: _incidents(standing, run), []),
        decisions=part(lambda: read_lessons(paths), NO_LESSONS),
        seconds=_seconds(record.seconds, run),
        launch=launch,
        source=source,
        warnings=list(dict.fromkeys(warnings)),
    )


def _config(standing: RunStatus) -> dict[str, Any]:
    """With the settings that the script chose, and those that were fixed at the first launch."""
    paths, record = standing.paths, standing.record
    tree = load_saved(paths.config).tree if paths.config.exists() else {}
    config = {dotted(path): value for path, value in leaves(tree)}
    for key, value in (record.keywords | record.fixed).items():
        config.setdefault(f"{SETTINGS_SECTION}.{key}", value)
    return config


def _seconds(seconds: dict[str, float], run: Listed) -> dict[str, float]:
    if not run.has_steps:  # Its start never ends, as far as the supervisor can see.
        seconds = {"running": sum(seconds.values())}
    return {key: spent for key in (*ACTIVITIES, *seconds) if (spent := seconds.get(key))}


def _incidents(standing: RunStatus, run: Listed) -> list[Incident]:
    found = incidents_of(read_journal(standing.paths.journal), _death(standing))
    if not attempts_logged(standing.paths, rank=1):
        found = [replace(incident, rank=incident.rank or None) for incident in found]
    if not run.has_steps:
        found = [replace(incident, step=None, steps_lost=None) for incident in found]
    return found


def _death(standing: RunStatus) -> Incident | None:
    record = standing.record
    if standing.state != "dead":
        return None
    unsaved = max(record.step - (record.saved_step or 0), 0)
    return Incident("died", record.step, record.updated, "", steps_lost=unsaved)


def _latest_launch(standing: RunStatus) -> tuple[dict[str, Any], Path] | None:
    source = standing.paths.source
    folders = sorted(source.iterdir(), key=lambda f: (len(f.name), f)) if source.is_dir() else []
    for launch in map(LaunchPaths, reversed(folders)):
        if launch.record.is_file():
            try:
                return dict(json.loads(launch.record.read_bytes())), launch.files
            except (ValueError, TypeError, RecursionError):
                raise OnwardError(f"{launch.record} is damaged.") from None
    return None


def as_text(value: object) -> str:
    """A config's value, so that text cannot pass for a number."""
    return json.dumps(value, ensure_ascii=False, default=str)
