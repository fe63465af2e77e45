"""Classifies handwritten digits with Lightning. Onward is not named.

Run it with `onward run examples/with_lightning.py`. It needs `pip install lightning scikit-learn`.
"""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10))

    def training_step(self, batch):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train, val = random_split(digits, [0.8, 0.2])
goal = {"monitor": "val_accuracy", "mode": "max"}
trainer = lightning.Trainer(
    max_epochs=30, callbacks=[ModelCheckpoint(**goal), EarlyStopping(**goal, patience=5)]
)
trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(val, 128))
print("best:", trainer.checkpoint_callback.best_model_path)
