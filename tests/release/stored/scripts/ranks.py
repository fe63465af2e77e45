"""For several processes, each of which has a generator and a `run.state` of its own."""

import numpy
from task import Samples, loss_of, prepare
from work import did, did_step

import onward

run = onward.start()
model, update = prepare(run)
generator = numpy.random.default_rng(run.rank)
run.track(generator=generator)
run.state["sum"] = 0
train = run.loader(Samples(40), batch_size=8, shuffle=True)
val = run.loader(Samples(7), batch_size=4, training=False, name="val")

for _ in run.epochs(3):
    for batch in train:
        update(batch)
        run.state["sum"] += int(generator.integers(1000))
        did_step(run.step, batch[0], run.rank)
    run.evaluate(lambda batch: loss_of(model, batch), val)
did(f"sum {run.state['sum']}", run.rank)
