"""Meets each kind of bad step, but only with $FAULTS. Without it, the journal alone has them."""

import os

import torch
from task import Samples, loss_of, prepare
from work import did_step

import onward

run = onward.start()


def strikes(*steps):
    return "FAULTS" in os.environ and run.step in steps


class Flaky(Samples):
    def __getitem__(self, index):
        if strikes(7) and index % 3 == 0:
            raise ValueError("an unreadable sample")
        return super().__getitem__(index)


def loss(model, batch):
    # The first limit is in both checkpoints, and the second only in the later one.
    if (strikes(1) and len(batch[0]) > 8) or (strikes(6) and len(batch[0]) > 4):
        raise MemoryError
    return loss_of(model, batch) * (torch.nan if strikes(7) else 1)


model, update = prepare(run)
train = run.loader(Flaky(80), batch_size=16, shuffle=True)

for _ in run.epochs(3):
    for batch in train:
        update(batch, loss)
        if strikes(5):
            model[0].weight.data.fill_(torch.nan)
        did_step(run.step, batch[0])
