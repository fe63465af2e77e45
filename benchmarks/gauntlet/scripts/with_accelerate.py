"""Accelerate, which saves random state and shrinks a batch that does not fit.

`save_state` writes in place, so the script adds an atomic rename.
"""

from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import find_executable_batch_size, set_seed
from torch.utils.data import DataLoader

from benchmarks.gauntlet.course import DISK, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.scripts.torchrun import BATCH_SIZE_PER_RANK, join, watched
from benchmarks.gauntlet.workload import Images, network, optimizer_for

join()
loading = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
accelerator = Accelerator(cpu=True, dataloader_config=loading)


@find_executable_batch_size(starting_batch_size=BATCH_SIZE_PER_RANK)
def train(batch_size: int) -> None:
    accelerator.free_memory()
    set_seed(0, device_specific=True)
    model = network(WIDTH)
    optimizer = optimizer_for(model)
    loader = DataLoader(Images(SAMPLES), batch_size, shuffle=True, num_workers=LOADER_WORKERS)
    probe = Probe(model, optimizer)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if saved := sorted(DISK.glob("epoch-*")):
        accelerator.load_state(saved[-1], map_location="cpu")

    for epoch in range(len(saved), EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            with watched():
                optimizer.zero_grad()
                if (loss := probe.loss(model, batch, epoch)).isfinite():
                    accelerator.backward(loss)
                    optimizer.step()
        accelerator.save_state(DISK / "draft")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            (DISK / "draft").rename(DISK / f"epoch-{epoch}")
        accelerator.wait_for_everyone()
    probe.finish()


train()
