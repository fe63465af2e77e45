"""The point cloud example, with real processes. This process never imports TensorFlow."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.faults.harness import events
from tests.faults.test_trainer import outcome

EXAMPLE = Path(__file__).parents[3] / "examples" / "pointcloud"

KILLER = """
    import os, pathlib, signal
    from torch.optim.optimizer import register_optimizer_step_post_hook
    import onward

    def strike(*_):
        step = onward.start().step
        number = {3: signal.SIGKILL, 7: signal.SIGTERM}.get(step)
        if number and not (mark := pathlib.Path(f"struck {step}")).exists():
            mark.touch()
            os.kill(os.getpid(), number)

    register_optimizer_step_post_hook(strike)
"""


@pytest.mark.slow
def test_the_example_is_killed_stopped_resumed_and_tested(lab, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from ply import read_scan, write_scan
    from split_scan import main as split_scan

    random = np.random.default_rng(0)
    points = random.uniform(0, [24, 24, 0], (900, 3))
    labels = (points[:, 0] > 12).astype(int)
    points[:, 2] += labels * random.normal(0, 2, 900)  # flat ground, and rough vegetation
    write_scan(lab.folder / "scan.ply", points + 600_000, labels)
    split_scan(lab.folder / "scan.ply", lab.folder / "scans")
    lab.write("killer.py", KILLER)
    words = ["pipeline", "torch", "-c", EXAMPLE / "pointnet.yml", "--dataset_path", "scans"]
    words += ["--device", "cpu", "--dataset.steps_per_epoch_train", "20", "--model.width", "16"]
    words += ["--pipeline.optimizer.lr", "0.02"]

    lab.onward(*words, "--max_epochs", "6", "--dir", "calm").finish()
    lab.onward(*words, "--max_epochs", "3", "--import", "killer").finish(75)
    lab.onward("resume", "--set", "pipeline.max_epoch=6").finish()
    folder = lab.folder / "runs" / "LocalPointNet_PlyScans_torch" / "000"
    assert len(events(folder, "failure")) == 1
    assert outcome(folder) == outcome(lab.folder / "calm")

    assert str(folder) in lab.onward(*words, "--split", "test").finish()
    tested = folder.with_name("001_test")
    predicted = np.load(tested / "predictions" / "scan.npy")
    _, held_out = read_scan(lab.folder / "scans" / "test" / "scan.ply")
    accuracy = (predicted == held_out)[held_out >= 0].mean()
    assert abs(json.loads((tested / "scores.json").read_text())["accuracy"] - accuracy) < 1e-5
    assert accuracy > 0.75


@pytest.mark.system
def test_a_keras_pipeline_trains_and_tests(lab, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from ply import read_scan, write_scan
    from split_scan import main as split_scan

    random = np.random.default_rng(0)
    points = random.uniform(0, [24, 24, 0], (900, 3))
    labels = (points[:, 0] > 12).astype(int)
    points[:, 2] += labels * random.normal(0, 2, 900)  # flat ground, and rough vegetation
    write_scan(lab.folder / "scan.ply", points, labels)
    split_scan(lab.folder / "scan.ply", lab.folder / "scans")
    words = ["pipeline", "tf", "-c", EXAMPLE / "pointnet_tf.yml", "--dataset_path", "scans"]
    words += ["--device", "cpu", "--dataset.steps_per_epoch_train", "20", "--model.width", "16"]

    lab.onward(*words, "--pipeline.optimizer.lr", "0.02", "--max_epochs", "6").finish()
    lab.onward(*words, "--split", "test").finish()
    tested = lab.folder / "runs" / "LocalPointNet_PlyScans_tf" / "001_test"
    predicted = np.load(tested / "predictions" / "scan.npy")
    _, held_out = read_scan(lab.folder / "scans" / "test" / "scan.ply")
    accuracy = (predicted == held_out)[held_out >= 0].mean()
    assert abs(json.loads((tested / "scores.json").read_text())["accuracy"] - accuracy) < 1e-5
    assert accuracy > 0.75


@pytest.mark.slow
def test_the_cases_that_need_tensorflow_in_their_process(lab):
    cases = Path(__file__).with_name("keras_cases.py")
    lab.python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=cases", cases).finish()
