"""The soak's training script. It knows nothing of the faults, and only says where it is."""

import os
import resource

import torch
import torch.nn.functional as F

import onward
from benchmarks.gauntlet.workload import Images, digest, network, optimizer_for

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
run = onward.start()
trail = os.open("trail", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def tell(*words: object) -> None:
    os.write(trail, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


model = run.prepare(network(width=16))
optimizer = optimizer_for(model)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100, gamma=0.99)
train = run.loader(
    Images(122),  # The last batch is short.
    batch_size=8,
    shuffle=True,
    num_workers=run.config.workers,
    persistent_workers=run.config.persistent and run.config.workers > 0,
    worker_init_fn=lambda _: tell("loader"),
)
val = run.loader(Images(14), batch_size=8, training=False, name="val")
run.track(model=model, optimizer=optimizer, scheduler=scheduler)


def loss_fn(batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
    images, labels, _ = batch
    return F.cross_entropy(model(images), labels)


for epoch in run.epochs(run.config.epochs):
    for batch in train:
        tell("step", run.rank, run.step, epoch)
        run.update(optimizer, loss_fn, batch)
        scheduler.step()
    run.evaluate(loss_fn, val)
tell("weights", run.rank, digest(model))
