"""Trains on point clouds of very unequal sizes in one of several ways, and reports as JSON."""

import bisect
import ctypes
import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS, BATCH = 2000, 8
way, room, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if way == "onward":
    import onward

    run = onward.start()
elif way != "find":  # The peers' best setting, M_MMAP_THRESHOLD. Without it, Accelerate gives up.
    ctypes.CDLL(None).mallopt(-3, 128 << 10)

SIZES = numpy.random.default_rng(0).lognormal(5, 1, STEPS * BATCH).clip(8, 1500).astype(int)
model = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
trained, errors = set(), 0


class Clouds(torch.utils.data.Dataset):
    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        return torch.randn(SIZES[index], 3), index


def collate(samples):
    return torch.cat([points for points, _ in samples]), [index for _, index in samples]


def loss_fn(batch):
    return model(batch[0]).square().mean(), {}, batch[1]


def step(batch):
    global errors
    optimizer.zero_grad()
    try:
        loss_fn(batch)[0].backward()
    except RuntimeError:
        errors += 1
        raise
    optimizer.step()
    trained.update(batch[1])


def fits(batch):
    try:
        step(batch)
    except RuntimeError:
        return False
    return True


def first(name, value):
    """Return the value that the first process gave, so that a restart gains nothing."""
    if not os.path.exists(name):
        Path(name).write_text(json.dumps(value))
    return json.loads(Path(name).read_text())


def limit(room):
    """Leave so many bytes above what the process has, which differs with its imports."""
    used = first("used", psutil.Process().memory_info().data)
    resource.setrlimit(resource.RLIMIT_DATA, (used + room, resource.RLIM_INFINITY))


def find_room():
    """The least room in which a batch at the 95th percentile fits, each try on a whole heap."""
    points = int(numpy.percentile(SIZES.reshape(-1, BATCH).sum(1), 95))

    def is_enough(room):
        if not os.fork():
            limit(room)
            os._exit(not fits((torch.randn(points, 3), [])))
        return os.wait()[1] == 0

    rooms = range(4 << 20, 64 << 20, 1 << 18)
    return rooms[bisect.bisect_left(rooms, True, key=is_enough)]


def on_onward():
    global errors
    train = run.loader(Clouds(), BATCH, collate_fn=collate, cost=lambda sample: len(sample[0]))
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(1):
        for batch in train:
            if room and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
                limit(room)
            trained.update(run.update(optimizer, loss_fn, batch, count=lambda b: len(b[0])).outputs)
    journal = (run.dir / "journal.jsonl").read_text()
    errors = journal.count('"out_of_memory"')
    return {"split": journal.count('"split"'), "restarts": journal.count('"failure"')}


def dropping():
    limit(room)
    for batch in DataLoader(Clouds(), BATCH, collate_fn=collate):
        fits(batch)


def shrinking():
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=BATCH)
    def train(batch_size):
        for batch in DataLoader(Clouds(), batch_size, collate_fn=collate):
            step(batch)
        return {"batch_size": batch_size}

    limit(room)
    return train()


step((torch.randn(8, 3), []))  # The first step takes memory for good.
began = first("began", time.monotonic())
ways = {"onward": on_onward, "dropping": dropping, "shrinking": shrinking}
more = {"room": find_room()} if way == "find" else ways[way]() or {}
rate = len(trained) / (time.monotonic() - began)
print(json.dumps({"lost": len(SIZES) - len(trained), "errors": errors, "rate": rate, **more}))
