"""The job of `onward run SCRIPT`: one script, to its end."""

from pathlib import Path

from onward.errors import UsageError, suggestion
from onward.runs.record import Command
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task


def script_of(command: Command) -> Path:
    """The script's absolute path. It has to be there."""
    path = Path(command.cwd, command.words[0])
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.py")]
        found = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(
            f"{path} {found}; expected a Python script.{suggestion(path.name, nearby)}"
        )
    return path


def run(command: Command, supervisor: Supervisor) -> None:
    supervisor.run(Task(Program.for_script(command.words, command.cwd)))
