"""Runs of every kind that Onward 0.1 stopped, and the checks that each has to pass.

`scripts/` has what was run, and `make.py` says how. `runs/<kind>/` has the project's folder as the
stop left it, with the run in `run/`, and `expected.json`, which is from an undisturbed run.

They stand for the runs that users have on disk. If a change fails a check, mend the change. The
checks use only the `onward` command and the package's public names.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import onward
from tests.faults.harness import events, read_lines

RUNS = Path(__file__).with_name("runs")
# What the stored files have in place of the folder that they were made in.
PLACEHOLDER = "/project"
# Where a launch keeps its copies of the project's code.
SOURCE = "run/source/launch-001/files"
# So that `python` in a stored command is this one.
ENVIRONMENT = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def slow(*kinds):
    """Parameters for `make test-system`."""
    return [pytest.param(kind, marks=pytest.mark.system) for kind in kinds]


def text_files(project):
    return [path for path in project.rglob("*") if path.suffix in (".json", ".jsonl", ".log")]


def work_in(project):
    """What the scripts say that they have done, such as each step with its samples, by rank."""
    return {path.name: path.read_text().splitlines() for path in sorted(project.glob("work-*"))}


def weights_in(run, key):
    return {name: tensor.tolist() for name, tensor in onward.load(run)[key].items()}


def metrics_in(run):
    rows = read_lines(run / "metrics.jsonl")
    return {f"{name} at {row['step']}": row[name] for row in rows for name in row if name != "step"}


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, list) else [value]


def close_to(expected):
    """Other processors round differently."""
    return pytest.approx(expected, rel=1e-4, abs=1e-5)


class StoredRun:
    """A copy of a stored run, as if it had been made in the lab's folder."""

    def __init__(self, kind, lab):
        self.lab, self.project, self.folder = lab, lab.folder, lab.folder / "run"
        shutil.copytree(RUNS / kind, self.project, dirs_exist_ok=True)
        shutil.copytree(RUNS / kind / SOURCE, self.project, dirs_exist_ok=True)
        self.expected = json.loads((self.project / "expected.json").read_text())
        for path in text_files(self.project):
            path.write_text(path.read_text().replace(PLACEHOLDER, str(self.project)))
        for name, time in self.expected["modified"].items():  # Git keeps no dates.
            os.utime(self.project / name, ns=(time, time))

    def ask(self, command):
        words = [sys.executable, "-m", "onward", command, self.folder, "--json"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def check_that_it_opens(self):
        expected, story = self.expected["stopped"], self.ask("show")
        assert (story["state"], story["warnings"]) == ("stopped", [])
        assert (story["step"], story["epoch"]) == (expected["step"], expected["epoch"])
        assert sorted({each["kind"] for each in story["incidents"]}) == expected["incidents"]
        if expected["checkpoints"]:
            found = self.ask("verify")
            assert found["sound"]
            assert sorted(each["name"] for each in found["checkpoints"]) == expected["checkpoints"]
        if key := self.expected["model"]:
            assert weights_in(self.folder, key) == expected["weights"]

    def resume(self):
        before = len(events(self.folder, "failure", "changed", "source_changed"))
        self.lab.onward("resume", self.folder, **ENVIRONMENT).finish()
        assert events(self.folder, "failure", "changed", "source_changed")[before:] == []

    def check_the_result(self):
        expected = self.expected["finished"]
        assert self.ask("show")["state"] == "finished"
        metrics = metrics_in(self.folder)
        for name, value in expected["metrics"].items():  # Null stands for NaN.
            assert metrics[name] == (None if value is None else close_to(value)), name
        if key := self.expected["model"]:
            weights = weights_in(self.folder, key)
            assert weights.keys() == expected["weights"].keys()
            for name, values in expected["weights"].items():
                assert flat(weights[name]) == close_to(flat(values)), name

    def check_that_it_goes_on(self):
        self.resume()
        # It did just what was left, in the right order, and did not get there by starting over.
        assert work_in(self.project) == self.expected["left"]
        self.check_the_result()
