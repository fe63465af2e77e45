"""Trains beside a large state, and reports its step times while a checkpoint of that is uploaded.

With no mirror it reports those of as many seconds, from the same moment on.
"""

import json
import os
import sys
import time

import torch

import onward

ROUNDS = 3
mebibytes, seconds = int(sys.argv[1]), float(sys.argv[2])
os.sched_setaffinity(0, {int(sys.argv[3])})

run = onward.start(keep=1, save_every="1h", tensorboard=False)
state = torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(mebibytes // 4))
model = run.prepare(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
run.track(state=state.requires_grad_(False), model=model, optimizer=optimizer)
batch = torch.rand(128, 512)


def has(event, step):
    lines = (run.dir / "journal.jsonl").read_text().splitlines(keepends=True)
    entries = (json.loads(line) for line in lines if line.endswith("\n"))
    return any(each["event"] == event and each["step"] == step for each in entries)


def train():
    run.update(optimizer, lambda batch: model(batch).square().mean(), batch)


steps = iter(run.steps(1 << 30))
for _ in range(ROUNDS + 1):
    next(steps)
    run.save()
    saved = run.step + 1
    while not has("checkpoint", saved):
        next(steps)
        train()
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds if seconds else not has("mirrored", saved):
        for _ in range(10):
            next(steps)
            train()
        count += 10
    took = time.perf_counter() - began
    print(json.dumps({"step": took / count, "seconds": took}), flush=True)
