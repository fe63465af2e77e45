"""A small loop that notes what it is handed, and can be killed at chosen steps."""

import contextlib
import random
import shutil
from dataclasses import replace

import numpy
import torch

from onward.data.batch import PassSpec
from onward.data.spec import make_spec


class Killed(Exception):
    pass


def noisy(index):
    """A sample that shows its index and a draw from each global generator."""
    return torch.tensor([index, torch.rand(()).item(), numpy.random.rand(), random.random()])


class Noisy:
    def __init__(self, count, first=0):
        self.count, self.first, self.reads = count, first, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(int(index))
        return noisy(self.first + int(index))


def attempt(start, make, seen, kill_at=None, epochs=2, per_epoch=None, **settings):
    """`make(run)` gives the loader. `seen` gets each step's epoch and samples."""
    every = "1step" if kill_at is not None else "99epochs"
    run = start(save_every=every, **{"variables": "off", **settings})  # or `seen` would go back too
    loader = make(run)
    with contextlib.suppress(Killed):
        for epoch in run.epochs(epochs):
            for batch in loader:
                if run.step == kill_at:
                    raise Killed
                rows = [row for lane in run.lanes(batch) for row in lane.tolist()]
                assert seen.setdefault(run.step, (epoch, rows)) == (epoch, rows)
                if loader.position + 1 == per_epoch:
                    break
            if kill_at == f"after {epoch}":
                raise Killed
    return run


def train(start, make, kills=(), **settings):
    """A whole new run, by step. `make` may be a list, with one function for each attempt."""
    seen = {}
    makes = make if isinstance(make, list) else [make] * (len(kills) + 1)
    for one, kill_at in zip(makes, [*kills, None], strict=True):
        run = attempt(start, one, seen, kill_at, **settings)
    start(dir=run.dir.with_name("spare"))  # This lets go of the folder.
    shutil.rmtree(run.dir)
    return seen


def indices(seen, epoch):
    return [int(row[0]) for number, rows in seen.values() if number == epoch for row in rows]


def assert_resumes_everywhere(start, make, **settings):
    """Kill at every step. The first of an epoch finds a snapshot between two passes."""
    whole = train(start, make, **settings)
    assert train(start, make, kills=range(1, len(whole)), **settings) == whole
    return whole


def pieces_after_running_out(start, make, fits, **settings):
    """The rows of each step, from the pieces that a model with room for `fits` rows computed."""
    run = start(dir="short-of-memory", **settings)
    loader, model = make(run), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run.track(model=model, optimizer=optimizer)

    def loss_fn(rows):
        if len(rows) > fits:
            raise MemoryError
        return model(rows).mean(), {}, rows

    steps = (
        (epoch, run.update(optimizer, loss_fn, batch).outputs.tolist())
        for epoch in run.epochs(2)
        for batch in loader
    )
    return dict(enumerate(steps))


def assert_stays_out(mended, unreadable, seen):
    """A replay leaves out what the journal names, even if it can now be read."""
    source = make_spec(mended, 4, False, None, {}).source()
    batches = source.read(PassSpec(0, 1, [2], [0], unreadable=unreadable))
    assert [int(row[0]) for batch in batches for row in batch.lanes[0].data] == indices(seen, 0)


def evaluated(run, loader):
    result = run.evaluate(lambda rows: (rows[:, 0].mean(), {}, rows[:, 0]), loader)
    return [int(index) for index in result.outputs]


def lanes_by_batch(source, own_lanes, pass_spec):
    return [
        {lane.number: lane.data.tolist() for lane in batch.lanes}
        for batch in source.read(replace(pass_spec, own_lanes=own_lanes))
    ]


def assert_ranks_share_out(make_source):
    pass_spec = PassSpec(0, 5, [100, 200, 300], range(3))
    whole, one, other = (
        lanes_by_batch(make_source(), own, pass_spec) for own in (range(3), [0, 2], [1])
    )
    assert [a | b for a, b in zip(one, other, strict=True)] == whole
    assert all(lanes.keys() <= {1} for lanes in other)
