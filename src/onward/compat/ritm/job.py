"""Supervises `SCRIPT.py:FUNCTION`. One that saves as RITM's trainer does is resumed its way."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.compat.ritm import KEYS_VARIABLE
from onward.errors import UsageError
from onward.format import Event, JobOption
from onward.jobs import script as script_job
from onward.jobs.handover import Handover
from onward.jobs.program import announce_folder, resume_words
from onward.protocol.target import calls_start, split_target
from onward.runs import durable
from onward.runs.paths import RunPaths
from onward.runs.record import Command
from onward.store.foreign.folders import by_number, matching
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

_EPOCH_FILE = re.compile(r"[0-9]+\.pth")


def script_of(command: Command) -> Path:
    """Check the command, and return the script's path."""
    if not command.options.get(JobOption.TEMP_MODEL_PATH):
        return script_job.script_of(command)
    script = script_job.find_script(command)  # The function need only be in the other file.
    resume_words(command.options)
    return script


def run(command: Command, supervisor: Supervisor) -> None:
    """Supervise the function. With `--checkpoints` it is treated like any other script."""
    if command.options.get(JobOption.CHECKPOINTS):
        script_job.run(command, supervisor)
        return
    program = Program.for_script(command.words, command.cwd)
    keys: dict[str, Any] = dict(command.options.get(JobOption.KEYS, {}))
    if temporary := command.options.get(JobOption.TEMP_MODEL_PATH):
        copy = _take_in(Path(command.cwd, temporary), command, supervisor.folder.paths)
        program = replace(program, uses_onward=calls_start(copy))
        keys["temp_model_path"] = str(copy)
    if not program.uses_onward:
        announce_folder(supervisor)
    asked_at = command.options.get(JobOption.ASKED_AT, 0.0)
    supervisor.run(_FunctionTask(program, keys, asked_at, supervisor))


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
        self, program: Program, keys: dict[str, Any], asked_at: float, supervisor: Supervisor
    ) -> None:
        """Keep `keys`, which come from flags that were typed at the time `asked_at`."""
        super().__init__(program)
        self._keys, self._asked_at = keys, asked_at
        self._supervisor, self._handover = supervisor, Handover(supervisor)

    def _saved(self) -> list[Path]:
        """List the saved files. Numbered ones come first, as only they tell their epoch."""
        return by_number(matching("*.pth", self._supervisor.folder.paths.checkpoints))

    def program(self, failure: Failure | None) -> Program:
        keys = self._keys
        if not self._program.uses_onward:
            keys = keys | self._resume_keys(failure)
        return replace(self._program, environment={KEYS_VARIABLE: json.dumps(keys)})

    def _resume_keys(self, failure: Failure | None) -> dict[str, Any]:
        """Return the keys without which a restart would begin at epoch 0 and overwrite files."""
        saved, keys = self._saved(), self._keys
        is_chosen = keys.get("resume_prefix", "latest") != "latest"
        if is_chosen or "start_epoch" in keys or keys.get("weights"):
            # The flags hold until the function has got past them.
            if since := [path for path in saved if path.stat().st_mtime > self._asked_at]:
                saved = since
            elif is_chosen or keys.get("weights"):
                return {}
            else:
                saved.sort(key=lambda path: path.stem != "last_checkpoint")
        if not (checkpoint := self._handover.choose(saved, failure)):
            return {}
        root = self._supervisor.folder.paths.root
        # RITM's trainer would prefer `weights` to the checkpoint.
        found = {"resume_exp": root.name, "resume_prefix": checkpoint.stem, "weights": None}
        is_new = checkpoint.stat().st_mtime > self._asked_at
        if _EPOCH_FILE.fullmatch(checkpoint.name) and (is_new or "start_epoch" not in keys):
            return self._announce(checkpoint, {**found, "start_epoch": int(checkpoint.stem) + 1})
        return self._announce(checkpoint, found)

    def _announce(self, checkpoint: Path, keys: dict[str, Any]) -> dict[str, Any]:
        epoch = (self._keys | keys).get("start_epoch", 0)
        self._supervisor.say(f"going on from {checkpoint}, with start_epoch {epoch}")
        self._supervisor.log_event(Event.HANDED_OVER, file=str(checkpoint))
        return keys

    def progress(self) -> object:
        return None if self._program.uses_onward else self._handover.progress(self._saved())
