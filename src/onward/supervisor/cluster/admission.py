"""What a machine checks before it joins a run: the same command, and the same folder."""

import contextlib
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from onward.config.settings import Settings
from onward.errors import FAILED, FINISHED, STOPPED, OnwardError, UsageError
from onward.runs.folder import RunFolder
from onward.runs.paths import RunPaths
from onward.runs.record import Command, Record, read_record
from onward.supervisor.cluster.messages import Charter, Site
from onward.supervisor.task import Program

_EXIT_CODES = {"finished": FINISHED, "stopped": STOPPED, "failed": FAILED}


def charter_of(folder: RunFolder) -> Charter:
    command = folder.launch.command
    launch = _launch_in(folder.record)
    return Charter(folder.paths.root, launch, command, folder.settings.nodes, site_of(command))


def site_of(command: Command) -> Site:
    return Site(sys.executable, f"{Path(__file__).parents[2]}{os.sep}", command.cwd)


def moved(program: Program, source: Site, target: Site) -> Program:
    """Machine 0's program, for a machine that has Python, Onward or the project elsewhere."""

    def move(word: str) -> str:
        if word.startswith(source.package):
            return target.package + word.removeprefix(source.package)
        return target.python if word == source.python else word

    cwd = target.cwd if program.cwd == source.cwd else program.cwd
    return replace(program, words=[move(word) for word in program.words], cwd=cwd)


def check_command(charter: Charter, command: Command, settings: Settings) -> None:
    for name, here, there in [
        ("--nodes", _spelled(settings.nodes), _spelled(charter.nodes)),
        ("The command", shlex.join(command.words), shlex.join(charter.command.words)),
    ]:
        if here != there:
            raise UsageError(
                f"{name} is `{here}` on machine {settings.node_rank}, but `{there}` on machine 0. "
                "Give all machines the same, and each run a --port of its own."
            )


def storage_trouble(charter: Charter, machine: int) -> str | None:
    """None if this machine sees the very folder that machine 0 has just written to."""
    record = _read(charter.root)
    if not record or _launch_in(record) != charter.launch:
        found = "is another folder" if record else "holds no run"
        return (
            f"{charter.root} is machine 0's run folder, but {found} on machine {machine}. Put the "
            "run, with --dir or --root, on storage that all machines share under the same path."
        )
    if not os.access(charter.root, os.W_OK):
        return f"Machine {machine} may not write to {charter.root}. Mend its mount or permissions."
    return None


def exit_code_on_disk(charter: Charter) -> int | None:
    """For a machine that was out of touch when the run ended."""
    record = _read(charter.root)
    is_that_launch = record and _launch_in(record)[:2] >= charter.launch[:2]
    return _EXIT_CODES.get(record.state) if record and is_that_launch else None


def _read(root: Path) -> Record | None:
    with contextlib.suppress(OSError):  # This makes NFS forget that a name did not exist.
        os.listdir(root.parent)
    try:
        return read_record(RunPaths(root).record)
    except OnwardError:
        return None


def _launch_in(record: Record) -> tuple[float, int, int]:
    return record.created, record.launches, record.pid


def _spelled(nodes: tuple[int, int]) -> str:
    return ":".join(map(str, dict.fromkeys(nodes)))
