"""Reads and renders `run.json`: how a run was launched, what is fixed for it, and its progress."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.format import COMMAND, FORMAT, PARENT, RECORD, Best, Fixed, Header, JobKind, RunState

STORED_STATES = (RunState.RUNNING, RunState.FINISHED, RunState.STOPPED, RunState.FAILED)


@dataclass(frozen=True)
class Command:
    """Holds what `onward resume` launches again."""

    kind: str  # a `JobKind`
    words: list[str]  # for a script: its path, then its arguments
    cwd: str
    options: dict[str, Any] = field(default_factory=dict)  # the job's own


@dataclass(frozen=True)
class Parent:
    """Names the run that a fork was made from."""

    path: str  # its folder at the time, or its mirror's URL
    created: float  # which tells it from other runs, wherever it lies
    step: int  # the first that is the fork's own


@dataclass(frozen=True)
class Record:
    """Holds the content of `run.json`. `format.RECORD` gives each attribute's key."""

    command: Command
    created: float
    launches: int = 0
    keywords: dict[str, Any] = field(default_factory=dict)  # what the script gave to `start`
    fixed: dict[str, Any] = field(default_factory=dict)  # by the keys of `Fixed`
    state: str = RunState.RUNNING
    step: int = 0
    epoch: int = 0
    saved_step: int | None = None
    restarts: int = 0
    last_step: int | None = None  # where the current loop is expected to end
    best: dict[str, Any] | None = None  # for `--best`, by the keys of `Best`
    # Where the wall time has gone: starting, training, data, validation, saving, restarting,
    # repeated and other.
    seconds: dict[str, float] = field(default_factory=dict)
    # The latest launch's process, and when it last wrote this file.
    host: str = ""
    pid: int = 0
    updated: float = 0.0
    parent: Parent | None = None

    @property
    def first_format(self) -> int:
        """Return the format under which the run was begun, whose random draws it keeps."""
        return int(self.fixed.get(Fixed.FORMAT, 1)) if self.fixed else FORMAT

    def render(self) -> bytes:
        """Return the content of `run.json`, in today's format."""
        parent = self.parent and PARENT.dump(self.parent)
        stored = RECORD.dump(self, command=COMMAND.dump(self.command), parent=parent)
        return json.dumps({Header.FORMAT: FORMAT, **stored}, indent=2).encode() + b"\n"


def read_record(path: Path) -> Record:
    """Read `run.json`. Raise an `OnwardError` if it is missing, damaged or of a later format."""
    try:
        stored = dict(json.loads(path.read_bytes()))
        version = stored.pop(Header.FORMAT)
        if version > FORMAT:
            raise OnwardError(
                f"{path.parent} has format {version}, and this Onward reads up to {FORMAT}. "
                "Upgrade Onward."
            )
        fields = RECORD.load(stored)
        command = Command(**COMMAND.load(fields.pop("command")))
        parent = fields.pop("parent", None)
        record = Record(command, **fields, parent=parent and Parent(**PARENT.load(parent)))
        if not (
            _is_sound(record) and _is_launchable(record.command) and is_valid_fixed(record.fixed)
        ):
            raise ValueError
        return record
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise OnwardError(
            f"{path} is damaged, or is not the record of an Onward run. Put back a copy, "
            "or delete it and repeat the run's command with --dir: the checkpoints are unharmed."
        ) from None


def _is_sound(record: Record) -> bool:
    """Tell whether every value has the type and range that the readers count on."""
    best = record.best or {Best.METRIC: ""}
    if not all(isinstance(v, dict) for v in (best, record.seconds, record.fixed, record.keywords)):
        return False
    parent = Parent("", 0, 0) if record.parent is None else record.parent
    counts = [record.step, record.epoch, record.restarts, record.launches, record.pid, parent.step]
    counts += [n for n in (record.last_step, record.saved_step) if n is not None]
    times = [record.created, record.updated, parent.created, *record.seconds.values()]
    return (
        record.state in STORED_STATES
        and all(isinstance(n, int) and 0 <= n < 1 << 63 for n in (*counts, best.get(Best.STEP, 0)))
        and all(isinstance(seconds, int | float) and 0 <= seconds < 1e11 for seconds in times)
        and isinstance(best.get(Best.VALUE), int | float | None)
        and all(isinstance(text, str) for text in (record.host, parent.path, best.get(Best.METRIC)))
    )


def _is_launchable(command: Command) -> bool:
    """Check a command. A word that no command line can hold may raise instead."""
    return (
        isinstance(command.words, list)
        and isinstance(command.options, dict)
        and (bool(command.words) or command.kind not in (JobKind.SCRIPT, JobKind.PROGRAM))
        and all(b"\0" not in os.fsencode(w) for w in (command.kind, command.cwd, *command.words))
    )


def is_valid_fixed(fixed: dict[str, Any]) -> bool:
    """Check the fixed settings, which are empty until the script has called `start`."""
    return not fixed or (
        all(type(fixed[name]) is int for name in (Fixed.SEED, Fixed.LANES, Fixed.THREADS))
        and fixed[Fixed.SEED] >= 0
        and type(fixed.get(Fixed.FORMAT, 1)) is int
        and all(0 < fixed[name] < 1 << 31 for name in (Fixed.LANES, Fixed.THREADS))
        and bool(re.fullmatch("[0-9]{1,10}", fixed.get(Fixed.HASH_SEED, "0")))
    )
