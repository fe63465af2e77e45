"""An image classifier for rare classes: a weighted sampler, mixup and an average of the weights."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import onward

EPOCHS = 15

run = onward.start()

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = (images / 16).float().view(-1, 1, 8, 8)
val_set = TensorDataset(images[:300], labels[:300])
kept = 300 + torch.where((labels[300:] < 5) | (torch.rand(len(labels) - 300) < 0.2))[0]
train_set = TensorDataset(images[kept], labels[kept])  # The digits from 5 up are rare in it.
sampler = WeightedRandomSampler(1 / labels[kept].bincount()[labels[kept]], len(kept))

network = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 8 * 8, 10),
)
average = AveragedModel(
    network, run.device, multi_avg_fn=get_ema_multi_avg_fn(0.95), use_buffers=True
)
model = run.prepare(network)
train = run.loader(DataLoader(train_set, batch_size=64, sampler=sampler, num_workers=2))
val = run.loader(DataLoader(val_set, batch_size=256), training=False, name="val")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=EPOCHS * len(train))
run.track(model=model, average=average, optimizer=optimizer, scheduler=scheduler)


# Mixing happens here, not in the loop, so that a batch that does not fit in memory can be split.
def mixup_loss(batch):
    x, y = batch
    share, partners = np.random.beta(0.4, 0.4), torch.randperm(len(x))
    logits = model(share * x + (1 - share) * x[partners])
    return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[partners])


def score(batch):
    x, y = batch
    logits = average(x)
    return F.cross_entropy(logits, y), {"accuracy": (logits.argmax(1) == y).float().mean()}


for epoch in run.epochs(EPOCHS):
    for batch in train:
        run.update(optimizer, mixup_loss, batch)
        scheduler.step()
        average.update_parameters(model)
    print(f"epoch {epoch + 1}: accuracy {run.evaluate(score, val).metrics['accuracy']:.1%}")
