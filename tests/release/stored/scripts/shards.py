"""Shards of unequal length, so that batches run across their borders."""

from pathlib import Path

from task import prepare, sample
from work import did_step

import onward

paths = [Path(f"shard-{number}.txt") for number in range(3)]
for path, indices in zip(paths, (range(7), range(7, 20), range(20, 30)), strict=True):
    path.write_text(" ".join(map(str, indices)))


def load(path):
    return [sample(int(word)) for word in Path(path).read_text().split()]


run = onward.start()
_, update = prepare(run)
train = run.loader(onward.Shards(paths, load), batch_size=6, shuffle=True)

for _ in run.epochs(3):
    for batch in train:
        update(batch)
        did_step(run.step, batch[0])
