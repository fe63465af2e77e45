"""The trainer and the pipeline, with real processes."""

import json
from pathlib import Path

import numpy as np

import onward
from tests.faults.harness import events, read_lines

EXAMPLE = Path(__file__).parents[2] / "examples" / "pointcloud"

SCRIPT = """
    import os, pathlib, signal
    import torch
    import onward

    def once(name):
        mark = pathlib.Path(name)
        return bool(os.environ.get("FAULTS")) and not mark.exists() and not mark.touch()

    class Actor(onward.Actor):
        def __call__(self, batch):
            if batch["epoch"] == 2 and not self.net.training and once("in validation"):
                os.kill(os.getpid(), signal.SIGKILL)
            if run.step in (1, 6, 12) and once(f"step {run.step}"):
                os.kill(os.getpid(), signal.SIGKILL)
            if run.step == 14 and once("ctrl-c"):
                os.kill(os.getpid(), signal.SIGINT)
            if run.step == 17 and once("ctrl-c as an error"):
                os.kill(os.getpid(), signal.SIGINT)
                raise RuntimeError("a child was interrupted")
            loss = self.net(batch["x"]).square().mean()
            return loss, {"noise": torch.rand(())}

    run = onward.start(dir="run", device="cpu", save_every="3steps")
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    data = [{"x": x} for x in torch.randn(14, 3)]
    loaders = [run.loader(data, 4, shuffle=True), run.loader(data, 7, training=False)]
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    options = {"monitor": "min val_noise", "checkpoint_interval": 2}
    onward.Trainer(Actor(net), loaders, optimizer, scheduler, **options).train(5)
"""


def outcome(folder, *names):
    def state(name):
        loaded = onward.load(folder, name=name)
        weights = {key: value.tolist() for key, value in loaded["net"].items()}
        return loaded.step, weights, repr(loaded["stats"])

    return [state(name) for name in (None, *names)], read_lines(folder / "metrics.jsonl")


def test_kills_and_ctrl_c_leave_the_same_weights_and_history(lab, start):
    script = lab.write("train.py", SCRIPT)
    exec(script.read_text().replace('dir="run"', 'dir="calm"'), {})
    expected = outcome(lab.folder / "calm", "best", "epoch-0002", "epoch-0004")

    lab.onward("run", script, FAULTS="1").finish(130)
    assert len(events(lab.folder / "run", "failure")) == 4
    assert "attempt 2" not in lab.python(script, FAULTS="1").finish(1)
    exec(script.read_text(), {})
    assert outcome(lab.folder / "run", "best", "epoch-0002", "epoch-0004") == expected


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
