"""An unchanged script for Lightning's `Trainer`."""

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from models import Samples, build
from trial import DEVICE, EPOCHS, SIZE, STEPS, die_if_due, report, weights_of


class Network(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build(SIZE.conv)

    def training_step(self, batch):
        assert batch[0].device.type == DEVICE
        die_if_due(self.global_step)
        loss = self.model(batch)
        self.log("loss", loss, on_epoch=True, batch_size=SIZE.conv.batch)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


lightning.seed_everything(0)
network, samples = Network(), Samples(SIZE.conv, STEPS * SIZE.conv.batch)
trainer = lightning.Trainer(
    accelerator=DEVICE,
    devices=1,
    precision="16-mixed" if DEVICE == "cuda" else "32-true",
    max_epochs=EPOCHS,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    # Or Lightning would start MPI to ask it, wherever mpi4py is installed.
    plugins=[LightningEnvironment()],
)
loader = torch.utils.data.DataLoader(samples, SIZE.conv.batch, shuffle=True, num_workers=2)
trainer.fit(network, loader)
report(weights_of(network))
