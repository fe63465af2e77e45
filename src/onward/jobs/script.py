"""Runs a Python script, or one function of it, to its end: the job of `onward run SCRIPT`."""

import ast
import os
from dataclasses import replace
from pathlib import Path

from onward.config.settings import AUTO
from onward.errors import UsageError, suggestion
from onward.format import Event, Header, JobOption
from onward.jobs.program import resume_words, run_program
from onward.protocol.messages import ADAPTER_VARIABLE
from onward.protocol.target import calls_fit, imports_trainer, split_target
from onward.runs.journal import read_journal
from onward.runs.record import Command
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program


def script_of(command: Command) -> Path:
    """Check the command as far as the script's text allows, and return its absolute path."""
    path = find_script(command)
    if function := split_target(command.words[0])[1]:
        _check_function(path, function)
    else:
        _check_called(path)
    resume_words(command.options)
    return path


def run(command: Command, supervisor: Supervisor) -> None:
    """Supervise the script under this interpreter. `worker/boot.py` is what runs it."""
    program = Program.for_script(command.words, command.cwd)
    settings = supervisor.open_run.settings_with({})
    keeps_own_checkpoints = JobOption.CHECKPOINTS in command.options
    if settings.adapter == AUTO and not keeps_own_checkpoints and _knows_adapters(supervisor):
        variables = {ADAPTER_VARIABLE: str(supervisor.folder.settings.seed)}
        if settings.deterministic and "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS may start before the fit.
        script = find_script(command)
        may_fit = calls_fit(script) and imports_trainer(script)
        program = replace(program, environment=variables, may_fit=may_fit)
    run_program(program, command, supervisor)


def _knows_adapters(supervisor: Supervisor) -> bool:
    """Tell whether the run was begun by a release with adapters. Others go on as they began."""
    entries = read_journal(supervisor.folder.pinned.journal)
    first = next((e for e in entries if e["event"] == Event.LAUNCH), {})
    return Header.FORMAT in first and supervisor.folder.record.first_format > 1  # as for a fork


def find_script(command: Command) -> Path:
    """Return the script's absolute path, or refuse one that is not there."""
    path = Path(command.cwd, split_target(command.words[0])[0])
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.py")]
        found = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(
            f"{path} {found}; expected a Python script.{suggestion(path.name, nearby)}"
        )
    return path


def _check_function(script: Path, name: str) -> None:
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


def _check_called(script: Path) -> None:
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
    """Return the script's syntax tree, or None if it cannot be read."""
    try:
        return ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None  # Python says it better when the script is launched.
