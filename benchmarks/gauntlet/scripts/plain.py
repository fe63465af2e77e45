"""A plain loop with torchdata's `StatefulDataLoader`. It saves by an atomic rename."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from benchmarks.gauntlet.course import DISK, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.scripts.stateful import StatefulImages
from benchmarks.gauntlet.scripts.torchrun import (
    BATCH_SIZE_PER_RANK,
    RANK,
    RANKS,
    SAVE_EVERY,
    gather,
    join,
    watched,
)
from benchmarks.gauntlet.workload import network, optimizer_for

join()
torch.manual_seed(0)
model = network(WIDTH)
optimizer = optimizer_for(model)
data = StatefulImages(SAMPLES)
sampler = StatefulDistributedSampler(data, RANKS, RANK)
loader = StatefulDataLoader(
    data,
    BATCH_SIZE_PER_RANK,
    sampler=sampler,
    num_workers=LOADER_WORKERS,
    generator=torch.Generator(),
)
probe = Probe(model, optimizer)

first_epoch = step = 0
if saved := sorted(DISK.glob("step-*.pt")):
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    loader.load_state_dict(state["loaders"][RANK])
    first_epoch, step = state["epoch"], state["step"]
replica = DistributedDataParallel(model) if RANKS > 1 else model


def save(epoch: int, step: int) -> None:
    state = {"epoch": epoch, "step": step, "loaders": gather(loader.state_dict())}
    if RANK == 0:
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, DISK / "draft")
        (DISK / "draft").replace(DISK / f"step-{step:03}.pt")


for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    loader.generator.manual_seed(epoch * RANKS + RANK)  # for the loader workers
    for batch in loader:
        torch.manual_seed(step * RANKS + RANK)
        with watched():
            optimizer.zero_grad()
            if (loss := probe.loss(replica, batch, epoch)).isfinite():
                loss.backward()
                optimizer.step()
        step += 1
        if step % SAVE_EVERY == 0:
            save(epoch, step)
probe.finish()
