"""Trains beside a large state, and reports its step times while a checkpoint of that is uploaded.

It pauses the server, and so the upload, for every other stretch of steps. Two launches differ by
more than the cost that is looked for; two stretches in a row do not. Given no server, it only
trains until its first checkpoint is written, or for one step if it goes on from one.
"""

import json
import math
import os
import signal
import sys
import time

import torch

import onward
from onward.worker.run import core_of

STRETCH, SETTLING = 0.1, 0.02  # seconds
mebibytes, core, server = map(int, sys.argv[1:])
os.sched_setaffinity(0, {core})

run = onward.start(keep=1, save_every="1h", tensorboard=False)
state = torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(mebibytes // 4))
model = run.prepare(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
run.track(state=state.requires_grad_(False), model=model, optimizer=optimizer)
batch = torch.rand(128, 512)
steps = iter(run.steps(1 << 30))


def has(event):
    lines = (run.dir / "journal.jsonl").read_text().splitlines(keepends=True)
    entries = (json.loads(line) for line in lines if line.endswith("\n"))
    return any(each["event"] == event and each["step"] for each in entries)


def train(seconds):
    """Returns the mean time of a step."""
    began, count = time.perf_counter(), 0
    while (took := time.perf_counter() - began) < seconds:
        next(steps)
        run.update(optimizer, lambda batch: model(batch).square().mean(), batch)
        count += 1
    return took / count


train(STRETCH)
if not has("checkpoint"):
    run.save()
while not has("checkpoint"):
    train(STRETCH)
times = {"paused": [], "uploading": []}
if server:
    # A snapshot takes as long as ten stretches, and would fall into either kind by chance.
    core_of(run).snapshots._snapshot_at = math.inf
    train(0.5)  # The mirror looks for a new checkpoint that often.
    while not has("mirrored"):
        for kind, number in (("paused", signal.SIGSTOP), ("uploading", signal.SIGCONT)):
            os.kill(server, number)
            train(SETTLING)
            times[kind].append(train(STRETCH))
print(json.dumps(times), flush=True)
time.sleep(600)  # The benchmark ends it, and needs no last save.
