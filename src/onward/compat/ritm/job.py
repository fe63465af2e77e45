"""Supervises `SCRIPT.py:FUNCTION`. One that saves as RITM's trainer does is resumed its way."""

import ast
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.errors import OnwardError, UsageError, suggestion
from onward.jobs.handover import Handover
from onward.jobs.program import announce_folder
from onward.protocol.target import KEYS_VARIABLE, NO_RESUME, calls_start, split_target
from onward.runs import durable
from onward.runs.find import split_folder_name
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.store.foreign.folders import by_number, choose_files, matching
from onward.store.select import Choice, holds_other_files, locate, split_source
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

_EPOCH_FILE = re.compile(r"[0-9]+\.pth")


def check_function(script: Path, name: str) -> None:
    """Refuse a misspelt name before a folder is made for it."""
    if not (module := _parsed(script)):
        return
    nodes = list(ast.walk(module))
    functions = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    imported = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    others = [node.id for node in nodes if isinstance(node, ast.Name)]
    if name not in (*functions, *imported, *others) and "*" not in imported:
        advice = suggestion(name, functions) or f" Define {name}(config) in it."
        raise UsageError(f"{script} has no function {name!r}.{advice}")


def check_called(script: Path) -> None:
    """Refuse a script that only defines `main(config)`, as it would finish with nothing done."""
    if not (module := _parsed(script)):
        return
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    rest = [node for node in module.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    calls = any(isinstance(node, ast.Call) for statement in rest for node in ast.walk(statement))
    has_main = any(f.name == "main" and f.args.args and not f.decorator_list for f in functions)
    if has_main and not calls:
        raise UsageError(
            f"{script} defines main, but never calls it. Write {script.name}:main to have it "
            "called with the config."
        )


def _parsed(script: Path) -> ast.Module | None:
    try:
        return ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None  # Python says it better when the script is launched.


def weights_file(source: str, root: Path) -> str:
    """The file that `--weights 7` means, if RITM's trainer wrote it. It takes only a file."""
    spec, choice = split_source(source, Choice())
    try:
        place = locate(spec, root)
    except OnwardError:
        return source  # The function may know what it is.
    if choice.step is not None or not holds_other_files(place):
        return source
    return str(choose_files(place, choice.name, choice.epoch)[0])


def find_experiment(model_folder: Path, prefix: str) -> Path:
    """The folder that `--resume-exp` means. It may be one that RITM made."""
    folders = sorted(path for path in model_folder.glob("*") if path.is_dir())
    parts = {folder: split_folder_name(folder.name) for folder in folders}
    numbered = sorted((number, path) for path, (number, _) in parts.items() if number is not None)
    is_number = prefix.isascii() and prefix.isdigit()
    readings = [
        [path for number, path in numbered if is_number and number == int(prefix)],
        [path for path in folders if prefix in (path.name, parts[path][1])],
        [path for _, path in numbered[-1:] if prefix == "latest"],
        # Where run 7 is gone, `7` must not resume run 700.
        [p for p in folders if p.name.startswith(prefix) and (prefix[:1] == "0" or not is_number)],
    ]
    matches: list[Path] = next(filter(None, readings), [])
    if len(matches) == 1 and prefix:
        return matches[0]
    listed = "".join(f"\n  {path.name}" for path in (matches or folders)[-20:])
    raise UsageError(
        f"--resume-exp {prefix!r} matches {len(matches) or 'no'} runs in {model_folder}."
        + (f" Name one of these:{listed}" if listed else " Leave it out to begin one.")
    )


def check_resume_prefix(run: Path, prefix: str) -> None:
    paths = RunPaths(run)
    if prefix == NO_RESUME["resume_prefix"]:
        return
    if paths.record.exists() and read_record(paths.record).saved_step is not None:
        raise UsageError(
            f"--resume-prefix is {prefix!r}, but {run} uses Onward's loop, which goes on from its "
            "newest checkpoint. To begin a new run from an earlier one, give that as --weights."
        )
    names = sorted(path.name for path in paths.checkpoints.glob("*.pth"))
    matches = [name for name in names if name.startswith(prefix)]
    if names and len(matches) != 1:
        raise UsageError(
            f"--resume-prefix {prefix!r} matches {len(matches) or 'no'} files in "
            f"{paths.checkpoints}; expected one of {', '.join((matches or names)[-20:])}."
        )


def run_function(command: Command, supervisor: Supervisor) -> None:
    program = Program.for_script(command.words, command.cwd)
    keys: dict[str, Any] = dict(command.options.get("keys", {}))
    if temporary := command.options.get("temp_model_path"):
        copy = _take_in(Path(command.cwd, temporary), command, supervisor.open_run.folder.paths)
        program = replace(program, uses_onward=calls_start(copy))
        keys["temp_model_path"] = str(copy)
    if not program.uses_onward:
        announce_folder(supervisor)
    supervisor.run(_Function(program, keys, command.options.get("asked_at", 0.0), supervisor))


def _take_in(temporary: Path, command: Command, paths: RunPaths) -> Path:
    """Move `--temp-model-path` into the run's folder, where restarts and resumes find it."""
    script = Path(command.cwd, split_target(command.words[0])[0])
    copy = paths.source / f"{script.stem}-{command.options['asked_at']:.0f}.py"
    try:
        if not copy.exists():
            paths.source.mkdir(exist_ok=True)
            durable.replace_file(copy, temporary.read_bytes())
            if not os.path.samefile(temporary, script):
                temporary.unlink()
    except OSError as error:
        raise UsageError(f"Cannot move {temporary} to {copy}: {error.strerror}.") from None
    return copy


class _Function(Task):
    def __init__(
        self, program: Program, keys: dict[str, Any], asked_at: float, supervisor: Supervisor
    ) -> None:
        """`keys` are those of flags that were typed at the time `asked_at`."""
        super().__init__(program)
        self._keys, self._asked_at = keys, asked_at
        self._supervisor, self._handover = supervisor, Handover(supervisor)

    def _saved(self) -> list[Path]:
        """Files that are numbered by epoch come first, as only they tell where to go on."""
        return by_number(matching("*.pth", self._supervisor.open_run.folder.paths.checkpoints))

    def program(self, failure: Failure | None) -> Program:
        keys = self._keys
        if not self._program.uses_onward:
            keys = keys | self._resume_keys(failure)
        return replace(self._program, environment={KEYS_VARIABLE: json.dumps(keys)})

    def _resume_keys(self, failure: Failure | None) -> dict[str, Any]:
        """Without these, a restart would begin at epoch 0 and overwrite what was saved."""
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
        root = self._supervisor.open_run.folder.paths.root
        # RITM's trainer would prefer `weights` to the checkpoint.
        found = {"resume_exp": root.name, "resume_prefix": checkpoint.stem, "weights": None}
        is_new = checkpoint.stat().st_mtime > self._asked_at
        if _EPOCH_FILE.fullmatch(checkpoint.name) and (is_new or "start_epoch" not in keys):
            return self._told(checkpoint, {**found, "start_epoch": int(checkpoint.stem) + 1})
        return self._told(checkpoint, found)

    def _told(self, checkpoint: Path, keys: dict[str, Any]) -> dict[str, Any]:
        epoch = (self._keys | keys).get("start_epoch", 0)
        self._supervisor.say(f"going on from {checkpoint}, with start_epoch {epoch}")
        self._supervisor.open_run.folder.journal.write("handed_over", file=str(checkpoint))
        return keys

    def progress(self) -> object:
        return None if self._program.uses_onward else self._handover.progress(self._saved())
