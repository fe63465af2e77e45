"""The trainer, with real processes."""

import pytest

import onward
from tests.faults.harness import events, read_lines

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


@pytest.mark.slow
def test_kills_and_ctrl_c_leave_the_same_weights_and_history(lab, start):
    script = lab.write("train.py", SCRIPT)
    exec(script.read_text().replace('dir="run"', 'dir="calm"'), {})
    expected = outcome(lab.folder / "calm", "best", "epoch-0002", "epoch-0004")

    lab.onward("run", script, FAULTS="1").finish(130)
    assert len(events(lab.folder / "run", "failure")) == 4
    assert "attempt 2" not in lab.python(script, FAULTS="1").finish(1)
    exec(script.read_text(), {})
    assert outcome(lab.folder / "run", "best", "epoch-0002", "epoch-0004") == expected
