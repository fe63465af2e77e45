"""Accelerate, which saves random state and the loader's, and shrinks a batch that does not fit.

`save_state` writes in place, so the script adds an atomic rename.
"""

from dataclasses import asdict, dataclass

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import find_executable_batch_size, set_seed
from torch.utils.data import DataLoader

from benchmarks.gauntlet.course import DISK, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.scripts.stateful import StatefulImages
from benchmarks.gauntlet.scripts.torchrun import BATCH_SIZE_PER_RANK, SAVE_EVERY, join, watched
from benchmarks.gauntlet.workload import network, optimizer_for


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    epoch_ended: bool = False

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


join()
loading = DataLoaderConfiguration(use_stateful_dataloader=True)
accelerator = Accelerator(cpu=True, dataloader_config=loading)
progress = Progress()
accelerator.register_for_checkpointing(progress)


def save() -> None:
    accelerator.save_state(DISK / "draft")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (DISK / "draft").rename(DISK / f"step-{progress.step:03}")
    accelerator.wait_for_everyone()


@find_executable_batch_size(starting_batch_size=BATCH_SIZE_PER_RANK)
def train(batch_size: int) -> None:
    accelerator.free_memory()
    set_seed(0, device_specific=True)
    model = network(WIDTH)
    optimizer = optimizer_for(model)
    # Without a generator of its own, a resumed loader would draw from the restored global one.
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(
        StatefulImages(SAMPLES),
        batch_size,
        shuffle=True,
        num_workers=LOADER_WORKERS,
        generator=generator,
    )
    probe = Probe(model, optimizer)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if saved := sorted(DISK.glob("step-*")):
        accelerator.load_state(saved[-1], map_location="cpu")
        if progress.epoch_ended:  # Passing over the finished epoch draws from the generator.
            iter(loader.base_dataloader)

    for epoch in range(progress.epoch + progress.epoch_ended, EPOCHS):
        generator.manual_seed(epoch)
        for batch in loader:
            with watched():
                optimizer.zero_grad()
                if (loss := probe.loss(model, batch, epoch)).isfinite():
                    accelerator.backward(loss)
                    optimizer.step()
            progress.step += 1
            progress.epoch, progress.epoch_ended = epoch, loader.end_of_dataloader
            if progress.step % SAVE_EVERY == 0 or progress.epoch_ended:
                save()
    probe.finish()


train()
