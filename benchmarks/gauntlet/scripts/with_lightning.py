"""Lightning, with torchdata's `StatefulDataLoader` and a checkpoint on SIGTERM or an exception.

Its checkpoints hold no random state and only rank 0's loader, so the script seeds each step and
saves every rank's loader.
"""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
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


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = network(WIDTH)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = optimizer_for(self.model)
        self.probe = Probe(self.model, optimizer)
        return optimizer

    def train_dataloader(self) -> StatefulDataLoader:
        # An epoch's iterator is made once after a resume and otherwise twice, so making it must
        # not decide the workers' seeds.
        seed = (self.current_epoch * RANKS + RANK) * LOADER_WORKERS
        data = StatefulImages(SAMPLES)
        sampler = StatefulDistributedSampler(data, RANKS, RANK)
        sampler.set_epoch(self.current_epoch)
        return StatefulDataLoader(
            data,
            BATCH_SIZE_PER_RANK,
            sampler=sampler,
            num_workers=LOADER_WORKERS,
            worker_init_fn=lambda worker: lightning.seed_everything(seed + worker, verbose=False),
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor | None:
        torch.manual_seed(self.global_step * RANKS + RANK)
        with watched():
            loss = self.probe.loss(self.model, batch, self.current_epoch)
        return loss if loss.isfinite() else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["loaders"] = gather(checkpoint["loops"]["fit_loop"]["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["loops"]["fit_loop"]["state_dict"] = checkpoint["loaders"][RANK]


join()
lightning.seed_everything(0, verbose=False)
module = Module()
periodic = ModelCheckpoint(DISK, every_n_train_steps=SAVE_EVERY, save_top_k=-1, save_last="link")
# A save on an exception needs every rank, and after a kill one is missing.
on_exception = [OnExceptionCheckpoint(DISK)] * (RANKS == 1)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=RANKS,
    strategy="ddp" if RANKS > 1 else "auto",
    max_epochs=EPOCHS,
    deterministic=True,
    reload_dataloaders_every_n_epochs=1,
    callbacks=[periodic, *on_exception],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(module, ckpt_path="last")
module.probe.finish()
