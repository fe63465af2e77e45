"""The decisions that several machines call for, with no process."""

import shutil
import socket
from dataclasses import replace

import pytest

from onward.config.settings import Settings
from onward.errors import UsageError
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.supervisor.cluster import admission
from onward.supervisor.cluster.messages import NodeInfo, NodePaths
from onward.supervisor.failures import AttemptOutcome, Failure, FailureKind, combine
from onward.supervisor.ranks import coordinator_address
from onward.supervisor.task import Program

BUG = Failure("bug", 3, (3, "bug"), rank=2)
ECHO = Failure("connection closed", 3, (3, "echo"), caused_by_peer=True)
HANG = Failure("hang", 3, (3, "hang"), FailureKind.HANG)
FINAL = Failure("wrong config", 0, (0, ""), exit_code=2)
LOSS = Failure("lost", 3, (), FailureKind.MACHINE_LOST)


@pytest.mark.parametrize(
    ("outcomes", "loss", "expected"),
    [
        ([AttemptOutcome(done=0), AttemptOutcome(done=0)], None, AttemptOutcome(done=0)),
        ([AttemptOutcome(done=0), AttemptOutcome(failure=BUG)], None, AttemptOutcome(failure=BUG)),
        ([AttemptOutcome(done=0)], LOSS, AttemptOutcome(failure=LOSS)),
        (
            [AttemptOutcome(failure=ECHO), AttemptOutcome(failure=BUG)],
            None,
            AttemptOutcome(failure=BUG),
        ),
        ([AttemptOutcome(failure=ECHO), AttemptOutcome()], None, AttemptOutcome(failure=ECHO)),
        (
            [AttemptOutcome(failure=ECHO), AttemptOutcome(failure=HANG)],
            LOSS,
            AttemptOutcome(failure=LOSS),
        ),
        ([AttemptOutcome(failure=BUG)], LOSS, AttemptOutcome(failure=BUG)),
        ([AttemptOutcome(failure=BUG), AttemptOutcome(stop=75)], LOSS, AttemptOutcome(stop=75)),
        (
            [AttemptOutcome(stop=75), AttemptOutcome(failure=FINAL)],
            None,
            AttemptOutcome(failure=FINAL),
        ),
        (
            [AttemptOutcome(failure=ECHO), AttemptOutcome(again=True)],
            None,
            AttemptOutcome(again=True),
        ),
    ],
)
def test_the_outcomes_of_all_machines_give_one(outcomes, loss, expected):
    assert combine(outcomes, loss) == expected


def test_ranks_follow_the_machines_that_are_there(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    node_infos = [NodeInfo(number, size, "127.0.0.1") for number, size in [(0, 2), (2, 1), (3, 4)]]
    variables = admission.rank_layout_of(node_infos, 3, "127.0.0.1", 29400).environment(1)

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert [variables[name] for name in names] == ["4", "7", "1", "4", "2"]
    assert variables["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)
    with pytest.raises(UsageError, match="Two machines have --node-rank 3"):
        admission.rank_layout_of([*node_infos, node_infos[-1]], 0, "127.0.0.1", 29400)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"nodes": 2, "host": "first"}, "needs --node-rank"),
        ({"nodes": "1:2", "node_rank": 0}, "needs --host"),
        ({"nodes": 2, "node_rank": 2, "host": "first"}, "allows for 2 machines"),
        ({"node_rank": 1}, "allows for 1 machine,"),
    ],
)
def test_an_incomplete_place_is_refused(given, words):
    with pytest.raises(UsageError, match=words):
        coordinator_address(Settings.of(given))


def test_a_machine_joins_only_the_same_command_in_the_very_same_folder(tmp_path):
    command = Command("script", ["train.py"], str(tmp_path))
    flags = {"dir": tmp_path / "run", "nodes": "2:3", "node_rank": 0, "host": "first", "seed": 1}
    launch = Launch(command, None, {}).with_flags(flags)
    assert launch.saved_tree == {"onward": {"seed": 1}}
    RunFolder(launch.make_folder({}), launch, print).close("stopped")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    folder = RunFolder(tmp_path / "run", launch, print)
    requirements = admission.requirements_of(folder)

    assert admission.storage_trouble(requirements, 1) is None
    for name, words in [("copy", "is another folder"), ("absent", "holds no run")]:
        elsewhere = replace(requirements, root=tmp_path / name)
        assert f"{words} on machine 1" in admission.storage_trouble(elsewhere, 1)
        assert admission.exit_code_on_disk(elsewhere) is None
    admission.check_command(requirements, replace(command, cwd="/elsewhere"), folder.settings)
    with pytest.raises(UsageError, match="`2` on machine 1, but `2:3` on machine 0"):
        admission.check_command(requirements, command, Settings(nodes=(2, 2), node_rank=1))
    with pytest.raises(UsageError, match=r"`other\.py` on machine"):
        admission.check_command(requirements, replace(command, words=["other.py"]), folder.settings)

    assert admission.exit_code_on_disk(requirements) is None
    folder.close("stopped")
    assert admission.exit_code_on_disk(requirements) == 75


def test_a_program_runs_with_each_machines_own_python():
    there, here = (
        NodePaths("/a/python", "/a/onward/", "/a/work"),
        NodePaths("/b/py", "/b/onward/", "/b/w"),
    )
    program = Program(["/a/python", "/a/onward/worker.py", "/a/data"], "/a/work")

    assert admission.relocate(program, there, here) == Program(
        ["/b/py", "/b/onward/worker.py", "/a/data"], "/b/w"
    )
