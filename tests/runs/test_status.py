import os
import socket
import subprocess
import time

import pytest

from onward.runs.lock import RunLock
from onward.runs.status import read_status
from tests.report.folders import make_run


def state_of(folder, **fields):
    here = {"state": "running", "host": socket.gethostname(), "pid": os.getpid()}
    make_run(folder, **here | fields)
    return read_status(folder).state


@pytest.fixture
def gone():
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        yield process.pid


def test_on_this_host_the_process_decides(tmp_path, gone):
    assert state_of(tmp_path) == "running"
    assert state_of(tmp_path, pid=gone) == "dead"
    assert state_of(tmp_path, pid=gone, state="stopped") == "stopped"
    assert state_of(tmp_path, updated=1e9) == "dead"  # long before this process began
    assert not (tmp_path / ".lock").exists()


def test_on_another_host_the_last_word_decides(tmp_path):
    assert state_of(tmp_path, host="elsewhere") == "running"
    assert state_of(tmp_path, host="elsewhere", updated=time.time() - 600) == "dead"


@pytest.mark.skipif(not os.path.exists("/proc/locks"), reason="needs /proc/locks")
def test_a_launch_in_a_container_is_known_by_its_lock(tmp_path):
    lock = RunLock(make_run(tmp_path))
    assert state_of(tmp_path, pid=2**30) == "running"
    lock.release()
    assert state_of(tmp_path, pid=2**30) == "dead"


@pytest.mark.parametrize(
    "fields", [{"step": "7"}, {"best": [1]}, {"state": []}, {"seconds": {"a": None}}, {"pid": -1}]
)
def test_values_of_the_wrong_kind_are_damage(tmp_path, fields):
    assert state_of(tmp_path, **fields) == "damaged"
