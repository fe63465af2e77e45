"""One workload, as a plain PyTorch loop and on Onward. It reports its steps as JSON lines."""

import argparse
import hashlib
import itertools
import json
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("loop", choices=["plain", "onward"])
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--save-every", type=int, default=0, help="steps; for the plain loop")
parser.add_argument("--report-every", type=int, default=1)
args = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class BySample(TensorDataset):
    """Is read sample by sample on both sides, as Onward gathers only from the very class."""


def build():
    data = BySample(torch.randn(1 << 17, 32), torch.randint(10, (1 << 17,)))
    layers = [nn.Linear(32, args.width), nn.BatchNorm1d(args.width), nn.ReLU(), nn.Dropout(0.1)]
    layers += [nn.Linear(args.width, args.width), nn.ReLU(), nn.Linear(args.width, 10)]
    return data, nn.Sequential(*layers)


def report(step, **more):
    if (step == 1 or step % args.report_every == 0) and rank == ranks - 1:
        facts = {"step": step, "pid": os.getpid(), "time": time.monotonic(), **more}
        print(json.dumps(facts), flush=True)


def on_onward():
    import onward

    run = onward.start()
    data, model = build()
    model = run.prepare(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters())
    train = run.loader(data, args.batch, shuffle=True, num_workers=args.workers)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(steps=args.steps):
        for batch in train:
            run.update(optimizer, lambda b: F.cross_entropy(model(b[0]), b[1]), batch)
            report(run.step + 1)
    weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    report(run.step, weights=hashlib.sha256(weights).hexdigest())


def plain():
    data, model = build()
    sampler = None
    if ranks > 1:
        dist.init_process_group("gloo")
        quickest = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
        model = nn.parallel.DistributedDataParallel(model, **quickest)
        sampler = DistributedSampler(data)
    optimizer, done = torch.optim.AdamW(model.parameters()), 0
    if os.path.exists("last.pt"):
        weights, moments, done = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    train = DataLoader(data, args.batch // ranks, ranks == 1, sampler, num_workers=args.workers)
    batches = itertools.chain.from_iterable(itertools.repeat(train))
    for step, (x, y) in zip(range(done + 1, args.steps + 1), batches, strict=False):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        report(step)
        if args.save_every and step % args.save_every == 0 and rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "next.pt")
            os.replace("next.pt", "last.pt")


on_onward() if args.loop == "onward" else plain()
