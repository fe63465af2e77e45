"""Gathers all that a run's folder tells, for `onward show`, `diff` and `report`.

That is its config, curves and checkpoints, and the incidents in its journal. Nothing here needs
torch, takes a lock or reads a weight.
"""

import json
import os
import shlex
import struct
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from onward.config.layers import load_saved
from onward.config.merging import SETTINGS_SECTION
from onward.config.tree import dotted, leaves
from onward.config.units import counted, format_duration
from onward.errors import CheckpointError, OnwardError
from onward.format import Event, Fixed, Part, Redone, Tree
from onward.protocol.verdict import Verdict
from onward.report.curves import Curve, read_curves
from onward.report.listing import Listed, listed
from onward.runs.journal import read_journal
from onward.runs.lines import Entry
from onward.runs.logs import attempts_logged
from onward.runs.paths import STATE_FILE, RunPaths
from onward.runs.provenance import LaunchPaths
from onward.runs.remote import is_url
from onward.runs.secrets import References
from onward.runs.status import RunStatus, read_status
from onward.store.checkpoints import Checkpoints, Damaged, read_manifest
from onward.store.layout import TREE, read_header
from onward.store.slots import map_file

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

_NO_DECISIONS = {
    "memory_limits": {},
    "split_batches": 0,
    "skipped_updates": 0,
    "skipped_samples": {},
}
_ENDINGS = (Event.FINISHED, Event.STOPPED, Event.FAILED)
_DIED = "the whole launch ended without notice, as after a SIGKILL or a power cut"
# These may strike at every step, so neighbours with one cause are shown as one.
_GROUPED = ("out of memory", "skipped update", "skipped sample")
# After these, steps may be redone.
_SETBACKS = ("restart", "died", "stopped", "failed")


@dataclass(frozen=True)
class Incident:
    """Describes one thing that befell a run, such as a failure together with its restart."""

    kind: str
    step: int | None
    time: float | None
    cause: str
    report: str = ""  # a traceback, or the stacks of a hang
    rank: int | None = None
    steps_lost: int | None = None
    seconds_lost: float | None = None
    count: int = 1
    last_step: int | None = None  # where a group of them ends
    verdict: Verdict | None = None  # on the steps that were redone after it

    @property
    def is_mismatch(self) -> bool:
        return self.verdict is not None and self.verdict.result == Redone.DIFFERED

    @property
    def cost(self) -> str:
        steps = [counted(self.steps_lost, "step")] if self.steps_lost is not None else []
        seconds = [format_duration(self.seconds_lost)] if self.seconds_lost is not None else []
        return ", ".join(steps + seconds)

    @property
    def description(self) -> str:
        rank = f"rank {self.rank}: " if self.rank is not None else ""
        until = (
            f", up to step {self.last_step:,}" if self.last_step not in (None, self.step) else ""
        )
        return rank + self.cause + (f" ({self.count:,} times{until})" if self.count > 1 else "")


@dataclass(frozen=True)
class RunDetails:
    """Holds what is known of one run. A part that could not be read is empty, and has a warning."""

    run: Listed
    command: str
    config: dict[str, Any]  # by dotted key, references unresolved
    curves: dict[str, Curve]
    checkpoints: list[dict[str, Any]]
    incidents: list[Incident]
    decisions: dict[str, Any]
    kept: list[str]  # the script's variables and attributes that snapshots have held
    mirror: dict[str, Any] | None  # its `url`, the `step` or `file` it has, and any `outage`
    seconds: dict[str, float]
    launch: dict[str, Any]  # the record of the latest launch that has one
    source: Path | None  # the folder of that launch's source files
    warnings: list[str]

    @property
    def mismatch(self) -> str | None:
        """The first verdict that redone steps have differed, which no later match makes good."""
        verdicts = (incident.verdict for incident in self.incidents if incident.is_mismatch)
        return next((verdict.text for verdict in verdicts if verdict), None)

    def facts(self) -> dict[str, Any]:
        """Return what `onward show --json` prints."""
        return {
            **asdict(self.run),
            "command": self.command,
            "config": self.config,
            "metrics": {name: curve.figures() for name, curve in self.curves.items()},
            "checkpoints": self.checkpoints,
            "incidents": [asdict(incident) for incident in self.incidents],
            **self.decisions,
            "kept": self.kept,
            "mirror": self.mirror,
            "seconds": self.seconds,
            "warnings": self.warnings,
        }


def read_details(folder: Path, name: str) -> RunDetails:
    """Read a run's folder. A part that cannot be read is named, and the rest is still read."""
    status = read_status(folder)
    paths, record = status.paths, status.record
    warnings = [status.trouble] if status.trouble else []

    def part(read: Callable[[], T], otherwise: T) -> T:
        try:
            return read()
        except OSError as error:
            warnings.append(f"Cannot read {error.filename}: {error.strerror}.")
        except OnwardError as error:
            warnings.append(str(error))
        return otherwise

    launch, source = part(lambda: _latest_launch(status), None) or ({}, None)
    run = listed(status, name)
    return RunDetails(
        run=run,
        command=shlex.join(References(os.environ).in_words(record.command.words)),
        config=part(lambda: _config(status), {}),
        curves=part(lambda: read_curves(paths.metrics), {}),
        checkpoints=part(lambda: _list_checkpoints(paths), []),
        incidents=part(lambda: _incidents(status, run), []),
        decisions=part(lambda: _read_decisions(paths), _NO_DECISIONS),
        kept=part(lambda: _kept(paths), []),
        mirror=None if is_url(name) else part(lambda: _mirror(paths), None),
        seconds=_time_spent(record.seconds, run),
        launch=launch,
        source=source,
        warnings=list(dict.fromkeys(warnings)),
    )


def _config(status: RunStatus) -> dict[str, Any]:
    """Read the config, with the settings that the script chose or the first launch fixed."""
    paths, record = status.paths, status.record
    tree = load_saved(paths.config).tree if paths.config.exists() else {}
    tree = References(os.environ).in_config(tree)  # Earlier releases have stored secrets.
    config = {dotted(path): value for path, value in leaves(tree)}
    for key, value in (record.keywords | record.fixed).items():
        if key != Fixed.FORMAT:  # It is no setting.
            config.setdefault(f"{SETTINGS_SECTION}.{key}", value)
    return config


def _time_spent(seconds: dict[str, float], run: Listed) -> dict[str, float]:
    if not run.has_steps:  # Its start never ends, as far as the supervisor can see.
        seconds = {"running": sum(seconds.values())}
    return {key: spent for key in (*ACTIVITIES, *seconds) if (spent := seconds.get(key))}


def _incidents(status: RunStatus, run: Listed) -> list[Incident]:
    found = incidents_of(read_journal(status.paths.journal), _death(status))
    if not attempts_logged(status.paths, rank=1):
        found = [replace(incident, rank=incident.rank or None) for incident in found]
    if not run.has_steps:
        found = [replace(incident, step=None, steps_lost=None) for incident in found]
    return found


def _kept(paths: RunPaths) -> list[str]:
    lists = (e.get("names") for e in read_journal(paths.journal) if e["event"] == Event.KEPT)
    return sorted({str(name) for names in lists if isinstance(names, list) for name in names})


def _mirror(paths: RunPaths) -> dict[str, Any] | None:
    """Tell how the run's mirror stood when the journal last spoke of it."""
    mirror: dict[str, Any] = {"url": None, "step": None, "file": None, "outage": None}
    for entry in read_journal(paths.journal):
        if entry["event"] == Event.MIRRORED:
            mirror = {key: entry.get(key) for key in mirror}
        elif entry["event"] == Event.MIRROR_FAILED:
            mirror |= {"url": entry.get("url"), "outage": entry.get("cause")}
        elif entry["event"] == Event.MIRROR_RESTORED:
            mirror["outage"] = None
    return mirror if mirror["url"] else None


def _death(status: RunStatus) -> Incident | None:
    record = status.record
    if status.state != "dead":
        return None
    unsaved = max(record.step - (record.saved_step or 0), 0)
    return Incident("died", record.step, record.updated, "", steps_lost=unsaved)


def _latest_launch(status: RunStatus) -> tuple[dict[str, Any], Path] | None:
    source = status.paths.source
    folders = sorted(source.iterdir(), key=lambda f: (len(f.name), f)) if source.is_dir() else []
    for launch in map(LaunchPaths, reversed(folders)):
        if launch.record.is_file():
            try:
                return dict(json.loads(launch.record.read_bytes())), launch.files
            except (ValueError, TypeError, RecursionError):
                raise OnwardError(f"{launch.record} is damaged.") from None
    return None


def as_text(value: object) -> str:
    """Format a config's value so that text cannot pass for a number."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _list_checkpoints(paths: RunPaths) -> list[dict[str, Any]]:
    """List them oldest first, then the named ones. Only sizes are checked, and no checksums."""
    checkpoints, found = Checkpoints(paths.checkpoints), []
    for folder in [*reversed(checkpoints.by_step()), *checkpoints.named()]:
        try:
            found.append({"name": folder.name, **_checkpoint_facts(folder), "damage": None})
        except CheckpointError as error:
            if folder.exists():  # Otherwise the run has just pruned it.
                found.append({"name": folder.name, "damage": str(error)})
    return found


def _checkpoint_facts(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        try:
            size = (folder / name).stat().st_size
        except OSError:
            raise Damaged(f"{name} is missing") from None
        if size != expected["bytes"]:
            raise Damaged(f"{name} has {size:,} bytes instead of {expected['bytes']:,}")
    size = sum(file["bytes"] for file in manifest.files.values())
    return {"step": manifest.step, "epoch": manifest.epoch, "time": manifest.time, "bytes": size}


def _read_decisions(paths: RunPaths) -> dict[str, Any]:
    """Read the memory limits and what was skipped from the newest readable checkpoint."""
    for folder in Checkpoints(paths.checkpoints).by_step():
        try:
            return _decisions(_read_parts(folder / STATE_FILE))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):
            continue
    return _NO_DECISIONS


def _decisions(parts: dict[str, Any]) -> dict[str, Any]:
    limits, skips = parts[Part.LIMITS], parts[Part.SKIPS]
    return {
        "memory_limits": {
            purpose: {"fitted": float(limit["fitted"]), "failed": float(limit["failed"])}
            for purpose, limit in limits.items()
            if limit["failed"] != float("inf")
        },
        "split_batches": int(skips["split_batches"]),
        "skipped_updates": int(skips["nonfinite_count"]),
        "skipped_samples": {
            loader: {index: int(times) for index, times in samples.items()}
            for loader, samples in skips["samples"].items()
        },
    }


def _read_parts(path: Path) -> Any:
    mapped = map_file(path)
    entries, header_size = read_header(mapped)
    start, end = entries[TREE]["data_offsets"]
    tree = json.loads(bytes(mapped[header_size + start : header_size + end]))

    def plain(node: Any) -> Any:
        """Decode dicts of numbers, as `state.decode` would if it did not need torch."""
        if not isinstance(node, dict):
            return node
        if node["t"] == "shared":
            return plain(tree[Tree.SHARED][node["v"]])
        return {str(key): plain(value) for key, value in node["v"]} if node["t"] == "dict" else None

    return plain(tree[Tree.PARTS])


def incidents_of(entries: Iterable[Entry], died: Incident | None = None) -> list[Incident]:
    """Turn the journal's events into incidents, joining those that belong together.

    `died` is how the latest launch ended, if the journal cannot know.
    """
    found: list[Incident] = []
    open_failure = None  # its index in `found`, until a restart or the run's end follows
    unended: Incident | None = None
    samples: dict[str, int] = {}  # by cause: the index in `found`
    for entry in entries:
        event, step, moment = entry["event"], _whole(entry, "step"), _seconds(entry, "time")
        if event == Event.FETCHED and unended:  # It is the next launch's first word.
            found.append(unended)
            unended = None
        if event == Event.LAUNCH:
            found += [unended] if unended else []
            unended, open_failure = Incident("died", None, moment, _DIED), None
        elif event in _ENDINGS:
            unended = None
        elif unended:
            unended = replace(unended, step=unended.step if step is None else step, time=moment)

        if event == Event.RESTART and open_failure is not None:
            steps, seconds = _whole(entry, "steps_lost"), _seconds(entry, "seconds_lost")
            failure = found[open_failure]
            found[open_failure] = replace(
                failure, kind="restart", steps_lost=steps, seconds_lost=seconds
            )
            open_failure = None
        elif event == Event.REDONE:
            setbacks = (n for n in reversed(range(len(found))) if found[n].kind in _SETBACKS)
            if (last := next(setbacks, None)) is not None and not found[last].is_mismatch:
                found[last] = replace(found[last], verdict=Verdict.of(entry))
        elif event == Event.FAILED and open_failure is not None:
            found[open_failure] = replace(found[open_failure], kind="failed")
        elif classified := _classify(entry):
            report, rank = str(entry.get("report") or ""), _whole(entry, "rank")
            new = Incident(classified[0], step, moment, classified[1], report, rank)
            index = len(found) - 1
            if event == Event.UNREADABLE_SAMPLE:  # It comes again in every epoch.
                index = samples.setdefault(new.cause, len(found))
            if 0 <= index < len(found) and _is_repeat(found[index], new):
                found[index] = replace(found[index], count=found[index].count + 1, last_step=step)
            else:
                open_failure = len(found) if event == Event.FAILURE else open_failure
                found.append(new)
    return [*found, replace(died, cause=_DIED)] if died else found


def _is_repeat(old: Incident, new: Incident) -> bool:
    return new.kind in _GROUPED and (old.kind, old.cause) == (new.kind, new.cause)


def _classify(entry: Entry) -> tuple[str, str] | None:
    """Return an event's kind and cause, or None if it is no incident."""
    fact = {key: str(value) for key, value in entry.items()}.get
    match entry["event"]:
        case Event.FAILURE:
            return "failure", fact("cause", "")
        case Event.FAILED:
            return "failed", fact("cause", "the script ended with an error")
        case Event.STOPPED:
            return "stopped", fact("cause", "the run was asked to stop")
        case Event.REQUEUE:
            return "requeued", f"Slurm job {fact('job')}, for {fact('cause')}"
        case Event.MACHINES if isinstance(entry.get("machines"), list):
            return "machines", f"taking part: {', '.join(map(str, entry['machines']))}"
        case Event.DAMAGED_CHECKPOINT:
            return "damaged checkpoint", f"{fact('name')}: {fact('cause')}"
        case Event.PASSED_OVER:
            return "damaged checkpoint", f"{fact('file')}: {fact('cause')}"
        case Event.UNSEEN_TRAINING:
            return "not saved", fact("cause", "")
        case Event.NOT_KEPT:
            return "not saved", f"{fact('name')} ({fact('cause')}). {fact('remedy')}"
        case Event.INEXACT_DATA | Event.SCRIPT_FILES_LOST:
            return "not saved", fact("cause", "")
        case Event.SAVE_FAILED:
            return "failed save", fact("cause", "")
        case Event.RECOVERED:
            return "changed", f"{fact('file')} was {fact('cause')}"
        case Event.MIRROR_FAILED:
            return "mirror outage", fact("cause", "")
        case Event.FETCHED:
            return "fetched", f"from {fact('url')}"
        case Event.CAUGHT_UP if entry.get("cause"):
            return "replay differed", fact("cause", "")
        case Event.MOVED:
            return "changed", f"folder: {fact('old')} -> {fact('new')}"
        case Event.CHANGED:
            return "changed", f"{fact('key')}: {fact('old')} -> {fact('new')}"
        case Event.SOURCE_CHANGED if isinstance(entry.get("files"), list):
            return "changed", f"source: {', '.join(map(str, entry['files']))}"
        case Event.OUT_OF_MEMORY if entry.get("samples") == 1:
            return "skipped sample", "a sample did not fit in memory even alone"
        case Event.OUT_OF_MEMORY:
            return "out of memory", f"{fact('samples')} samples did not fit, and were split"
        case Event.SPLIT_TESTED if entry.get("cause"):
            return "split loss", f"{fact('limit')}: {fact('cause')}"
        case Event.UNREADABLE_SAMPLE:
            return "skipped sample", f"sample {fact('index')} of {fact('loader')}: {fact('cause')}"
        case Event.NONFINITE_UPDATE:
            return "skipped update", f"{fact('cause')} was non-finite"
        case Event.SKIPPED_STEP:
            return "skipped step", f"it made {fact('weight')} non-finite"
    return None


def _whole(entry: Entry, key: str) -> int | None:
    value = entry.get(key)
    return value if isinstance(value, int) else None


def _seconds(entry: Entry, key: str) -> float | None:
    value: Any = entry.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1e11 else None
