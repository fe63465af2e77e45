"""The script of the stored run. Like the run, it never changes.

It draws only uniform numbers, which are the same on every kind of processor.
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


class Samples:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 5:
            raise ValueError("an unreadable sample")
        return index, torch.sin(torch.arange(1, 4) * index) + torch.rand(3) / 10


model = run.prepare(
    nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=run.config["lr"])
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.8)
generator = numpy.random.default_rng(1)
train = run.loader(Samples(), batch_size=6, shuffle=True)
run.track(model=model, optimizer=optimizer, scheduler=scheduler, generator=generator)
run.state.update(order=[], kinds={1: (None, b"\xff", {"a"}), "array": numpy.arange(3)})


def loss_fn(batch):
    indices, x = batch
    noise = torch.rand(len(x)) + generator.random() + numpy.random.rand() + random.random()
    loss = (model(x).squeeze(1) - indices / 24 - noise / 4).square().mean()
    return loss * torch.nan if run.step == 2 else loss


for epoch in run.epochs(3):
    for batch in train:
        run.update(optimizer, loss_fn, batch)
        scheduler.step()
        run.state["order"].append(batch[0].tolist())
        if str(run.step + 1) == os.environ.get("STOP_AT"):
            signal.raise_signal(signal.SIGTERM)
    if epoch == 0:
        run.save("first")

assert run.state["kinds"][1] == (None, b"\xff", {"a"})
assert run.state["kinds"]["array"].tolist() == [0, 1, 2]
(run.dir / "order.json").write_text(json.dumps(run.state["order"]))
