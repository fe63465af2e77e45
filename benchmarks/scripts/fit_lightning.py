"""Trains a small convolutional network with Lightning, and reports each step.

With `--save-every` it saves, and resumes from its last checkpoint.
"""

import argparse
import json
import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--save-every", type=int)
save_every = parser.parse_args().save_every


class Network(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
        self.layers = nn.Sequential(*first, nn.Flatten(), nn.Dropout(), nn.Linear(4608, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        print(json.dumps({"step": self.global_step, "time": time.monotonic(), "pid": os.getpid()}))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Saver(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        began = time.monotonic()
        super()._save_checkpoint(trainer, filepath)
        print(json.dumps({"save": time.monotonic() - began}))


lightning.seed_everything(0)
data = TensorDataset(torch.randn(16000, 1, 28, 28), torch.randint(10, (16000,)))
saver = Saver("out", "last", every_n_train_steps=save_every, enable_version_counter=False)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=10000,
    logger=False,
    enable_progress_bar=False,
    enable_checkpointing=bool(save_every),
    callbacks=[saver] if save_every else [],
)
last = "out/last.ckpt" if os.path.exists("out/last.ckpt") else None
trainer.fit(Network(), DataLoader(data, 32, shuffle=True), ckpt_path=last)
