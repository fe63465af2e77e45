"""Which job carries out each kind of command. `onward resume` finds a run's job here."""

import importlib
from pathlib import Path
from typing import Protocol, cast

from onward.errors import UsageError
from onward.runs.record import Command
from onward.supervisor.supervisor import Supervisor

_MODULES = {
    "script": "onward.jobs.script",
    "program": "onward.jobs.program",
    "cycle": "onward.compat.dcm_net",
    "splits": "onward.compat.xlm",
    "pipeline": "onward.compat.open3d.job",
}


class Job(Protocol):
    """A module of this package, named like the kind."""

    def script_of(self, command: Command) -> Path | None:
        """The file that gives the run its name, config and source. Checks the command, too."""

    def run(self, command: Command, supervisor: Supervisor) -> None: ...


def job_for(command: Command) -> Job:
    if not (module := _MODULES.get(command.kind)):
        raise UsageError(
            "This run was not begun from a script, so there is no command to repeat. "
            "Call onward.start(dir=...) where it was begun, such as in the notebook."
        )
    return cast(Job, importlib.import_module(module))
