"""`run.json`: how a run was launched, what is fixed for it, and how it stands."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onward.errors import OnwardError

# The version of everything in a run folder, checkpoints included.
FORMAT = 1


@dataclass(frozen=True)
class Command:
    """What `onward resume` launches again."""

    kind: str  # the name of a job, or "interactive" where there is nothing to launch
    words: list[str]  # for a script: its path, then its arguments
    cwd: str
    options: dict[str, Any] = field(default_factory=dict)  # the job's own


@dataclass(frozen=True)
class Record:
    command: Command
    created: float
    launches: int = 0
    keywords: dict[str, Any] = field(default_factory=dict)  # what the script gave to `start`
    # What changes the result and so stays as at first: seed, lanes, threads, hash_seed.
    fixed: dict[str, Any] = field(default_factory=dict)
    state: str = "running"  # or finished, stopped, failed
    step: int = 0
    epoch: int = 0
    saved_step: int | None = None
    restarts: int = 0
    last_step: int | None = None  # where the current loop is expected to end
    best: dict[str, Any] | None = None  # of `--best`: metric, value and step
    # Where the wall time has gone: starting, training, data, validation, saving, restarting,
    # repeated and other.
    seconds: dict[str, float] = field(default_factory=dict)
    # The latest launch's process, and when it last wrote this file.
    host: str = ""
    pid: int = 0
    updated: float = 0.0

    def render(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode() + b"\n"


def read_record(path: Path) -> Record:
    try:
        fields = dict(json.loads(path.read_bytes()))
        version = fields.pop("format")
        if version > FORMAT:
            raise OnwardError(
                f"{path.parent} has format {version}, and this Onward reads up to {FORMAT}. "
                "Upgrade Onward."
            )
        record = Record(**{**fields, "command": Command(**fields["command"])})
        if not (_is_sound(record) and _is_launchable(record.command) and _is_fixed(record.fixed)):
            raise ValueError
        return record
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise OnwardError(
            f"{path} is damaged, or is not the record of an Onward run. Put back a copy, "
            "or delete it and repeat the run's command with --dir: the checkpoints are unharmed."
        ) from None


def _is_sound(record: Record) -> bool:
    best = record.best or {"metric": ""}
    if not all(isinstance(v, dict) for v in (best, record.seconds, record.fixed, record.keywords)):
        return False
    counts = [record.step, record.epoch, record.restarts, record.launches, record.pid]
    counts += [n for n in (record.last_step, record.saved_step) if n is not None]
    times = [record.created, record.updated, *record.seconds.values()]
    return (
        record.state in ("running", "finished", "stopped", "failed")
        and all(isinstance(n, int) and 0 <= n < 1 << 63 for n in (*counts, best.get("step", 0)))
        and all(isinstance(seconds, int | float) and 0 <= seconds < 1e11 for seconds in times)
        and isinstance(best.get("value"), int | float | None)
        and all(isinstance(text, str) for text in (record.host, best.get("metric")))
    )


def _is_launchable(command: Command) -> bool:
    """Raises a `TypeError` or `ValueError` for a word that no command line can hold."""
    return (
        isinstance(command.words, list)
        and isinstance(command.options, dict)
        and (bool(command.words) or command.kind not in ("script", "program"))
        and all(b"\0" not in os.fsencode(w) for w in (command.kind, command.cwd, *command.words))
    )


def _is_fixed(fixed: dict[str, Any]) -> bool:
    """It is empty until the script has called `start`."""
    return not fixed or (
        all(type(fixed[name]) is int for name in ("seed", "lanes", "threads"))
        and fixed["seed"] >= 0
        and all(0 < fixed[name] < 1 << 31 for name in ("lanes", "threads"))
        and bool(re.fullmatch("[0-9]{1,10}", fixed.get("hash_seed", "0")))
    )
