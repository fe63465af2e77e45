"""The soak's training script, with the habits of scripts as people write them.

It says where it is, and waits in a step if it is told to. Of the faults it knows nothing.
"""

import collections
import copy
import hashlib
import os
import resource
import time

import torch
import torch.nn.functional as F

import onward
from benchmarks.gauntlet.workload import Images, digest, network, optimizer_for

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
run = onward.start()
torch.manual_seed(7)
trail = os.open("trail", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def tell(*words: object) -> None:
    os.write(trail, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


def wait_if_held() -> None:
    """The link `hold` names a step from which on the script waits, in mid-step, to be killed."""
    try:
        first = int(os.readlink("hold"))
    except FileNotFoundError:
        return
    if run.step >= first:
        tell("held", run.rank, run.step)
        time.sleep(10**6)


class Meter:
    def __init__(self) -> None:
        self.average = 0.0

    def add(self, value: float) -> None:
        self.average += 0.1 * (value - self.average)


model = run.prepare(network(width=8))
optimizer = optimizer_for(model)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.98, patience=1)
train = run.loader(
    Images(122),  # The last batch is short.
    batch_size=8,
    shuffle=True,
    num_workers=run.config.workers,
    persistent_workers=run.config.persistent and run.config.workers > 0,
    worker_init_fn=lambda _: tell("loader"),
)
val = run.loader(Images(14), batch_size=8, training=False, name="val")
run.track(model=model, optimizer=optimizer, plateau=plateau)


def loss_fn(batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
    images, labels, _ = batch
    if model.training:
        wait_if_held()
    return F.cross_entropy(model(images), labels, label_smoothing=0.1)


def main() -> None:
    best, kept, meter = float("inf"), None, Meter()
    totals = []
    cache = collections.OrderedDict()  # bounded: the newest few losses
    for epoch in run.epochs(run.config.epochs):
        total = 0.0
        try:
            for index, batch in enumerate(train, 1):
                tell("step", run.rank, run.step, epoch)
                loss = run.update(optimizer, loss_fn, batch).loss
                total += loss
                meter.add(loss)
                cache[run.step] = loss
                if len(cache) > 5:
                    cache.popitem(last=False)
                run.log(mean=total / index, smooth=meter.average, recent=sum(cache.values()))
                print(f"epoch {epoch}, batch {index}: {loss:.3f}")
        except Exception as error:
            print(f"epoch {epoch} has failed: {error}")
        totals.append(total)
        plateau.step(total)
        if (score := run.evaluate(loss_fn, val).loss) < best:
            best, kept = score, copy.deepcopy(model.state_dict())
    last = digest(model)
    model.load_state_dict(kept)
    variables = hashlib.sha256(repr((best, totals, meter.average, cache)).encode()).hexdigest()
    tell("weights", run.rank, f"{last},{digest(model)},{variables[:16]}")


main()
