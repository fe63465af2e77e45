"""Finds what a run folder has lost in its other files. Nothing here writes, and nothing guesses."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.errors import UsageError
from onward.format import MANIFEST_FIELDS, PARENT, Event, Fixed, Header
from onward.runs import durable
from onward.runs.journal import read_journal
from onward.runs.lines import Entry
from onward.runs.paths import MANIFEST, RunPaths, step_of
from onward.runs.record import Parent, is_valid_fixed


@dataclass(frozen=True)
class Saved:
    """Holds what a checkpoint knows of `run.json`."""

    step: int
    fixed: dict[str, Any]  # empty for format 1, which kept it in `run.json` alone


def newest_saved(paths: RunPaths) -> Saved | None:
    """Read the newest checkpoint's step and fixed settings. The store verifies them later."""
    folders = list(paths.checkpoints.iterdir()) if paths.checkpoints.is_dir() else []
    steps = {
        step: folder
        for folder in folders
        if (step := step_of(folder.name)) is not None and not durable.is_arriving(folder)
    }
    for _, folder in sorted(steps.items(), reverse=True):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            stored = dict(json.loads((folder / MANIFEST).read_bytes()))
            version = stored.pop(Header.FORMAT)
            del stored[Header.CHECKSUM]
            fixed = {Fixed.FORMAT: version} | MANIFEST_FIELDS.load(stored)["fixed"]
            if is_valid_fixed(fixed):
                return Saved(max(steps), fixed)
    return Saved(max(steps), {}) if steps else None


def forking(paths: RunPaths) -> Entry:
    """Return the event with which a fork's journal begins, or an empty one."""
    marks = (e for e in read_journal(paths.journal) if e["event"] in (Event.FORKED, Event.LAUNCH))
    return first if (first := next(marks, {})).get("event") == Event.FORKED else {}


def journalled_parent(paths: RunPaths) -> Parent | None:
    """Return a fork's parent, as its journal has it."""
    with contextlib.suppress(TypeError):
        return Parent(**PARENT.load({k: v for k, v in forking(paths).items() if k in PARENT}))
    return None


def launches_recorded(paths: RunPaths) -> int:
    """Return the highest number in `source/`, so that no launch's record is overwritten."""
    numbers = (path.name.rpartition("-")[2] for path in paths.source.glob("launch-*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def config_damage(paths: RunPaths) -> str | None:
    """Say how `config.yml` is less than what the last launch wrote. An edit is no damage."""
    if not paths.config.exists():
        return "missing"
    content, written = paths.config.read_bytes(), config_as_written(paths)
    if not content.strip(b"\0 \r\n"):
        return "empty"
    if written and content != written and written.startswith(content.rstrip(b"\0")):
        return "cut short"
    return None


def config_as_written(paths: RunPaths) -> bytes:
    """Return the config that the last launch ran with, or nothing if there is no copy of it."""
    with contextlib.suppress(OSError):
        return paths.config_copy.read_bytes().strip(b"\0")
    return b""


def saved_config(paths: RunPaths) -> Path:
    """Return the file with the config to go on under: `config.yml`, or its copy if need be."""
    if not (damage := config_damage(paths)):
        return paths.config
    if config_as_written(paths):
        return paths.config_copy
    raise UsageError(
        f"{paths.config} is {damage}, so the run's config is not known. Put back a copy, such as "
        f"the last launch's in {paths.source}, or repeat the run's command with --dir."
    )
