"""A function that uses Onward's loop, and needs the flags that it was first given."""

from task import Samples, prepare
from work import did_step

import onward


def main(config):
    run = onward.start()
    _, update = prepare(run)
    train = run.loader(Samples(), batch_size=config.batch_size, shuffle=True)
    for _ in run.epochs(3):
        for batch in train:
            update(batch)
            did_step(run.step, batch[0])
