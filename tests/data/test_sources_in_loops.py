"""Each kind of source in the other shapes that a script's loop takes."""

import contextlib

import pytest

from onward import Shards
from tests.data.test_stream import KeepsItsPlace, WithHiddenState
from tests.data.training import Killed, Noisy

SOURCES = {
    "indexed": lambda run: run.loader(Noisy(10), 4, shuffle=True),
    "shards": lambda run: run.loader(Shards([0, 5], lambda n: Noisy(5, n)), 4, shuffle=True),
    "with state": lambda run: run.loader(KeepsItsPlace(), 4),
    "replayed": lambda run: run.loader(WithHiddenState(), 4),
}


def cycled_within_steps(run, make, take):
    def forever(loader):
        while True:
            yield from loader

    batches = forever(make(run))
    for _ in run.steps(8):
        take(next(batches))


def bounded_by_steps(run, make, take):
    loader = make(run)
    for _ in run.epochs(steps=8):
        for batch in loader:
            take(batch)


def made_in_each_epoch(run, make, take):
    for _ in run.epochs(steps=8):
        for batch in make(run):
            take(batch)


@pytest.mark.parametrize("loop", [cycled_within_steps, bounded_by_steps, made_in_each_epoch])
@pytest.mark.parametrize("source", SOURCES)
def test_it_resumes_exactly(start, source, loop):
    def batches(folder, kills):
        seen = {}
        for kill_at in [*kills, None]:
            run = start(dir=folder, save_every="1step" if kills else "99epochs")

            def take(batch, run=run, kill_at=kill_at):
                if run.step == kill_at:
                    raise Killed
                seen[run.step] = batch.tolist()

            with contextlib.suppress(Killed):
                loop(run, SOURCES[source], take)
        return seen

    whole = batches("whole", [])
    assert len(whole) == 8
    assert batches("killed", [2, 3, 4]) == whole
