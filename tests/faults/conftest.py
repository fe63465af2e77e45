import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.device import default_device
from tests.faults.harness import Lab, wait_for
from tests.loop.workload import outcome

VICTIM = Path(__file__).with_name("victim.py")


class Victim:
    """Launches of `victim.py` on one run folder."""

    def __init__(self, lab, name="run"):
        self.lab, self.folder = lab, lab.folder / name

    def run(self, *options, faults=None, **config):
        settings = [word for key, value in config.items() for word in ("--set", f"+{key}={value}")]
        words = ["--dir", self.folder, "--device", default_device(), *options, *settings, VICTIM]
        return self.lab.onward("run", *words, FAULTS=json.dumps(faults or {}))

    def plain(self, faults=None):
        """Under plain `python`."""
        self.lab.write("config.yml", f"onward: {{dir: '{self.folder}', device: cpu}}")
        return self.lab.python(VICTIM, FAULTS=json.dumps(faults or {}))

    def outcome(self):
        return outcome(self.folder)


@pytest.fixture
def victim(lab):
    return Victim(lab)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The outcome of `victim.py` with no fault, and with no supervisor."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("undisturbed"))) as lab:
        calm = Victim(lab)
        calm.plain().finish()
        return calm.outcome()


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 2 MiB, at `run`."""
    (folder := tmp_path / "run").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def control_group():
    """A real memory control group of 1.5 GiB below this process's own."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    kind, own = next(((k, n) for _, k, n in lines if k == "memory"), ("", lines[-1][2]))
    group = Path("/sys/fs/cgroup", kind, own.lstrip("/"), f"onward-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("making a control group needs root")
    try:
        limit = group / ("memory.limit_in_bytes" if kind else "memory.max")
        if not limit.exists():
            pytest.skip("this control group does not hand its memory controller down")
        limit.write_text(str(3 << 29))
        yield group
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
