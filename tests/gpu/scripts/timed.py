"""Trains in stretches, on Onward or in a bare loop, and prints each one's time as JSON.

A stretch begins once the file `go-N` exists, so that two processes can take turns on one device.
The first step of each process is reported too, which times a restart; and so is each snapshot.
"""

import json
import os
import time
from pathlib import Path

import torch
import waits
from models import Samples, build
from trial import DEVICE, OPTIONS, SIZE


def tell(**facts):
    line = json.dumps({**facts, "pid": os.getpid(), "time": time.monotonic()})
    os.write(1, f"{line}\n".encode())


if OPTIONS["onward"]:
    import onward
    from onward.protocol.store_api import StoreClient

    def publish_and_tell(*arguments, publish=StoreClient.publish):
        publish(*arguments)
        tell(snapshot=True)

    StoreClient.publish = publish_and_tell
    run = onward.start()

shape, is_conv = getattr(SIZE, OPTIONS["model"]), OPTIONS["model"] == "timed_conv"
synchronize = torch.get_device_module(DEVICE).synchronize
samples = Samples(shape, 1000 * shape.batch)
reading = {"shuffle": True, "num_workers": 2, "pin_memory": DEVICE != "cpu"}
model = build(shape, dropout=0.0)
model = model.to(memory_format=torch.channels_last) if is_conv else model.bfloat16()
model = run.prepare(model) if OPTIONS["onward"] else model.to(DEVICE)
if is_conv:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def before(step):
    turn, place = divmod(step, SIZE.stretch)
    if place == 0:
        while not Path(f"go-{turn}").exists():
            time.sleep(0.001)
        if turn == OPTIONS["counted_turn"]:
            waits.begin()
        tell(began=turn)


def after(step, is_first):
    turn, place = divmod(step, SIZE.stretch)
    if is_first:
        synchronize()
        tell(first=step)
    if place == SIZE.stretch - 1:
        count = waits.end() if turn == OPTIONS["counted_turn"] else None
        synchronize()
        tell(ended=turn, waits=count)


if OPTIONS["onward"]:
    train, last_process = run.loader(samples, shape.batch, **reading), None
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(1):
        for batch in train:
            before(run.step)
            run.update(optimizer, model, batch, clip=1.0)
            after(run.step, is_first=last_process != os.getpid())
            last_process = os.getpid()
else:
    for step, batch in enumerate(torch.utils.data.DataLoader(samples, shape.batch, **reading)):
        before(step)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_conv):
            loss = model([part.to(DEVICE, non_blocking=True) for part in batch])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        after(step, is_first=step == 0)
