"""The job of `onward run SCRIPT`: one script, or one function of it, to its end."""

from pathlib import Path

from onward.compat.ritm.job import check_called, check_function, run_function
from onward.errors import UsageError, suggestion
from onward.jobs.program import resume_words, run_program
from onward.protocol.target import split_target
from onward.runs.record import Command
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program


def script_of(command: Command) -> Path:
    """The script's absolute path. It has to be there."""
    name, function = split_target(command.words[0])
    path = Path(command.cwd, name)
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.py")]
        found = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(
            f"{path} {found}; expected a Python script.{suggestion(path.name, nearby)}"
        )
    if function and not command.options.get("temp_model_path"):
        check_function(path, function)
    elif not function:
        check_called(path)
    resume_words(command.options)
    return path


def run(command: Command, supervisor: Supervisor) -> None:
    if split_target(command.words[0])[1] and not command.options.get("checkpoints"):
        run_function(command, supervisor)
    else:
        run_program(Program.for_script(command.words, command.cwd), command, supervisor)
