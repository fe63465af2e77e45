"""Classifies scikit-learn's 8x8 digits. Try `onward run examples/digits.py`, and kill it."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import onward

run = onward.start()

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float().view(-1, 1, 8, 8), torch.tensor(labels))
train_set, val_set = random_split(digits, [0.8, 0.2])

model = run.prepare(
    nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 8 * 8, 10),
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=run.config.get("lr", 1e-3))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100, gamma=0.5)
train = run.loader(train_set, batch_size=64, shuffle=True, num_workers=2)
val = run.loader(val_set, batch_size=256, training=False, name="val")
run.track(model=model, optimizer=optimizer, scheduler=scheduler)


def loss_fn(batch):
    x, y = batch
    logits = model(x)
    return F.cross_entropy(logits, y), {"accuracy": (logits.argmax(1) == y).float().mean()}


for epoch in run.epochs(run.config.get("epochs", 10)):
    for batch in train:
        run.update(optimizer, loss_fn, batch)
        scheduler.step()
    result = run.evaluate(loss_fn, val)
    print(f"epoch {epoch + 1}: accuracy {result.metrics['accuracy']:.1%}")
