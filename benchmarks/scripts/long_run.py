"""Takes empty steps over a shuffled data set, logging each, and reports times as JSON."""

import json
import sys
import time

import psutil
import torch

import onward

samples, steps = int(sys.argv[1]), int(sys.argv[2])
run = onward.start()
began = time.perf_counter()
supervisor = next(p for p in psutil.Process().parents() if p.cmdline()[2:4] == ["onward", "run"])
run.track(model=torch.nn.Linear(8, 8))
train = run.loader(range(samples), 1, shuffle=True, collate_fn=tuple)
first = None
for _ in run.epochs(steps=steps):
    for _ in train:
        first = first or time.perf_counter()
        run.log(value=1.0)
seconds, memory = time.perf_counter() - first, supervisor.memory_info().rss
print(json.dumps({"entry": first - began, "seconds": seconds, "supervisor": memory}))
