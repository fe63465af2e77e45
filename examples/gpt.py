"""A small GPT on the bytes of Python's own source: no loader, and gradient accumulation.

Each lane is one micro-batch. With `--nproc 2` or 4 the processes share the lanes out, and the
weights stay the same.
"""

import argparse
import inspect
import math

import torch
import torch.nn.functional as F
from torch import nn

import onward

STEPS, WARMUP, MICRO_BATCH, CONTEXT, WIDTH = 300, 20, 8, 32, 64

run = onward.start(lanes=4)

text = torch.tensor(list(inspect.getsource(argparse).encode()))
data = {"train": text[:-8000], "val": text[-8000:]}


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def loss_on(part):
    starts = torch.randint(len(data[part]) - CONTEXT, (MICRO_BATCH, 1))
    windows = data[part][starts + torch.arange(CONTEXT + 1)].to(run.device)
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def validate():
    model.eval()
    loss = sum(loss_on("val").item() for _ in range(5)) / 5
    model.train()
    return loss


model = run.prepare(GPT())
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
run.track(model=model, optimizer=optimizer)
run.state["best"] = math.inf

for step in run.steps(STEPS):
    for group in optimizer.param_groups:
        group["lr"] = 3e-3 * min((step + 1) / WARMUP, (1 + math.cos(math.pi * step / STEPS)) / 2)
    run.update(optimizer, lambda: loss_on("train"), clip=1.0)
    if (step + 1) % 25 == 0:
        loss = validate()
        run.log(val_loss=loss)
        print(f"step {step + 1}: validation loss {loss:.3f}")
        if loss < run.state["best"]:
            run.state["best"] = loss
            run.save("best")
