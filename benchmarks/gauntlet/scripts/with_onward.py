"""Onward. The script has no settings."""

import onward
from benchmarks.gauntlet.course import BATCH_SIZE, EPOCHS, LOADER_WORKERS, SAMPLES, WIDTH
from benchmarks.gauntlet.probe import Probe
from benchmarks.gauntlet.workload import Images, network, optimizer_for

run = onward.start()
model = run.prepare(network(WIDTH))
optimizer = optimizer_for(model)
loader = run.loader(Images(SAMPLES), BATCH_SIZE, shuffle=True, num_workers=LOADER_WORKERS)
run.track(model=model, optimizer=optimizer)
probe = Probe(model, optimizer)

for _ in run.epochs(EPOCHS):
    for batch in loader:
        run.update(optimizer, lambda batch: probe.loss(model, batch, run.epoch), batch)
probe.finish()
