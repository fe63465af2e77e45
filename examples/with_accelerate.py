"""Classifies handwritten digits in a loop with Accelerate. Three lines are Onward's.

Run it with `onward run examples/with_accelerate.py`. It needs Accelerate and scikit-learn.
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import onward  # 1

options = {"gradient_accumulation_steps": 2, "cpu": not torch.cuda.is_available()}
accelerator = (run := onward.start()).attach(Accelerator(**options))  # 2
set_seed(0)

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train, val = random_split(digits, [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer, train, val = accelerator.prepare(
    model, optimizer, DataLoader(train, 32, shuffle=True), DataLoader(val, 128)
)

for epoch in run.epochs(10):  # 3
    model.train()
    for x, y in train:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in val]
    accuracy = torch.cat(hits).float().mean().item()
    accelerator.log({"val/accuracy": accuracy})
    accelerator.print(f"epoch {epoch}: accuracy {accuracy:.3f}")
