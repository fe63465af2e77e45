"""Lightning. Its checkpoints hold no random state, so the script seeds each epoch."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.gauntlet.course import DISK, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.scripts.torchrun import BATCH_SIZE_PER_RANK, RANK, RANKS, join, watched
from benchmarks.gauntlet.workload import Images, network, optimizer_for


def _seed_everything(seed: int) -> None:
    lightning.seed_everything(seed, verbose=False)


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = network(WIDTH)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = optimizer_for(self.model)
        self.probe = Probe(self.model, optimizer)
        return optimizer

    def train_dataloader(self) -> DataLoader:
        # An epoch's iterator is made once after a resume and otherwise twice, so making it must
        # neither draw from the global generator nor decide the workers' seeds.
        seed = self._seed()
        return DataLoader(
            Images(SAMPLES),
            BATCH_SIZE_PER_RANK,
            sampler=self._sampler(),
            num_workers=LOADER_WORKERS,
            generator=torch.Generator(),
            worker_init_fn=lambda worker: _seed_everything(seed + 1 + worker),
        )

    def on_train_epoch_start(self) -> None:
        _seed_everything(self._seed())

    def _seed(self) -> int:
        return (self.current_epoch * RANKS + RANK) * (LOADER_WORKERS + 1)

    def _sampler(self) -> DistributedSampler:
        sampler = DistributedSampler(range(SAMPLES), RANKS, RANK)
        sampler.set_epoch(self.current_epoch)
        return sampler

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor | None:
        with watched():
            loss = self.probe.loss(self.model, batch, self.current_epoch)
        return loss if loss.isfinite() else None


join()
_seed_everything(0)
module = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=RANKS,
    strategy="ddp" if RANKS > 1 else "auto",
    max_epochs=EPOCHS,
    deterministic=True,
    reload_dataloaders_every_n_epochs=1,
    callbacks=ModelCheckpoint(DISK, save_top_k=-1, save_last="link"),
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(module, ckpt_path="last")
module.probe.finish()
