import pytest
import torch
from torch import nn

import onward
from tests.faults.harness import events

SCRIPT = """
    import copy, os, signal, torch, onward
    run = onward.start()
    os.chdir("/")
    model = run.prepare(torch.nn.Linear(2, 1))
    teacher = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(6):
        mark = run.dir / f"killed-{step}"
        if step in run.config.get("kills", ()) and not mark.exists():
            mark.touch()
            (run.dir.parent / "source.pt").write_text("no longer the weights")
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.randn(4, 2)
        run.update(optimizer, lambda x: (model(x) - 2 * teacher(x).detach()).square().mean(), x)
"""


@pytest.mark.slow
def test_kills_before_and_after_the_first_snapshot_with_the_source_spoilt(lab):
    lab.write("train.py", SCRIPT)
    torch.save(nn.Linear(2, 1).state_dict(), lab.folder / "source.pt")
    options = ["run", "--weights", "source.pt", "--save-every", "1step", "--device", "cpu"]
    lab.onward(*options, "--dir", "whole", "train.py").finish()
    output = lab.onward(*options, "--dir", "killed", "--set", "+kills=[0,4]", "train.py").finish()
    assert "begins with the weights of" in output
    assert len(events(lab.folder / "killed", "attempt")) == 3
    whole, killed = (onward.load(lab.folder / name)["model"] for name in ("whole", "killed"))
    torch.testing.assert_close(killed, whole, rtol=0, atol=0)
