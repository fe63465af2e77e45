"""Ignite's `DeterministicEngine`, which seeds each epoch, with its atomic `DiskSaver`."""

import torch
from ignite.engine import DeterministicEngine, Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from ignite.utils import manual_seed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.gauntlet.course import DISK, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.scripts.torchrun import (
    BATCH_SIZE_PER_RANK,
    RANK,
    RANKS,
    SAVE_EVERY,
    join,
    watched,
)
from benchmarks.gauntlet.workload import Images, network, optimizer_for

join()
manual_seed(RANK)
model = network(WIDTH)
optimizer = optimizer_for(model)
data = Images(SAMPLES)
sampler = DistributedSampler(data, RANKS, RANK)
loader = DataLoader(data, BATCH_SIZE_PER_RANK, sampler=sampler, num_workers=LOADER_WORKERS)
probe = Probe(model, optimizer)
replica = DistributedDataParallel(model) if RANKS > 1 else model


def step(engine: Engine, batch: list[torch.Tensor]) -> None:
    with watched():
        optimizer.zero_grad()
        if (loss := probe.loss(replica, batch, engine.state.epoch - 1)).isfinite():
            loss.backward()
            optimizer.step()


trainer = DeterministicEngine(step)
state = {"model": model, "optimizer": optimizer, "trainer": trainer}
saver = Checkpoint(
    state,
    DiskSaver(DISK, require_empty=False),
    n_saved=None,
    global_step_transform=lambda *_: trainer.state.iteration,
)
trainer.add_event_handler(Events.ITERATION_COMPLETED(every=SAVE_EVERY), saver)
trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
if saved := sorted(DISK.glob("checkpoint_*.pt"), key=lambda path: int(path.stem.split("_")[1])):
    Checkpoint.load_objects(state, torch.load(saved[-1], weights_only=False))
trainer.run(loader, max_epochs=EPOCHS)
probe.finish()
