"""A script whose result depends on every kind of random draw. It has to run under Onward 0.1 too.

Each rank notes the code that ran each of its steps, and at the end the bytes of all its state.
"""

import json
import os
import random
import signal

import numpy
import torch
from torch import nn

import onward

run = onward.start(device="cpu")
if seed := run.config.get("own_seed"):
    torch.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def noise():
    return torch.randn(()).item() + numpy.random.randn() + random.gauss(0, 1)


class Samples:
    def __init__(self, count):
        self.count = count
        self.generator = numpy.random.default_rng(0)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.sin(torch.arange(1, 5) * index) + (noise() + self.generator.random()) / 10
        return x, index % 3


model = run.prepare(
    nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.7)
workers = run.config.get("workers", 0)
train = run.loader(Samples(40), batch_size=8, shuffle=True, num_workers=workers)
val = run.loader(Samples(7), batch_size=4, training=False, name="val")
run.track(model=model, optimizer=optimizer, scheduler=scheduler)
run.state["draws"] = {}


def loss_fn(batch):
    x, y = batch
    return nn.functional.cross_entropy(model(x + noise() / 10), y)


def draw(place):
    run.state["draws"][place] = noise().hex()


for epoch in run.epochs(3):
    draw(f"top of epoch {epoch}")
    for batch in train:
        draw(f"before update {run.step}")
        run.update(optimizer, loss_fn, batch)
        draw(f"after update {run.step}")
        scheduler.step()
        with (run.dir / f"code-{run.rank}.txt").open("a") as file:
            print(run.step, onward.__file__, file=file)
        if str(run.step + 1) == os.environ.get("STOP_AT"):
            signal.raise_signal(signal.SIGTERM)
    draw(f"after pass {epoch}")
    run.evaluate(loss_fn, val)
    draw(f"bottom of epoch {epoch}")
draw("after the loop")

tensors = dict(model.state_dict())
for number, state in optimizer.state_dict()["state"].items():
    tensors |= {f"optimizer {number} {name}": tensor for name, tensor in state.items()}
bits = {name: tensor.numpy().tobytes().hex() for name, tensor in tensors.items()}
(run.dir / f"bits-{run.rank}.json").write_text(json.dumps(bits | run.state["draws"]))
