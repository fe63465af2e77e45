"""Checks that a machine may join a run, and works out its ranks and its command line."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onward.config.settings import Settings
from onward.errors import FAILED, FINISHED, STOPPED, OnwardError, UsageError
from onward.format import RunState
from onward.runs.folder import RunFolder
from onward.runs.paths import RunPaths
from onward.runs.record import Command, Record, read_record
from onward.runs.secrets import References
from onward.supervisor.cluster.authentication import derive, not_shared
from onward.supervisor.cluster.messages import JoinRequirements, NodeInfo, NodePaths
from onward.supervisor.ranks import RankLayout, interface_towards
from onward.supervisor.task import Program

_EXIT_CODES = {RunState.FINISHED: FINISHED, RunState.STOPPED: STOPPED, RunState.FAILED: FAILED}


def requirements_of(folder: RunFolder) -> JoinRequirements:
    """Return what another machine has to agree with to join this run."""
    command = folder.launch.command
    launch = _launch_in(folder.record)
    return JoinRequirements(
        folder.paths.root, launch, command, folder.settings.nodes, node_paths_of(command)
    )


def node_paths_of(command: Command) -> NodePaths:
    return NodePaths(sys.executable, f"{Path(__file__).parents[2]}{os.sep}", command.cwd)


def relocate(program: Program, source: NodePaths, target: NodePaths) -> Program:
    """Rewrite machine 0's program for a machine with Python, Onward or the project elsewhere."""

    def move(word: str) -> str:
        if word.startswith(source.package):
            return target.package + word.removeprefix(source.package)
        return target.python if word == source.python else word

    cwd = target.cwd if program.cwd == source.cwd else program.cwd
    return replace(program, words=[move(word) for word in program.words], cwd=cwd)


def check_command(requirements: JoinRequirements, command: Command, settings: Settings) -> None:
    """Raise unless this machine was given the same command and `--nodes` as machine 0."""
    references = References(os.environ)  # The message may end up in a scheduler's log.
    ours, theirs = (references.in_words(each.words) for each in (command, requirements.command))
    for name, here, there in [
        ("--nodes", _spelled(settings.nodes), _spelled(requirements.nodes)),
        ("The command", shlex.join(ours), shlex.join(theirs)),
    ]:
        if here != there:
            raise UsageError(
                f"{name} is `{here}` on machine {settings.node_rank}, but `{there}` on machine 0. "
                "Give all machines the same, and each run a --port of its own."
            )


def storage_trouble(requirements: JoinRequirements, machine: int) -> str | None:
    """Say why this machine cannot use the folder that machine 0 has just written to, or None."""
    root = requirements.root
    record = _read(root)
    if not record or _launch_in(record) != requirements.launch:
        return not_shared(root, machine, holds_a_run=bool(record))
    if not os.access(root, os.W_OK):
        return f"Machine {machine} may not write to {root}. Mend its mount or permissions."
    return None


def exit_code_on_disk(requirements: JoinRequirements) -> int | None:
    """Return the run's exit code from `run.json`, for a machine that missed its end; else None."""
    record = _read(requirements.root)
    is_that_launch = record and _launch_in(record)[:2] >= requirements.launch[:2]
    return _EXIT_CODES.get(record.state) if record and is_that_launch else None


def rank_layout_of(
    members: Sequence[NodeInfo], machine: int, host: str, port: int, secret: bytes = b""
) -> RankLayout:
    """Lay out one machine's ranks. They follow the machines' numbers, so rank 0 is on machine 0."""
    numbers = [node.machine for node in members]
    if twice := [number for number in numbers if numbers.count(number) > 1]:
        raise UsageError(
            f"Two machines have --node-rank {twice[0]}. Give each a number of its own."
        )
    index = numbers.index(machine)
    # Machine 0 may know itself only by a loopback address, so it goes by what another has dialled.
    address = members[index or -1].address
    return RankLayout(
        members[index].processes,
        sum(node.processes for node in members),
        sum(node.processes for node in members[:index]),
        index,
        len(members),
        host,
        port,
        has_store=True,
        address=f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}",
        interface=interface_towards(address),
        key=derive(secret, "ranks"),
    )


def _read(root: Path) -> Record | None:
    with contextlib.suppress(OSError):  # This makes NFS forget that a name did not exist.
        os.listdir(root.parent)
    try:
        return read_record(RunPaths(root).record)
    except OnwardError:
        return None


def _launch_in(record: Record) -> tuple[float, int, int]:
    """Return what tells this launch of this run from any other."""
    return record.created, record.launches, record.pid


def _spelled(nodes: tuple[int, int]) -> str:
    return ":".join(map(str, dict.fromkeys(nodes)))
