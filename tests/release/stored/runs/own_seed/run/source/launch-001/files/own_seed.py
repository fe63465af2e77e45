"""Sets its own seeds, and keeps an epoch's total in a plain variable.

Under Onward 0.1 these seeds decide only the first weights, and the total is not saved.
"""

import random

import numpy
import torch
from task import Samples, prepare
from work import did_step

import onward

run = onward.start()
torch.manual_seed(123)
numpy.random.seed(123)
random.seed(123)
_, update = prepare(run)
train = run.loader(Samples(), batch_size=6, shuffle=True)

for epoch in run.epochs(3):
    total = 0.0
    for batch in train:
        total += update(batch).loss
        did_step(run.step, batch[0])
    run.log(**{f"total_{epoch}": total})
