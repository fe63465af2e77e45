"""Generators wherever a data set or a collate function keeps them."""

import functools
import random
import types

import numpy
import pytest
import torch

from onward.data.batch import PassSpec
from onward.data.reach import Reach
from onward.data.spec import make_spec
from tests.data.training import attempt, pieces_after_running_out, train

GLOBAL = numpy.random.default_rng()


class Jitter:
    def __init__(self):
        self.rng = numpy.random.RandomState()

    def __call__(self):
        return self.rng.rand()


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random()

    def __call__(self):
        return self.rng.random()


class OnClass:
    rng = torch.Generator()

    def __call__(self):
        return torch.rand((), generator=self.rng).item()


class Lazy:
    rng = None

    def __call__(self):
        self.rng = self.rng or random.Random()
        return self.rng.random()


def from_global():
    return GLOBAL.random()


def in_closure():
    rng = random.Random()
    return lambda: rng.random()


def in_dict():
    steps = {"train": Jitter()}
    return lambda: steps["train"]()


def in_set():
    steps = {Slotted()}
    return lambda: next(iter(steps))()


def in_long_list():
    steps = [(0.5, abs)] * 200 + [(0.5, Jitter())] + [(0.5, abs)]
    return lambda: steps[200][1]()


def deep_down():
    node = Jitter()
    for _ in range(30):
        node = functools.partial(lambda holder: holder.inner(), types.SimpleNamespace(inner=node))
    return node


HOLDERS = [
    Slotted,
    OnClass,
    lambda: from_global,
    lambda: random.Random().random,
    in_closure,
    in_dict,
    in_set,
    in_long_list,
    deep_down,
]


class Drawing:
    def __init__(self, draws):
        self.draws = draws

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, *(draw() for draw in self.draws)])


class DrawingStream:
    def __init__(self, draws):
        self.rows = Drawing(draws)

    def __iter__(self):
        return map(self.rows.__getitem__, range(6))


def all_differ(seen):
    draws = [draw for _, rows in seen.values() for row in rows for draw in row[1:]]
    return len(set(draws)) == len(draws)


@pytest.mark.parametrize(("kind", "extra"), [(Drawing, [Lazy]), (DrawingStream, [])])
def test_every_draw_follows_the_position_with_or_without_workers(start, kind, extra):
    def make(workers):
        holders = HOLDERS + extra
        return lambda run: run.loader(kind([make() for make in holders]), 2, num_workers=workers)

    whole = train(start, make(0))
    assert all_differ(whole)
    assert train(start, make(0), kills=[1, 3, 4]) == whole
    assert train(start, make(2), kills=[4]) == whole


def test_a_collate_functions_generator_follows_the_position(start):
    def make(run, workers=0):
        rng = random.Random()

        def collate(rows):
            return torch.tensor([[row, *(rng.random() for _ in range(3))] for row in rows])

        return run.loader(range(8), 4, collate_fn=collate, num_workers=workers)

    whole = train(start, make)
    assert train(start, functools.partial(make, workers=1), kills=[1, 3]) == whole
    assert all_differ(whole)
    assert all_differ(pieces_after_running_out(start, make, fits=2))


@pytest.mark.parametrize("within_pass", [False, True])
def test_a_generator_that_replaces_another_is_seeded_too(within_pass):
    def rows():
        data = Drawing([Jitter()])
        source = make_spec(data, 2, False, None, {}).source()
        next(batches := source.read(PassSpec(0, 1, [2], [0])))
        data.draws[0] = Jitter()
        batches = batches if within_pass else source.read(PassSpec(1, 2, [5], [0]))
        return [batch.lanes[0].data.tolist() for batch in batches]

    assert rows() == rows()


@pytest.mark.parametrize("kind", [Drawing, DrawingStream])
def test_reading_leaves_a_generator_that_the_loop_shares_as_it_was(start, kind):
    before = GLOBAL.bit_generator.state
    attempt(start, lambda run: run.loader(kind([from_global]), 2), {})
    assert GLOBAL.bit_generator.state == before


def test_the_released_seed_of_a_generator_does_not_depend_on_others_beside_it():
    def first_draws(draws):
        source = make_spec(Drawing(draws), 6, False, None, {}).source()
        return next(source.read(PassSpec(0, 1, [2], [0]))).lanes[0].data[:, -1].tolist()

    expected = numpy.random.RandomState(2 + 0x4000_0000).rand(6).tolist()
    assert first_draws([in_dict(), Slotted(), Jitter()]) == pytest.approx(expected)


def test_samples_are_not_walked():
    data = Drawing([Jitter()])
    data.rows = [(str(n), {"label": n}) for n in range(100_000)]
    data.by_name = {str(n): types.SimpleNamespace(label=n) for n in range(1000)}
    assert len(Reach({"dataset": data}).objects) < 50
