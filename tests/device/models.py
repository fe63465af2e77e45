"""Narrow models with the tensors of ResNet-50 and of GPT-2, and what a step of them costs."""

import copy
import types

import torch
import torch.nn.functional as F
from torch import nn


def resnet50():
    """Return a model of 161 weights and 159 buffers, its loss function, and a sample."""
    layers = [(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2)) for _ in range(53)]
    model = nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(8, 3))
    return model, F.cross_entropy, (torch.randn(2, 2, 2), torch.tensor(1))


def gpt2():
    """The same for 148 weights in bf16, and a mask for each of the twelve blocks."""
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4, bias=False))
    for _ in range(12):
        model.extend(nn.Linear(4, 4) if n % 3 else nn.LayerNorm(4) for n in range(6))
        model[-1].register_buffer("mask", torch.ones(4, 4, dtype=torch.bool))
    model.append(nn.LayerNorm(4))
    loss = lambda logits, y: F.cross_entropy(logits.float(), y)  # noqa: E731
    return model.bfloat16(), loss, (torch.tensor(1), torch.tensor(2))


def step_counts(run, workload, fused, steps=5):
    """Count a whole turn of the loop on Onward and of a bare one, each with two metrics.

    Onward's is the turn with the fewest launches, and so one with no snapshot.
    """
    model, loss_of, sample = workload()
    bare = copy.deepcopy(model).to(run.device)
    model = run.prepare(model)
    ours, theirs = (torch.optim.AdamW(m.parameters(), fused=fused) for m in (model, bare))
    run.track(model=model, optimizer=ours)

    def loss_fn(batch, model=model):
        logits = model(batch[0])
        return loss_of(logits, batch[1]), {"top": logits.max(), "ones": (batch[1] == 1).sum()}

    loader, turns = run.loader([sample] * 2 * steps, 2), []
    for _ in run.epochs(1):
        batches = iter(loader)
        for _ in range(steps):
            with torch.sim.counting() as counts:
                run.update(ours, loss_fn, next(batches), clip=1.0)
            turns.append(vars(counts))
        batches.close()
    for _ in range(2):
        with torch.sim.counting() as counts:
            batch = [torch.stack([x, x]).to(run.device, non_blocking=True) for x in sample]
            theirs.zero_grad()
            loss_fn(batch, bare)[0].backward()
            nn.utils.clip_grad_norm_(bare.parameters(), 1.0)
            theirs.step()
    return types.SimpleNamespace(**min(turns[1:], key=lambda turn: turn["launches"])), counts
