"""A plain loop that saves by an atomic rename, and seeds each epoch so that it resumes exactly."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.gauntlet.course import DISK, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.scripts.torchrun import BATCH_SIZE_PER_RANK, RANK, RANKS, join, watched
from benchmarks.gauntlet.workload import Images, network, optimizer_for

join()
torch.manual_seed(0)
model = network(WIDTH)
optimizer = optimizer_for(model)
data = Images(SAMPLES)
sampler = DistributedSampler(data, RANKS, RANK)
loader = DataLoader(data, BATCH_SIZE_PER_RANK, sampler=sampler, num_workers=LOADER_WORKERS)
probe = Probe(model, optimizer)

if saved := sorted(DISK.glob("epoch-*.pt")):
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
replica = DistributedDataParallel(model) if RANKS > 1 else model

for epoch in range(len(saved), EPOCHS):
    sampler.set_epoch(epoch)
    torch.manual_seed(epoch * RANKS + RANK)
    for batch in loader:
        with watched():
            optimizer.zero_grad()
            if (loss := probe.loss(replica, batch, epoch)).isfinite():
                loss.backward()
                optimizer.step()
    if RANK == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, DISK / "draft")
        (DISK / "draft").replace(DISK / f"epoch-{epoch}.pt")
probe.finish()
