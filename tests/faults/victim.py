"""A training script that meets the faults in $FAULTS at named points of its loop.

FAULTS is a JSON object from a point, such as "forward 3" or "*", to a Python statement. Each
runs once per run folder and point; with a trailing "!" on the point it runs every time.
"""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

import onward

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.loop.workload import Noisy, loss_of, network

FAULTS = json.loads(os.environ.get("FAULTS", "{}"))
exec(FAULTS.get("import", ""))

run = onward.start()
config = run.config
marks = run.dir.with_name(run.dir.name + "-marks")
marks.mkdir(exist_ok=True)
hoard = []


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def pause(name="go"):
    """Wait until the test creates a file of this name."""
    print(f"paused until {name}", flush=True)
    while not Path(name).exists():
        time.sleep(0.01)


def point(name):
    """With several ranks, a point such as "forward 3 @1" is on one of them."""
    for spelling in (name, f"{name} @{run.rank}"):
        exec(FAULTS.get(spelling + "!", ""), globals())
        if statement := FAULTS.get(spelling) or (spelling == name and FAULTS.get("*")):
            with contextlib.suppress(FileExistsError):
                (marks / spelling).touch(exist_ok=False)
                exec(statement, globals())


class Data(Noisy):
    def __getitem__(self, index):
        if "*" not in FAULTS:
            point(f"sample {index}")
        return super().__getitem__(index)


class Tripwire(torch.Tensor):
    """Is copied after the weights and before the optimizer: in the middle of a snapshot."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and isinstance(args[1], cls):
            point(f"snapshot {run.step}")
        return super().__torch_function__(function, types, args, kwargs)


model = run.prepare(network(config.get("width", 12)), compile=config.get("compile", False))
optimizer = torch.optim.AdamW(model.parameters(), lr=config.get("lr", 0.01))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
train = run.loader(
    Data(config.get("samples", 30)),
    batch_size=8,
    shuffle=True,
    num_workers=config.get("workers", 0),
)
val = run.loader(Noisy(7), batch_size=4, training=False, name="val")
tripwire = torch.zeros(config.get("ballast", 1)).as_subclass(Tripwire)
run.track(model=model, tripwire=tripwire, optimizer=optimizer, scheduler=scheduler)
plain_loss = loss_of(model)
spoil = {}


def loss_fn(batch):
    global indices
    indices = batch[2].tolist()
    spoil.clear()
    point(f"forward {run.step}" if model.training else f"validation {run.epoch} {indices[0]}")
    loss, metrics = plain_loss(batch)
    if model.training:
        run.state.setdefault("order", {})[run.step, indices[0]] = indices
        loss.register_hook(lambda gradient: point(f"backward {run.step}"))
    return loss * spoil.get("factor", 1), metrics


point("before")
for epoch in run.epochs(config.get("epochs", 3)):
    point(f"top {epoch}")
    for batch in train:
        if run.rank == 0:
            print(f"step {run.step}")
        run.update(optimizer, loss_fn, batch)
        point(f"updated {run.step}")
        scheduler.step()
    run.evaluate(loss_fn, val)
    point(f"bottom {epoch}")
point("after")
