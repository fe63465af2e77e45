"""A run that Onward 0.1 stopped in mid-epoch. Every later release must open and resume it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import onward
from onward.cli.main import onward as commands
from tests.faults.harness import events, read_lines

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def run(tmp_path):
    """A copy, as if it had been made in this test's folder."""
    shutil.copy(STORED / "run/source/launch-001/files/train.py", tmp_path)
    record = shutil.copytree(STORED / "run", tmp_path / "run") / "run.json"
    record.write_text(record.read_text().replace('"/project"', json.dumps(str(tmp_path))))
    return record.parent


def ask(command, run):
    words = [command, str(run), "--json"]
    return json.loads(CliRunner().invoke(commands, words, catch_exceptions=False).stdout)


def test_it_loads(run):
    state = onward.load(run)

    assert {name: tensor.tolist() for name, tensor in state["model"].items()} == EXPECTED["stopped"]
    assert state["optimizer"]["state"][0]["step"] == 5  # One of the six updates was skipped.
    assert state["scheduler"]["last_epoch"] == 6
    for first_epoch in ({"name": "first"}, {"epoch": 1}, {"step": 4}):
        assert onward.load(run, **first_epoch)["scheduler"]["last_epoch"] == 4


def test_it_verifies(run):
    found = ask("verify", run)

    assert found["sound"]
    assert len(found["checkpoints"]) == 3


def test_it_shows(run):
    story = ask("show", run)

    assert (story["state"], story["step"], story["warnings"]) == ("stopped", 6, [])
    assert story["config"]["lr"] == 0.05
    assert "train/loss" in story["metrics"]
    kinds = {incident["kind"] for incident in story["incidents"]}
    assert kinds == {"skipped update", "skipped sample", "stopped"}


def test_it_resumes_to_the_result_of_an_undisturbed_run(run, lab):
    lab.onward("resume", run).finish()

    assert json.loads((run / "order.json").read_text()) == EXPECTED["order"]
    weights = onward.load(run)["model"]
    assert weights.keys() == EXPECTED["finished"].keys()
    for name, values in EXPECTED["finished"].items():  # Other machines round differently.
        torch.testing.assert_close(weights[name], torch.tensor(values), rtol=1e-4, atol=1e-5)
    # It went on from where it stood, and did not get there by starting over.
    assert [entry["step"] for entry in events(run, "checkpoint")] == [4, 4, 6, 8, 12]
    rows = read_lines(run / "metrics.jsonl")
    assert len([row for row in rows if "train/loss" in row]) == 12
