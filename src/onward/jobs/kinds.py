"""Finds the job that carries out a command, by the kind that is stored with the run."""

from pathlib import Path
from typing import Protocol

from onward import compat_table
from onward.errors import UsageError
from onward.format import JobKind
from onward.jobs import program, script
from onward.protocol.target import split_target
from onward.runs.record import Command
from onward.supervisor.supervisor import Supervisor


class Job(Protocol):
    """Decides what the supervisor launches for one kind of command. Each job is a module."""

    def script_of(self, command: Command) -> Path | None:
        """Check the command, and return the file that gives the run its name, config and source."""

    def run(self, command: Command, supervisor: Supervisor) -> None:
        """Hand the supervisor one task after another, until the command is done."""


_JOBS: dict[str, Job] = {JobKind.SCRIPT: script, JobKind.PROGRAM: program}


def job_for(command: Command) -> Job:
    """Return the command's job, or say why there is none."""
    job = _JOBS.get(command.kind)
    if command.kind == JobKind.SCRIPT and split_target(command.words[0])[1]:
        job = compat_table.load(compat_table.FUNCTION_JOB) or job
    elif command.kind in compat_table.JOBS:
        job = compat_table.load(compat_table.JOBS[command.kind])
        if job is None:
            raise UsageError(
                f"This run was begun by `onward {command.kind}`, which this installation lacks: "
                "its folder onward/compat is missing. Install Onward again to go on with it."
            )
    if job is None:
        raise UsageError(
            "This run was not begun from a script, so there is no command to repeat. "
            "Call onward.start(dir=...) where it was begun, such as in the notebook."
        )
    return job
