"""Several machines."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess

import pytest

import onward
from tests.faults.conftest import Victim
from tests.faults.harness import Lab, events
from tests.faults.hosts import Loopback, Namespaces


def system(test):
    """These launch many times, on a machine that may be busy."""
    return pytest.mark.system(pytest.mark.timeout(900)(test))


def shared(victim):
    """The outcome without `run.state`, which is each rank's own."""
    return victim.outcome() | {"run.state": None}


def calm_outcome(folder, *options, faults=None):
    with contextlib.closing(Lab(folder)) as lab:
        (calm := Victim(lab)).run(*options, faults=faults).finish()
        return shared(calm)


@pytest.fixture(scope="module")
def two_lanes(tmp_path_factory):
    return calm_outcome(tmp_path_factory.mktemp("two"), "--lanes", "2")


@pytest.fixture
def hosts(lab):
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    with contextlib.closing(Namespaces(lab, 3)) as namespaces:
        try:
            namespaces.open()
        except subprocess.CalledProcessError:
            pytest.skip("network namespaces need root")
        yield namespaces


def causes(victim):
    return [(failure["rank"], failure["cause"]) for failure in events(victim.folder, "failure")]


@pytest.mark.system
def test_failures_on_either_machine_are_named_and_leave_no_trace(lab, victim, two_lanes):
    faults = {
        "backward 2 @1": "raise KeyError('first')",
        "forward 5 @0": "kill()",
        "forward 7 @1": "time.sleep(999)",
    }
    hosts = Loopback(lab)
    launches = [hosts.victim(n, 2, "--hang-timeout", "5s", faults=faults) for n in (1, 0)]
    second, first = (launched.finish() for launched in launches)

    assert shared(victim) == two_lanes
    found = [(rank, cause.split(":")[0]) for rank, cause in causes(victim)]
    assert found == [(1, "KeyError"), (0, "killed by SIGKILL"), (1, "hang in a step")]
    assert "rank 1: KeyError: 'first'" in first
    assert "matched" in first
    assert "finished at step 12" in second
    assert "lost contact" not in first + second
    assert [attempt["warm"] for attempt in events(victim.folder, "attempt")] == [False] + [True] * 3
    assert "KeyError: 'first'" in (victim.folder / "logs/attempt-001.rank-1.log").read_text()
    assert not (lab.folder / "runs").exists(), "machine 1 has made a folder of its own"


def steps_of(victim, event):
    return [entry["step"] for entry in events(victim.folder, event)]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.system)])
def test_restarts_go_on_from_memory_with_no_checkpoint(lab, victim, strategy, tmp_path_factory):
    # However little time has passed, each attempt takes a snapshot after its first step.
    faults = {"forward 3 @1": "kill()", "forward 7 @0": "kill()"}
    hosts, options = Loopback(lab), ["--strategy", strategy, "--save-every", "1h"]
    launches = [hosts.victim(number, 2, *options, faults=faults) for number in (0, 1)]
    outputs = [launched.finish() for launched in launches]

    first, second = steps_of(victim, "restart")
    assert 0 < first < second, outputs[0]
    assert steps_of(victim, "checkpoint") == [12]
    calm = ["--lanes", "2"] if strategy == "ddp" else [*options, "--nproc", "2"]
    assert shared(victim) == calm_outcome(tmp_path_factory.mktemp("calm"), *calm)


@system
def test_shards_that_are_gone_with_their_machine_come_from_the_disk(lab, victim, tmp_path_factory):
    faults = {"updated 0": "run.save()", "forward 5 @2": "kill()", "forward 9 @1": "pause('never')"}
    hosts, options = Loopback(lab), ["--strategy", "fsdp", "--save-every", "1h"]
    first = hosts.victim(0, 2, *options, faults=faults)
    second = hosts.victim(1, 2, *options, "--nproc", "2", faults=faults)
    second.wait_for_output("paused until never")
    second.end()
    first.wait_for_output("lost contact with machine 1")
    hosts.victim(1, 2, *options, "--nproc", "2", faults=faults).finish()
    first.finish()

    from_memory, from_disk = steps_of(victim, "restart")
    assert from_memory > from_disk == 1, first.output
    assert shared(victim) == calm_outcome(tmp_path_factory.mktemp("calm"), *options, "--nproc", "3")


def test_a_taken_port_is_refused_before_a_folder_is_made(lab):
    hosts, script = Loopback(lab), lab.write("train.py", "")
    with socket.create_server((hosts.host, hosts.port)):
        assert f"port {hosts.port} of 127.0.0.1" in hosts.onward(0, 2, script).finish(2)
    assert not (lab.folder / "runs").exists()


@system
def test_a_machine_is_killed_then_the_first_and_then_the_network(lab, victim, hosts, two_lanes):
    faults = {f"forward {step} @0": f"pause('go{step}')" for step in (2, 6, 9)}

    def launch(number):
        return hosts.victim(number, 2, "--max-restarts", "0", faults=faults)

    first, second = launch(0), launch(1)
    first.wait_for_output("paused until go2")
    hosts.kill(1, second)
    first.wait_for_output("waiting for 2 machines")
    hosts.plug(1)
    second = launch(1)

    first.wait_for_output("paused until go6")
    assert "restart at step 2: lost contact with machine 1" in first.output
    hosts.kill(0, first)
    second.wait_for_output("lost contact with machine 0")
    hosts.plug(0)
    first = launch(0)

    first.wait_for_output("paused until go9")
    hosts.unplug(1)
    (lab.folder / "go9").touch()
    first.wait_for_output("waiting for 2 machines to meet")
    first.wait_for_output("lost contact with machine 1")
    second.wait_until(lambda: second.output.count("lost contact with machine 0") == 2)
    hosts.plug(1)

    first.finish()
    second.finish()
    assert shared(victim) == two_lanes
    assert causes(victim) == [(0, "lost contact with machine 1")] * 2
    assert events(victim.folder, "attempt")[-1]["warm"]


@system
def test_a_range_goes_on_with_fewer_and_takes_one_back(lab, victim, hosts, tmp_path_factory):
    # A step waits for the word that a machine is there, or the run would be over before it is.
    faults = {"forward 2 @0": "pause('never')", "forward 5 @0": "pause('back')"}
    launches = [hosts.victim(number, "2:3", faults=faults) for number in (1, 2)]
    for launched in launches:
        launched.wait_for_output("waiting to join machine 0")
    first = hosts.victim(0, "2:3", faults=faults)
    first.wait_for_output("paused until never")
    hosts.kill(1, launches[0])

    first.wait_for_output("paused until back")
    hosts.plug(1)
    launches[0] = hosts.victim(1, "2:3", faults=faults)
    first.wait_for_output("is let in at the next safe point")
    (lab.folder / "back").touch()

    for launched in (first, *launches):
        launched.finish()
    assert shared(victim) == calm_outcome(tmp_path_factory.mktemp("three"), "--lanes", "3")
    changes = events(victim.folder, "machines")
    assert [change["machines"] for change in changes] == [[0, 1, 2], [0, 2], [0, 1, 2]]
    assert causes(victim) == [(0, "lost contact with machine 1")]
    steps = re.findall(r"^step (\d+)$", first.output.partition("until back")[2], re.MULTILINE)
    assert steps == [str(step) for step in range(6, 12)], "taking it back repeats no step"


@system
def test_sharded_state_survives_a_kill_and_a_stop_on_the_second_machine(
    lab, victim, hosts, tmp_path_factory
):
    options = ["--strategy", "fsdp"]
    faults = {"backward 5 @1": "kill()", "forward 7 @1": "pause()"}
    first, second = (hosts.victim(number, 2, *options, faults=faults) for number in (0, 1))
    second.wait_for_output("paused until go")
    second.process.send_signal(signal.SIGTERM)
    first.wait_for_output("stopping for SIGTERM on machine 1")
    (lab.folder / "go").touch()
    first.finish(75)
    assert "stopped and saved at step 8" in second.finish(75)
    assert onward.load(victim.folder).step == 8

    for launched in [hosts.onward(n, 2, victim.folder, command="resume") for n in (0, 1)]:
        launched.finish()
    assert shared(victim) == calm_outcome(tmp_path_factory.mktemp("fsdp"), *options, "--nproc", "2")


@system
def test_lessons_of_the_second_machine_are_replayed_and_its_bug_ends_all(lab, victim, hosts):
    faults = {
        "forward 1 @2": "len(indices) > 1 and torch.empty(1 << 50)",
        "forward 6 @2!": "raise KeyError('always')",
    }
    first = hosts.victim(0, 2, faults=faults)
    second = hosts.victim(1, 2, "--nproc", "2", faults=faults)

    assert first.finish(1).count("Traceback") == 1
    assert "failed at step 6 after 3 tries: rank 2: KeyError: 'always'" in first.output
    assert "failed: rank 2: KeyError: 'always'" in second.finish(1)
    assert [decision["step"] for decision in events(victim.folder, "out_of_memory")] == [1]


@system
def test_an_unchanged_torchrun_script_is_restarted_on_all_machines(lab, hosts):
    script = """
        import os, pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1 and not pathlib.Path("once").exists():
            pathlib.Path("once").touch()
            os.abort()
        total = torch.tensor(int(os.environ["GROUP_RANK"]) + 1)
        dist.all_reduce(total)
        assert os.environ["MASTER_ADDR"] == "10.0.0.1"
        print(f"total {total.item()}")
    """
    first, second = (hosts.onward(n, 2, lab.write("plain.py", script)) for n in (0, 1))

    assert "total 3" in first.finish()
    assert "total 3" in second.finish()
    assert "rank 1: abort" in first.output


@system
def test_storage_that_is_not_shared_is_refused_and_waits_can_be_ended(lab, hosts):
    (private := lab.folder / "private").mkdir()
    words = ["--dir", private / "run", lab.write("train.py", "")]
    first, prefix = hosts.onward(0, 2, *words), hosts.prefix(1)
    # `ip netns exec` gives the command its own mounts, too.
    hosts.prefix = lambda n: [
        *prefix,
        "sh",
        "-c",
        'mount -t tmpfs tmpfs "$0" && exec "$@"',
        private,
    ]
    second = hosts.onward(1, 2, *words)
    del hosts.prefix
    assert "holds no run on machine 1" in second.finish(2)
    # It cannot prove the secret, so it has no say in machine 0's end.
    first.wait_for_output("turned away a connection from 10.0.0.2")
    first.process.send_signal(signal.SIGTERM)
    first.finish(75)

    first, second = (hosts.onward(number, 3, *words) for number in (0, 1))
    first.wait_for_output("waiting for 3 machines")
    second.wait_for_output("run folder")
    first.process.send_signal(signal.SIGINT)
    first.finish(130)
    second.finish(130)
