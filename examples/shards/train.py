"""A byte-level language model over a folder of text shards, of which two at most are in memory.

python examples/shards/make_corpus.py corpus
onward run examples/shards/train.py
"""

import math
from pathlib import Path

import numpy
import torch
import torch.nn.functional as F
from torch import nn

import onward

CONTEXT, WIDTH = 64, 96

run = onward.start()


def load(path):
    """A shard's samples: rows of bytes, each one longer than the context."""
    text = torch.from_numpy(numpy.fromfile(path, dtype=numpy.uint8))
    return text[: len(text) - len(text) % (CONTEXT + 1)].view(-1, CONTEXT + 1)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.recurrence = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.head(self.recurrence(self.embedding(tokens))[0])


folder = Path(run.config.get("data", "corpus"))
paths = sorted(folder.glob("*.txt"))
if len(paths) < 2:
    raise onward.UsageError(
        f"Found {len(paths)} .txt files in {folder}; expected two or more. "
        f"Make some with: python {Path(__file__).with_name('make_corpus.py')} {folder}"
    )

model = run.prepare(LanguageModel())
optimizer = torch.optim.AdamW(model.parameters(), lr=run.config.get("lr", 5e-3))
# The schedule counts steps, so it runs straight through the shards' borders.
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / 50, math.sqrt(50 / (step + 1)))
)
workers = run.config.get("workers", 0)
train = run.loader(onward.Shards(paths[:-1], load), 32, shuffle=True, num_workers=workers)
val = run.loader(onward.Shards(paths[-1:], load), 256, training=False, name="val")
run.track(model=model, optimizer=optimizer, scheduler=scheduler)


def loss_fn(rows):
    tokens = rows.long()
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


for epoch in run.epochs(run.config.get("epochs", 2)):
    for batch in train:
        run.update(optimizer, loss_fn, batch, clip=1.0)
        scheduler.step()
    print(f"epoch {epoch + 1}: {run.evaluate(loss_fn, val).loss / math.log(2):.2f} bits per byte")
