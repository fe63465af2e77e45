"""Saves so many MiB in so many tensors again and again, and reports the times as JSON."""

import json
import sys
import time

import torch

import onward

WARM_UP, SAMPLES = 2, 6  # The first saves touch the two slots.
mebibytes, tensors = map(int, sys.argv[1:])
run = onward.start(keep=1)
weights = (torch.ones((mebibytes << 18) // tensors) for _ in range(tensors))
run.track(model=run.prepare(torch.nn.ParameterList(weights)))
times, asked = [], 0.0
for step in run.steps(1 + WARM_UP + SAMPLES):
    while step and not (run.dir / f"checkpoints/step-{step:09}").exists():
        time.sleep(0.002)
    times.append(time.perf_counter() - asked)
    time.sleep(0.5)  # for the pruning of the checkpoint before
    run.save()
    asked = time.perf_counter()
print(json.dumps({"durable": times[-SAMPLES:]}))
