"""A loop of the script's own, with Accelerate."""

import torch
from accelerate import Accelerator
from models import Samples, build
from trial import DEVICE, EPOCHS, SIZE, STEPS, die_if_due, report, weights_of

import onward

run, shape = onward.start(), SIZE.transformer
precision = "fp16" if DEVICE == "cuda" else "no"
accelerator = run.attach(Accelerator(cpu=DEVICE == "cpu", mixed_precision=precision))
model = build(shape)
loader = torch.utils.data.DataLoader(Samples(shape, STEPS * shape.batch), shape.batch, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in run.epochs(EPOCHS):
    for batch in loader:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
        die_if_due(run.step)
assert accelerator.device.type == DEVICE
report(weights_of(model))
