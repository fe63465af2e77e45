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
from onward.supervisor.cluster.messages import Card, Site
from onward.supervisor.failures import Failure, FailureKind, Outcome, combine
from onward.supervisor.ranks import meeting_place, roster_of
from onward.supervisor.task import Program

BUG = Failure("bug", 3, (3, "bug"), rank=2)
ECHO = Failure("connection closed", 3, (3, "echo"), caused_by_peer=True)
HANG = Failure("hang", 3, (3, "hang"), FailureKind.HANG)
FINAL = Failure("wrong config", 0, (0, ""), exit_code=2)
LOSS = Failure("lost", 3, (), FailureKind.MACHINE_LOST)


@pytest.mark.parametrize(
    ("outcomes", "loss", "expected"),
    [
        ([Outcome(done=0), Outcome(done=0)], None, Outcome(done=0)),
        ([Outcome(done=0), Outcome(failure=BUG)], None, Outcome(failure=BUG)),
        ([Outcome(done=0)], LOSS, Outcome(failure=LOSS)),
        ([Outcome(failure=ECHO), Outcome(failure=BUG)], None, Outcome(failure=BUG)),
        ([Outcome(failure=ECHO), Outcome()], None, Outcome(failure=ECHO)),
        ([Outcome(failure=ECHO), Outcome(failure=HANG)], LOSS, Outcome(failure=LOSS)),
        ([Outcome(failure=BUG)], LOSS, Outcome(failure=BUG)),
        ([Outcome(failure=BUG), Outcome(stop=75)], LOSS, Outcome(stop=75)),
        ([Outcome(stop=75), Outcome(failure=FINAL)], None, Outcome(failure=FINAL)),
        ([Outcome(failure=ECHO), Outcome(again=True)], None, Outcome(again=True)),
    ],
)
def test_the_outcomes_of_all_machines_give_one(outcomes, loss, expected):
    assert combine(outcomes, loss) == expected


def test_ranks_follow_the_machines_that_are_there(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    cards = [Card(number, size, "127.0.0.1") for number, size in [(0, 2), (2, 1), (3, 4)]]
    variables = roster_of(cards, 3, "127.0.0.1", 29400).environment(1)

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert [variables[name] for name in names] == ["4", "7", "1", "4", "2"]
    assert variables["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)
    with pytest.raises(UsageError, match="Two machines have --node-rank 3"):
        roster_of([*cards, cards[-1]], 0, "127.0.0.1", 29400)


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
        meeting_place(Settings.of(given))


def test_a_machine_joins_only_the_same_command_in_the_very_same_folder(tmp_path):
    command = Command("script", ["train.py"], str(tmp_path))
    flags = {"dir": tmp_path / "run", "nodes": "2:3", "node_rank": 0, "host": "first", "seed": 1}
    launch = Launch(command, None, {}).with_flags(flags)
    assert launch.saved_tree == {"onward": {"seed": 1}}
    RunFolder(launch.make_folder({}), launch, print).close("stopped")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    folder = RunFolder(tmp_path / "run", launch, print)
    charter = admission.charter_of(folder)

    assert admission.storage_trouble(charter, 1) is None
    for name, words in [("copy", "is another folder"), ("absent", "holds no run")]:
        elsewhere = replace(charter, root=tmp_path / name)
        assert f"{words} on machine 1" in admission.storage_trouble(elsewhere, 1)
        assert admission.exit_code_on_disk(elsewhere) is None
    admission.check_command(charter, replace(command, cwd="/elsewhere"), folder.settings)
    with pytest.raises(UsageError, match="`2` on machine 1, but `2:3` on machine 0"):
        admission.check_command(charter, command, Settings(nodes=(2, 2), node_rank=1))
    with pytest.raises(UsageError, match=r"`other\.py` on machine"):
        admission.check_command(charter, replace(command, words=["other.py"]), folder.settings)

    assert admission.exit_code_on_disk(charter) is None
    folder.close("stopped")
    assert admission.exit_code_on_disk(charter) == 75


def test_a_program_runs_with_each_machines_own_python():
    there, here = Site("/a/python", "/a/onward/", "/a/work"), Site("/b/py", "/b/onward/", "/b/w")
    program = Program(["/a/python", "/a/onward/worker.py", "/a/data"], "/a/work")

    assert admission.moved(program, there, here) == Program(
        ["/b/py", "/b/onward/worker.py", "/a/data"], "/b/w"
    )
