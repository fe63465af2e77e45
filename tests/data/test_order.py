import itertools
import random

import numpy
import pytest
import torch
from torch.utils import data

from tests.data.training import Noisy, assert_resumes_everywhere, evaluated, indices, train

COUNT = 7


class Sampler:
    def __len__(self):
        return COUNT


class OwnGenerator(Sampler):
    def __init__(self):
        self.generator = numpy.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(COUNT))


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(COUNT, generator=torch.Generator().manual_seed(self.epoch)))


class Counter(Sampler):
    def __init__(self):
        self.calls = None

    def __iter__(self):
        yield from random.Random(self.calls or 0).sample(range(COUNT), COUNT)
        self.calls = (self.calls or 0) + 1


class InPlace(Sampler):
    def __init__(self):
        self.order = list(range(COUNT))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class ByClass:
    """A batch sampler with no length, which shuffles arrays inside a dict and reuses its list."""

    def __init__(self):
        self.members = {"a": numpy.arange(3), "b": numpy.arange(3, 6)}

    def __iter__(self):
        batch = []
        for members in self.members.values():
            numpy.random.shuffle(members)
        for pair in zip(*self.members.values(), strict=True):
            batch[:] = pair
            yield batch


class Endless:
    def __iter__(self):
        while True:
            yield random.randrange(COUNT)


SAMPLERS = {
    "own generator": OwnGenerator,
    "set_epoch": ByEpoch,
    "counter": Counter,
    "in place": InPlace,
    "weighted": lambda: data.WeightedRandomSampler(torch.arange(1.0, COUNT + 1), 8),
    "subset": lambda: data.SubsetRandomSampler([0, 2, 3, 5, 6], torch.Generator()),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_resumes_within_and_between_passes(start, kind):
    def make(run):
        return run.loader(Noisy(COUNT), 4, sampler=SAMPLERS[kind]())

    whole = assert_resumes_everywhere(start, make, epochs=3)
    assert len({tuple(indices(whole, epoch)) for epoch in range(3)}) == 3


@pytest.mark.parametrize("sampler", [ByClass, lambda: data.BatchSampler(InPlace(), 3, False)])
def test_a_batch_sampler_resumes(start, sampler):
    whole = assert_resumes_everywhere(
        start, lambda run: run.loader(Noisy(COUNT), batch_sampler=sampler()), epochs=3
    )
    assert len(set(indices(whole, 0))) == len(indices(whole, 0)) >= 6
    assert indices(whole, 0) != indices(whole, 1)


def test_an_endless_sampler_resumes(start):
    whole = assert_resumes_everywhere(
        start, lambda run: run.loader(Noisy(COUNT), 4, sampler=Endless()), per_epoch=3
    )
    assert len(whole) == 6
    assert indices(whole, 0) != indices(whole, 1)


def test_a_distributed_sampler_gives_way_to_lanes(start):
    def make(run):
        sampler = data.DistributedSampler(range(COUNT), num_replicas=2, rank=0)
        return run.loader(Noisy(COUNT), 4, sampler=sampler)

    assert sorted(indices(train(start, make), 0)) == list(range(COUNT))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 3, "shuffle": True, "drop_last": True}, range(COUNT)),
        ({"batch_size": 3, "sampler": SAMPLERS["weighted"]()}, range(COUNT)),
        ({"batch_size": 3, "sampler": SAMPLERS["subset"]()}, [0, 2, 3, 5, 6]),
        ({"batch_size": 3, "sampler": torch.tensor([4, 1, 4, 1])}, [1, 4]),
        ({"batch_size": 3, "sampler": Endless()}, range(COUNT)),
        ({"batch_size": 3, "sampler": itertools.islice(itertools.count(), 3)}, range(3)),
        ({"batch_sampler": ByClass()}, range(6)),
    ],
)
def test_evaluation_takes_each_sample_once_and_in_order(start, options, expected):
    run = start()
    assert evaluated(run, run.loader(Noisy(COUNT), training=False, **options)) == list(expected)


def test_a_sampler_may_yield_lists_for_a_data_set_that_reads_whole_batches(start):
    run, sampler = start(), data.BatchSampler(range(COUNT), 3, False)
    rows = torch.arange(float(COUNT)).view(-1, 1)
    assert evaluated(run, run.loader(rows, sampler=sampler, training=False)) == list(range(COUNT))
