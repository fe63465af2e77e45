"""Unchanged scripts under the real `onward run`, against the same scripts under plain Python."""

import hashlib
import math
import re
import sys

import pytest
import torch

import onward
from onward.weights.keras_files import read_keras_file
from tests.adapters.test_transformers import SAVING
from tests.adapters.trials import lay_out
from tests.faults.harness import Lab, events, read_lines

pytestmark = pytest.mark.system

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1")


@pytest.fixture
def labs(tmp_path):
    made = []

    def make(script, options, kills=(), actions=None):
        folder = tmp_path / str(len(made))
        outcome = lay_out(folder, script, {**options, "actions": actions or {}}, kills)
        made.append(Lab(folder))
        return made[-1], outcome

    yield make
    for lab in made:
        lab.close()


def test_transformers_gets_the_whole_promise(labs):
    options = {"arguments": SAVING, "lora": True}
    calm, expected = labs("with_transformers.py", options)
    lab, found = labs("with_transformers.py", options, "all", {"step 5": "stop"})
    plain = calm.python("train.py")

    first = lab.onward("run", "train.py").finish(75)
    assert "stopped and saved at step 5" in first
    second = lab.onward("resume", "latest").finish()

    plain.finish()
    assert found.report == expected.report
    run = lab.folder / "runs/train/000"
    assert [entry["warm"] for entry in events(run, "attempt")].count(False) == 2  # the launches
    assert not re.search("not be exact|cold|ignores", first + second)
    rows = read_lines(run / "metrics.jsonl")
    assert [row["step"] for row in rows if "train/loss" in row] == list(range(6))
    assert len([row for row in rows if "val/loss" in row]) == 3
    assert "train/loss" in lab.onward("show", "latest").finish()
    weights = onward.load(run)["model"]
    assert [w.flatten()[:4].tolist() for w in weights.values()][:2] == found.report["values"][:2]


def test_lightning_survives_a_hang_and_the_kill_of_the_whole_job(labs):
    calm, expected = labs("with_lightning.py", {})
    actions = {"batch 3": "hang", "batch 8": "hang"}
    lab, found = labs(
        "with_lightning.py", {"counts_set_ups": True}, ["batch 2", "validation 5"], actions
    )
    plain = calm.python("train.py")

    job = lab.onward("run", "--hang-timeout", "10", "--save-every", "2steps", "train.py")
    job.wait_until((lab.folder / "seen-batch-8").exists)
    job.end()
    assert "hang in a step" in job.output
    assert (lab.folder / "set-ups").read_text().split() == ["one"]
    lab.onward("resume", "latest").finish()

    plain.finish()
    assert found.report == expected.report
    lab.onward("export", "latest", "-o", "model.pt").finish()
    assert "net.0.weight" in torch.load(lab.folder / "model.pt")


def test_lightning_on_three_ranks_ends_as_its_own_launcher_does(labs):
    options = {"samples": 18, "width": 600, "victim": "2"}
    options["arguments"] = {"devices": 3, "strategy": "ddp", "num_sanity_val_steps": 0}
    calm, expected = labs("with_lightning.py", options)
    lab, found = labs("with_lightning.py", options, ["batch 2", "batch 5"])

    calm.python("train.py", GLOO_SOCKET_IFNAME="lo").finish()
    lab.onward("run", "--save-every", "1steps", "train.py").finish()

    assert found.report == expected.report
    assert len(events(lab.folder / "runs/train/000", "failure")) == 2


def test_transformers_on_two_ranks_ends_as_under_torchrun(labs):
    options = {"samples": 20, "victim": "1", "arguments": {"ddp_backend": "gloo"}}
    calm, expected = labs("with_transformers.py", options)
    lab, found = labs("with_transformers.py", options, ["step 2", "step 5"])

    calm.launch(*TORCHRUN, "--nproc-per-node=2", "train.py", GLOO_SOCKET_IFNAME="lo").finish()
    lab.onward("run", "--nproc", "2", "--save-every", "1steps", "train.py").finish()

    assert found.report == expected.report
    assert len(events(lab.folder / "runs/train/000", "failure")) == 2


def test_check_proves_a_script_that_sets_no_seed(labs):
    options = {"seeded": False, "samples": 80, "arguments": {"max_epochs": 50}}
    lab, _ = labs("with_lightning.py", options)

    output = lab.onward("check", "train.py").finish()

    assert "Resumable: kills leave no trace" in output
    assert "before epoch 1" in output


def test_a_step_that_spoils_the_weights_is_left_out(labs):
    lab, found = labs("with_lightning.py", {"poison": 3})

    output = lab.onward("run", "--save-every", "1steps", "train.py").finish()

    assert len(events(lab.folder / "runs/train/000", "poisonous_step")) == 2, output
    assert found.report["step"] == 8
    assert math.isfinite(found.report["metrics"]["val_loss"])


def test_keras_restarts_warm_and_its_weights_can_be_exported(labs):
    calm, expected = labs("with_keras.py", {})
    lab, found = labs("with_keras.py", {}, ["batch 6"])

    calm.python("train.py").finish()
    output = lab.onward("run", "train.py").finish()

    assert found.report == expected.report
    run = lab.folder / "runs/train/000"
    assert [entry["warm"] for entry in events(run, "attempt")] == [False, True], output
    rows = read_lines(run / "metrics.jsonl")
    assert [row["step"] for row in rows if "train/loss" in row] == list(range(8))
    assert [row["step"] for row in rows if "val/mae" in row] == [3, 7]
    lab.onward("export", "latest", "-o", "model.weights.h5").finish()
    weights = read_keras_file(lab.folder / "model.weights.h5")
    assert weights.keys() == onward.load(run)["model"].keys()
    exported = b"".join(weight.numpy().tobytes() for weight in weights.values())
    assert hashlib.sha256(exported).hexdigest() == expected.report["weights"]


def test_accelerate_on_three_ranks_ends_as_under_torchrun(labs):
    options = {"samples": 28, "width": 600, "victim": "1"}
    calm, expected = labs("with_accelerate.py", options)
    options["settings"] = {"save_every": "1steps"}
    lab, found = labs("with_accelerate.py", options, ["batch 4", "batch 9"])

    calm.launch(*TORCHRUN, "--nproc-per-node=3", "train.py", GLOO_SOCKET_IFNAME="lo").finish()
    lab.onward("run", "--nproc", "3", "train.py").finish()

    assert found.report == expected.report
    assert len(events(lab.folder / "run", "failure")) == 2
