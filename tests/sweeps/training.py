"""One small training for the scripts of a sweep, with faults that a test places as files."""

import json
import os
import signal
from pathlib import Path

import torch
from torch import nn

import onward

HOME = Path(os.environ.get("SWEEP_HOME", ".")).absolute()  # Hydra leaves the working folder.
STEPS = 12


def fault(name, step):
    """Strike once if the file `KIND-NAME-STEP` is there, and log each step that is trained."""
    from onward.worker.start import flush_current_run

    for file in HOME.glob(f"*-{name}-{step}"):
        file.unlink()
        kind = file.name.partition("-")[0]
        if kind == "raise":
            raise OSError("a passing fault")
        if kind == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
            break
        flush_current_run()
        if kind == "all":
            os.kill(int((HOME / "supervisor").read_text()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    with (HOME / "steps").open("a") as log:
        log.write(f"{name} {step}\n")


def train(name, lr, after_epoch=lambda epoch, loss: None, **settings):
    """Train for three epochs as a run of its own, and return the lowest loss of an epoch."""
    run = onward.start(device="cpu", save_every="1steps", tensorboard=False, **settings)
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
    model = run.prepare(nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr() if callable(lr) else lr)
    loader = run.loader(data, 4, shuffle=True)
    run.track(model=model, optimizer=optimizer)
    assert onward.start() is run
    best = float("inf")
    for epoch in run.epochs(3):
        total = 0.0
        for batch in loader:
            fault(name, run.step)
            total += run.update(
                optimizer, lambda b: (model(b[0]) - b[1]).square().mean(), batch
            ).loss
        best = min(best, total)
        after_epoch(epoch, total)
    return best


def report(values):
    (HOME / "report.json").write_text(json.dumps(values))
