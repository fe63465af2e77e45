"""Trains a small network in a loop of its own with Accelerate, as `options.json` says."""

import random

import hooks
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from hooks import OPTIONS
from torch import nn
from torch.utils.data import DataLoader

set_seed(5)
size = OPTIONS.get("samples", 10)
x, y = torch.randn(size, 4), torch.randn(size, 1)
epochs, attach = range, hooks.attach
if "settings" in OPTIONS:
    import onward

    run = onward.start(dir="run", tensorboard=False, **OPTIONS["settings"])
    epochs, attach, hooks.flush = run.epochs, run.attach, onward.worker.start.flush_current_run
config = DataLoaderConfiguration(**OPTIONS.get("config", {}))
given = {"cpu": "device" not in OPTIONS, "dataloader_config": config}
accelerator = attach(Accelerator(gradient_accumulation_steps=2, **given))


class Samples(torch.utils.data.Dataset):
    def __init__(self, log, count=size):
        self.log, self.count = log, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        hooks.note(self.log, index)
        noise = torch.rand(4) + random.random() if OPTIONS.get("augments") else 0
        return x[index] + noise, y[index]


class Stream(torch.utils.data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        for index in torch.randperm(size):
            yield x[index] * self.passes, y[index]


def loader():
    if OPTIONS.get("stream"):
        return DataLoader(Stream(), 2)
    return DataLoader(Samples("reads"), 2, shuffle=True, **OPTIONS.get("loader", {}))


width = OPTIONS.get("width", 8)
layers = [nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, width)]
model = nn.Sequential(*layers, nn.Linear(width, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
model, optimizer, train, val, other, scheduler = accelerator.prepare(
    model,
    optimizer,
    loader(),
    DataLoader(Samples("validation reads", 5), 2),
    DataLoader(Samples("other reads"), 2, shuffle=True),
    scheduler,
)


def endlessly(source):
    while True:
        yield from source


batches, seen, cycle = 0, [], endlessly(other)
for epoch in epochs(2):
    model.train()
    weight, total = 1 + random.random(), 0.0
    if OPTIONS.get("anew"):
        train = accelerator.prepare(loader())
    turns = zip(train, other, strict=False) if OPTIONS.get("zipped") else zip(train, strict=True)
    for number, parts in enumerate(turns):
        batches += 1
        hooks.event(f"batch {batches}")
        with accelerator.accumulate(model):
            inputs, targets = (torch.cat(each) for each in zip(*parts, strict=True))
            loss = (model(inputs) - targets).square().mean() * weight
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        total += loss.item()
        seen.append(
            [number, accelerator.sync_gradients, len(accelerator.gather_for_metrics(targets))]
        )
    for _ in range(OPTIONS.get("cycled", 0)):
        inputs, targets = next(cycle)
        batches += 1
        hooks.event(f"batch {batches}")
        accelerator.backward((model(inputs) - targets).square().mean())
        optimizer.optimizer.step()
        optimizer.optimizer.zero_grad()
    model.eval()
    outputs = []
    for inputs, _ in val:
        hooks.event(f"validation {epoch}")
        with torch.no_grad():
            outputs += accelerator.gather_for_metrics(model(inputs)).flatten().tolist()
    accelerator.log({"total": total})
    seen.append([total, outputs])
accelerator.end_training()
hooks.event("after")
hooks.report(model, seen=seen, rate=scheduler.get_last_lr(), draw=torch.rand(()).item())
