"""Supervises `SCRIPT.py:FUNCTION`. One that saves as RITM's trainer does is resumed its way."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from onward.compat.ritm import KEYS_VARIABLE
from onward.compat.ritm.epochs import LAST, EpochCounter
from onward.config.merging import SETTINGS_SECTION
from onward.errors import OnwardError, UsageError
from onward.format import Event, JobOption
from onward.jobs import script as script_job
from onward.jobs.handover import Handover
from onward.jobs.program import announce_folder, resume_words
from onward.protocol.target import calls_start, split_target
from onward.runs import durable
from onward.runs.folder import RunFolder
from onward.runs.journal import read_journal
from onward.runs.paths import RunPaths
from onward.runs.provenance import changed_since
from onward.runs.record import Command
from onward.store.foreign.folders import by_number, matching
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task


def script_of(command: Command) -> Path:
    """Check the command, and return the script's path."""
    if not command.options.get(JobOption.TEMP_MODEL_PATH):
        return script_job.script_of(command)
    script = script_job.find_script(command)  # The function need only be in the other file.
    resume_words(command.options)
    return script


def run(command: Command, supervisor: Supervisor) -> None:
    """Supervise the function. With `--checkpoints` it is restarted like any other script."""
    if _is_done(command, supervisor.folder):
        supervisor.say("the function has finished and nothing has changed, so it is not called")
        return
    if command.options.get(JobOption.CHECKPOINTS):
        script_job.run(command, supervisor)
    else:
        _run_function(command, supervisor)
    if not supervisor.script_has_started:
        supervisor.log_event(Event.RETURNED, call=_call_of(command))


def _run_function(command: Command, supervisor: Supervisor) -> None:
    program = Program.for_script(command.words, command.cwd)
    keys: dict[str, Any] = dict(command.options.get(JobOption.KEYS, {}))
    if temporary := command.options.get(JobOption.TEMP_MODEL_PATH):
        copy = _take_in(Path(command.cwd, temporary), command, supervisor.folder.paths)
        program = replace(program, uses_onward=calls_start(copy))
        keys["temp_model_path"] = str(copy)
    if program.uses_onward:
        supervisor.run(Task(_with_keys(program, keys)))
        return
    announce_folder(supervisor)
    asked_at, counter = command.options.get(JobOption.ASKED_AT, 0.0), EpochCounter(supervisor)
    with counter.counting():
        supervisor.run(_FunctionTask(program, keys, asked_at, supervisor, counter))


def _with_keys(program: Program, keys: dict[str, Any]) -> Program:
    return replace(program, environment={KEYS_VARIABLE: json.dumps(keys)})


def _call_of(command: Command) -> str:
    """Identify the function and its arguments, which may hold a secret, by a checksum."""
    call = [split_target(command.words[0])[1], *command.words[1:]]
    return xxhash.xxh3_64_hexdigest(json.dumps(call).encode())


def _is_done(command: Command, folder: RunFolder) -> bool:
    """Tell whether the function has returned, and config, source and flags are as they were then.

    Onward's own settings, such as a time limit, do not count.
    """
    # Onward's loop sees for itself that nothing is left. Other machines wait for an attempt.
    if folder.record.saved_step is not None or folder.settings.nodes[1] > 1:
        return False
    finished_at, call = None, _call_of(command)
    for entry in read_journal(folder.paths.journal):
        event, section = entry["event"], str(entry.get("key")).partition(".")[0]
        is_change = event == Event.CHANGED and section != SETTINGS_SECTION
        if is_change or event in (Event.ATTEMPT, Event.SOURCE_CHANGED):
            finished_at = None
        elif event == Event.RETURNED:
            call = str(entry.get("call"))
        elif event == Event.FINISHED:
            finished_at = entry.get("time")
    if not isinstance(finished_at, int | float) or call != _call_of(command):
        return False
    options = command.options
    asks = _chooses_start(options.get(JobOption.KEYS, {})) or JobOption.TEMP_MODEL_PATH in options
    if asks and options.get(JobOption.ASKED_AT, 0.0) > finished_at:
        return False
    return not changed_since(folder.paths, folder.record.launches - 1)


def _chooses_start(keys: dict[str, Any]) -> bool:
    """Tell whether the flags say what to begin with."""
    return _chooses_file(keys) or "start_epoch" in keys


def _chooses_file(keys: dict[str, Any]) -> bool:
    return keys.get("resume_prefix", "latest") != "latest" or bool(keys.get("weights"))


def _take_in(temporary: Path, command: Command, paths: RunPaths) -> Path:
    """Move `--temp-model-path` into the run's folder, where restarts and resumes find it."""
    script = Path(command.cwd, split_target(command.words[0])[0])
    copy = paths.source / f"{script.stem}-{command.options[JobOption.ASKED_AT]:.0f}.py"
    try:
        if not copy.exists():
            paths.source.mkdir(exist_ok=True)
            durable.replace_file(copy, temporary.read_bytes())
            if not os.path.samefile(temporary, script):
                temporary.unlink()
    except OSError as error:
        raise UsageError(f"Cannot move {temporary} to {copy}: {error.strerror}.") from None
    return copy


class _FunctionTask(Task):
    """Tells each attempt, through RITM's resume keys, which `.pth` file to go on from."""

    def __init__(
        self,
        program: Program,
        keys: dict[str, Any],
        asked_at: float,
        supervisor: Supervisor,
        counter: EpochCounter,
    ) -> None:
        """Keep `keys`, which come from flags that were typed at the time `asked_at`."""
        super().__init__(program)
        self._keys, self._asked_at, self._counter = keys, asked_at, counter
        self._supervisor, self._handover = supervisor, Handover(supervisor)
        self._paths = supervisor.folder.paths

    def _saved(self) -> list[Path]:
        """List the saved files, the numbered ones first."""
        return by_number(matching("*.pth", self._paths.checkpoints))

    def program(self, failure: Failure | None) -> Program:
        self._counter.catch_up()
        keys = self._keys | self._resume_keys(failure)
        self._counter.next_attempt_starts_at(keys.get("start_epoch", 0))
        return _with_keys(self._program, keys)

    def _resume_keys(self, failure: Failure | None) -> dict[str, Any]:
        """Return the keys without which a restart would begin at epoch 0 and overwrite files."""
        keys = self._keys
        epochs = {path: self._counter.epochs_in(path) for path in self._saved()}
        saved = sorted(epochs, key=lambda path: epochs[path] or 0, reverse=True)
        follows_flag = False
        if _chooses_start(keys):
            # The flags hold until the function has got past them.
            if since := [path for path in saved if path.stat().st_mtime > self._asked_at]:
                saved = since
            elif _chooses_file(keys):
                return {}
            else:
                follows_flag = True
                saved.sort(key=lambda path: path.name != LAST)
        if not (checkpoint := self._handover.choose(saved, failure)):
            return {}
        start = keys.get("start_epoch", 0)
        if not follows_flag:
            start = epochs[checkpoint] or start
        self._supervisor.say(f"going on from {checkpoint}, with start_epoch {start}")
        self._supervisor.log_event(Event.HANDED_OVER, file=str(checkpoint))
        last = checkpoint.with_name(LAST)
        if last in saved and last.stat().st_mtime_ns > checkpoint.stat().st_mtime_ns:
            self._pass_over(last, epochs[last], start)
        # RITM's trainer would prefer `weights` to the checkpoint.
        found = {"resume_exp": self._paths.root.name, "resume_prefix": checkpoint.stem}
        return {**found, "weights": None, "start_epoch": start}

    def _pass_over(self, last: Path, epochs: int | None, start: int) -> None:
        """Name a newer `last_checkpoint.pth` that is not used, and keep it if it is a result."""
        if epochs == start:
            return
        if epochs is None:
            self._supervisor.say(
                f"{LAST} is newer, but its epoch is not known. To go on from it, "
                "launch with --resume-exp and --start-epoch."
            )
        written = last.stat().st_mtime
        ends = (e for e in read_journal(self._paths.journal) if e["event"] == Event.FINISHED)
        copy = last.with_name(f"{LAST}.finished-{written:.0f}")
        if copy.exists() or not any(entry.get("time", 0) > written for entry in ends):
            return
        try:
            shutil.copy2(last, copy)
        except OSError as error:
            copy.unlink(missing_ok=True)
            raise OnwardError(
                f"Cannot keep the final weights as {copy}: {error.strerror}."
            ) from None
        self._supervisor.say(f"the final weights so far are kept as {copy}")

    def progress(self) -> object:
        self._counter.catch_up()
        return self._handover.progress(self._saved()), self._counter.furthest
