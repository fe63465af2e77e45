"""Opens and locks a run folder for one launch, and keeps its `run.json` up to date."""

import contextlib
import math
import os
import shlex
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from onward.config.layers import dump, load_saved
from onward.config.settings import Settings, flag
from onward.config.tree import changes
from onward.errors import OnwardError, UsageError
from onward.format import Event, Fixed, RunState
from onward.runs import durable
from onward.runs.journal import Journal
from onward.runs.launch import Launch
from onward.runs.metrics import MetricsFile
from onward.runs.paths import RunPaths
from onward.runs.provenance import record_launch
from onward.runs.record import Record, read_record

# A holder that was just killed keeps the lock until the kernel has taken it apart.
_LOCK_TIMEOUT = 1.0

# The settings that a run keeps for life, with their keys under `fixed`.
_FIXED_SETTINGS = {"seed": Fixed.SEED, "lanes": Fixed.LANES}


class RunLock:
    """Admits one launch at a time to a run folder. The kernel frees it when its holder dies."""

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._lock = filelock.FileLock(paths.lock, thread_local=False)
        try:
            self._lock.acquire(timeout=_LOCK_TIMEOUT)
        except filelock.Timeout:
            raise UsageError(
                f"{paths.root} is in use by {self._holder()}. "
                "Wait for that launch, stop it, or choose another --dir."
            ) from None
        with contextlib.suppress(OSError):  # A full disk is no reason to refuse a resume.
            paths.holder.write_text(
                f"process {os.getpid()} on {socket.gethostname()}, "
                f"since {time.strftime('%Y-%m-%d %H:%M:%S')} ({shlex.join(sys.argv)})",
                errors="replace",
            )

    def _holder(self) -> str:
        with contextlib.suppress(OSError):
            return self._paths.holder.read_text(errors="replace")
        return "another launch"

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._paths.holder.unlink()
        self._lock.release()


class RunFolder:
    """Holds a run folder for one launch: its lock, record, settings, journal and metrics.

    A launch goes through these calls in order:

    1. The constructor takes the lock, reads or creates `run.json`, and journals the launch.
    2. `adopt` adds the keywords that the script gave to `start`, which completes `settings`.
    3. `accept` stores this launch's command and config, once the saved state has loaded under them.
    4. `close` records how the launch ended, and frees the lock.

    Steps 2 and 3 repeat with each attempt. Any thread may call `update`. `say` prints a message
    for the user.
    """

    def __init__(self, root: Path, launch: Launch, say: Callable[[str], None]) -> None:
        self.paths = RunPaths(root)
        self.launch = launch
        self.say = say
        self._updating = threading.Lock()
        self._changes: list[tuple[str, Any, Any]] = []
        self._refuse_other_folders()
        with contextlib.ExitStack() as undo:
            try:
                self._lock = RunLock(self.paths)
                undo.callback(self._lock.release)
                self._open()
            except OSError as error:
                raise OnwardError(
                    f"Cannot write to {error.filename or root}: {error.strerror}. "
                    "Make room or mend its permissions, or choose another --dir."
                ) from None
            undo.pop_all()
        self._provenance = threading.Thread(target=self._record_provenance, daemon=True)
        self._provenance.start()

    def _refuse_other_folders(self) -> None:
        """Refuse a folder that is no run's, but holds a file that a run would overwrite."""
        if not self.paths.record.exists() and not self.paths.journal.exists():
            for path in (self.paths.config, self.paths.metrics):
                if path.exists():
                    raise UsageError(
                        f"{self.paths.root} is no run folder, and a run would overwrite its "
                        f"{path.name}. Choose a new or empty folder for --dir."
                    )

    def _open(self) -> None:
        self.is_new = not self.paths.record.exists()
        if self.is_new:
            self.record = Record(self.launch.command, created=round(time.time(), 3))
            durable.replace_file(self.paths.record, self.record.render())
        else:
            self.record = read_record(self.paths.record)
        self.journal = Journal(self.paths.journal)
        self.metrics = MetricsFile(self.paths)
        self.paths.logs.mkdir(exist_ok=True)
        self.take_stop_request()  # One that is there already was meant for an earlier launch.
        if self.record.saved_step is None:
            # With nothing saved the run starts from its beginning, and is bound by nothing.
            self.record = replace(self.record, fixed={})
            self.journal.drop_decisions(0)
        self._keywords = self.record.keywords
        self._resolve_settings({})
        if not self.is_new and self.paths.config.exists():
            self._report_changes(
                changes(load_saved(self.paths.config).tree, self.launch.saved_tree)
            )
        self.journal.write(Event.LAUNCH, command=sys.argv, pid=os.getpid())
        launches = self.record.launches + 1
        self.update(
            state=RunState.RUNNING, launches=launches, host=socket.gethostname(), pid=os.getpid()
        )
        if self.record.saved_step is None:
            self.accept()

    def adopt(
        self, keywords: Mapping[str, Any], ranks: int, threads: int, hash_seed: str | None = None
    ) -> None:
        """Take in what the script gave to `start`, and fix what is not fixed yet.

        `ranks` is the number of processes, and `threads` what torch would use in one alone.
        """
        given = self.launch.given(keywords)
        self._resolve_settings(keywords)
        lanes = self.settings.lanes if "lanes" in given else ranks
        if "OMP_NUM_THREADS" not in os.environ:
            # By lanes and not by processes: the result depends on it, and must not on their number.
            threads = max(1, threads // math.ceil(lanes / self.settings.nodes[1]))
        fixed: dict[str, Any] = {
            Fixed.SEED: self.settings.seed,
            Fixed.LANES: lanes,
            Fixed.THREADS: threads,
            Fixed.FORMAT: self.record.first_format,
        }
        if hash_seed is not None:
            fixed[Fixed.HASH_SEED] = hash_seed
        keywords = {name: value for name, value in keywords.items() if name != "dir"}
        if self.record.fixed:
            self._report_changes(changes({"start": self._keywords}, {"start": keywords}))
        self._keywords = keywords
        self.update(fixed=fixed | self.record.fixed)
        self._resolve_settings(keywords)
        if self.record.saved_step is None:
            self.accept()

    def _resolve_settings(self, keywords: Mapping[str, Any]) -> None:
        """Compute `settings`, and refuse a seed or a number of lanes other than the run's own."""
        given = self.launch.given(keywords)
        asked = Settings.of(given)
        stored = self.record.fixed
        fixed = {name: stored[key] for name, key in _FIXED_SETTINGS.items()} if stored else {}
        for name, value in fixed.items():
            if name in given and getattr(asked, name) != value:
                raise UsageError(
                    f"{flag(name)} is {given[name]}, but {self.paths.root} was begun with {value}, "
                    f"and a run keeps its {name}. Leave the setting out, or begin a new run."
                )
        self.settings = replace(asked, **fixed)
        self.metrics.feeds_tensorboard = self.settings.tensorboard

    def _report_changes(self, found: list[tuple[str, Any, Any]]) -> None:
        """Print what differs from the launch before, and keep it for `accept` to journal."""
        for key, old, new in found:
            self.say(f"changed since the last launch: {key}: {old!r} -> {new!r}")
        self._changes += found

    def accept(self, step: int = 0) -> None:
        """Make this launch's command and config the run's own.

        This waits until the saved state has loaded, so that an override that does not fit the
        checkpoint leaves no trace.
        """
        for key, old, new in self._changes:
            self.journal.write(Event.CHANGED, step=step, key=key, old=repr(old), new=repr(new))
        self._changes.clear()
        with contextlib.suppress(OSError):
            durable.replace_file(self.paths.config, dump(self.launch.saved_tree).encode())
        self.metrics.describe(step, sys.argv, self.launch.saved_tree)
        self.update(command=self.launch.command, keywords=self._keywords)

    def update(self, **fields: Any) -> None:
        """Change fields of the record, and rewrite `run.json` if any of them differs."""
        with self._updating:
            old, self.record = self.record, replace(self.record, **fields)
            if self.record != old:
                self.record = replace(self.record, updated=round(time.time(), 3))
                with contextlib.suppress(OSError):  # The next update writes all of it again.
                    durable.replace_file(self.paths.record, self.record.render())

    def take_stop_request(self) -> bool:
        """Remove the file that `onward stop` leaves, and tell whether it was there."""
        try:
            self.paths.stop_request.unlink()
        except OSError:
            return False
        return True

    def _record_provenance(self) -> None:
        config = dump(self.launch.saved_tree)
        number = self.record.launches
        if files := record_launch(self.paths, number, self.launch.script, sys.argv, config):
            self.say(f"changed since the last launch: {', '.join(files)}")
            self.journal.write(Event.SOURCE_CHANGED, files=files)

    def close(self, state: str, **facts: object) -> None:
        """Record how the launch ended, as a `RunState`, and free the lock.

        A failure drops the decisions since the last checkpoint: the user will mend their cause.
        """
        self._provenance.join()
        if state == RunState.FAILED:
            self.journal.drop_decisions(self.record.saved_step or 0)
        self.metrics.close()
        self.journal.write(state, step=self.record.step, **facts)
        self.update(state=state)
        self._lock.release()
