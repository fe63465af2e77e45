"""Trains a small network with Lightning, as `options.json` says."""

import importlib
import random
from pathlib import Path

import hooks
import numpy
import torch
import torchmetrics
from hooks import OPTIONS
from torch import nn
from torch.utils.data import DataLoader

if OPTIONS.get("package") == "pytorch_lightning":
    import pytorch_lightning as L
else:
    import lightning.pytorch as L

if OPTIONS.get("seeded", True):
    L.seed_everything(5, verbose=False)
size = OPTIONS.get("samples", 10)
x, y = torch.randn(size, 4), torch.randn(size, 1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, log, count=size, scale=1.0):
        self.log, self.count, self.scale = log, count, scale
        self.noise = numpy.random.default_rng(1)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        hooks.note(self.log, index)
        sample = x[index] * self.scale
        if OPTIONS.get("augments"):
            sample = sample + torch.rand(4) + random.random() + float(self.noise.random())
        return sample, y[index]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        for index in torch.randperm(size):
            yield x[index] * self.passes, y[index]


class Data(L.LightningDataModule):
    def train_dataloader(self):
        given = {"batch_size": 2, **OPTIONS.get("loader", {})}
        if OPTIONS.get("stream"):
            return DataLoader(Stream(), **given)
        generator = torch.Generator().manual_seed(2) if OPTIONS.get("generator") else None
        samples = Samples("reads", scale=1.0 + self.trainer.current_epoch)
        loader = DataLoader(samples, shuffle=True, generator=generator, **given)
        if OPTIONS.get("two_loaders"):
            return [loader, DataLoader(Samples("other reads", 4), 2, shuffle=True)]
        return loader

    def val_dataloader(self):
        return DataLoader(Samples("validation reads", 4), 2, **OPTIONS.get("loader", {}))


class Network(L.LightningModule):
    def __init__(self):
        super().__init__()
        width = OPTIONS.get("width", 8)
        layers = [nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.3)]
        self.net = nn.Sequential(*layers, nn.Linear(width, width), nn.Linear(width, 1))
        self.error = torchmetrics.MeanAbsoluteError()
        self.automatic_optimization = not OPTIONS.get("manual")
        self.outputs, self.means, self.batches = [], [], 0

    def on_train_epoch_start(self):
        self.weight = 1 + random.random()

    def training_step(self, batch, index):
        self.batches += 1
        hooks.event(f"batch {self.batches}")
        if OPTIONS.get("two_loaders"):
            batch = [torch.cat(pair) for pair in zip(*batch, strict=True)]
        output = self.net(batch[0])
        loss = (output - batch[1]).square().mean() * self.weight * (1 + index / 10)
        if OPTIONS.get("poison") is not None and (batch[1] == y[OPTIONS["poison"]]).any():
            loss = loss * float("nan")
        if not self.automatic_optimization:
            for optimizer in self.optimizers():
                optimizer.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        self.error(output, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.outputs.append(loss.detach())
        return loss

    def validation_step(self, batch, index):
        hooks.event(f"validation {self.batches}")
        self.log("val_loss", (self.net(batch[0]) - batch[1]).square().mean(), sync_dist=True)

    def on_train_epoch_end(self):
        hooks.event(f"epoch {self.current_epoch}")
        logged = self.trainer.callback_metrics
        self.means.append([torch.stack(self.outputs).mean(), logged["loss_epoch"], logged["error"]])
        self.outputs.clear()

    def configure_optimizers(self):
        if not self.automatic_optimization:
            first, rest = self.net[0].parameters(), self.net[1:].parameters()
            return torch.optim.Adam(first, 0.01), torch.optim.SGD(rest, 0.01, momentum=0.9)
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.05)
        if OPTIONS.get("callback"):
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        decay = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        return [optimizer], [
            {"scheduler": plateau, "monitor": "loss_epoch"},
            {"scheduler": decay, "interval": "step"},
        ]


class Unfreezing(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer)


class Parser:
    """Stands in for that of LightningCLI, which needs jsonargparse."""

    def save(self, config, path, **options):
        Path(path).write_text(config)


def config_saver():
    return importlib.import_module(f"{L.__name__}.cli").SaveConfigCallback(Parser(), "seed: 5")


CALLBACKS = {
    "config": config_saver,
    "unfreezing": Unfreezing,
    "averaging": lambda: L.callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=3),
}
model = Network()
more = [CALLBACKS[OPTIONS["callback"]]()] if "callback" in OPTIONS else []
best = L.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
stopping = L.callbacks.EarlyStopping("val_loss", min_delta=99, patience=OPTIONS.get("patience", 99))
given = {"max_epochs": 2, "log_every_n_steps": 1, "enable_progress_bar": False, "devices": 1}
given["accelerator"] = "cpu"
if "device" in OPTIONS:  # The CPU's plug-in will do for any device, once it stops checking.
    plugin = type("Plugin", (L.accelerators.CPUAccelerator,), {"setup_device": lambda *_: None})
    strategy = L.strategies.SingleDeviceStrategy(OPTIONS["device"], plugin())
    given |= {"accelerator": "auto", "strategy": strategy}
trainer = L.Trainer(
    logger=L.loggers.CSVLogger("."),
    callbacks=[best, stopping, *more],
    enable_model_summary=False,
    **given | OPTIONS.get("arguments", {}),
)
if OPTIONS.get("counts_set_ups"):
    hooks.note("set-ups", "one")
if OPTIONS.get("tunes"):
    L.tuner.Tuner(hooks.attach(trainer)).lr_find(model, Data(), num_training=3, update_attr=False)
for _ in range(2):
    try:
        hooks.attach(trainer).fit(model, datamodule=Data(), ckpt_path=OPTIONS.get("resume"))
        break
    except SystemExit:
        if not OPTIONS.get("tries_again"):
            raise
hooks.event("after")
logs = Path("lightning_logs")
hooks.report(
    model,
    means=model.means,
    step=trainer.global_step,
    best=[Path(best.best_model_path).name, best.best_model_score],
    metrics=trainer.callback_metrics,
    files=sorted(path.name for path in logs.rglob("*.*")),
    table=[path.read_text() for path in sorted(logs.rglob("metrics.csv"))],
    draw=torch.rand(()).item(),
)
