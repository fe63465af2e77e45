import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from onward.worker.start import end_current_run

SAMPLES = list(range(12))


def set_seed(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def noise():
    return torch.rand(()).item(), numpy.random.rand(), random.random()


def train(start, folder, seed=None, where=None, setter=set_seed, stop_at=None, **settings):
    """Return the draws and batches of two loops, by place. The script seeds at `where`."""

    def at(place, offset=0):
        if place == where:
            setter(seed + offset)

    end_current_run()
    at("before start")
    run = start(dir=folder, variables="off", **settings)  # `seen` is of this launch alone.
    at("after start")
    seen = {"init": noise()}
    generator = torch.Generator()
    if where == "generator":
        generator.manual_seed(seed)
    sampler = None
    if where == "sampler":
        sampler = RandomSampler(SAMPLES, True, generator=generator.manual_seed(seed))
    elif where == "distributed sampler":
        sampler = DistributedSampler(SAMPLES, 1, 0, seed=seed)
    loader = run.loader(DataLoader(SAMPLES, 4, not sampler, sampler, generator=generator))
    for fold in range(2):
        at("each fold", fold)
        for epoch in run.epochs(2):
            at("each epoch", epoch)
            if where == "generator in each epoch":
                generator.manual_seed(seed + epoch)
            for batch in loader:
                seen[run.step] = batch.tolist(), noise()
                if run.step + 1 == stop_at:
                    run.save()
                if run.step == stop_at:
                    raise InterruptedError(seen)
        seen[f"after fold {fold}"] = noise()
    return seen


def interrupted(*arguments, **keywords):
    with pytest.raises(InterruptedError) as caught:
        train(*arguments, **keywords)
    return caught.value.args[0]


def orders(seen):
    return [[seen[step + n][0] for n in range(3)] for step in range(0, 12, 3)]


PLACES = ["before start", "after start", "each fold", "each epoch", "generator", "sampler"]
PLACES += ["distributed sampler", "generator in each epoch"]


@pytest.mark.parametrize("where", PLACES)
def test_the_seed_decides_order_and_draws_and_resumes(start, where, capsys):
    one, two = train(start, "one", 1, where), train(start, "two", 2, where)
    assert all(a != b for a, b in zip(orders(one), orders(two), strict=True))
    if where != "generator in each epoch":
        assert all(a != b for n in range(12) for a, b in zip(one[n][1], two[n][1], strict=True))

    seen = {}
    for stop_at in (1, 4, 9):
        seen |= interrupted(start, "resumed", 1, where, stop_at=stop_at)
    rest = train(start, "resumed", 1, where)
    assert 8 not in rest
    assert seen | rest == one
    assert "the script now sets" not in capsys.readouterr().err


@pytest.mark.parametrize("where", ["before start", "after start", "each epoch"])
def test_any_one_library_is_enough_and_draws_after_it_do_not_matter(start, where):
    def with_draws(seed):
        set_seed(seed)
        numpy.random.rand(5000)
        random.getrandbits(500_000)

    setters = [with_draws, torch.manual_seed, numpy.random.seed, random.seed]
    runs = [train(start, str(n), 3, where, setter) for n, setter in enumerate(setters)]
    assert all(seen[5] == runs[0][5] for seen in runs)
    assert runs[0][5] != train(start, "none")[5]


def test_a_seed_before_start_decides_the_first_weights_with_the_runs_seed(start):
    one, two = (train(start, str(seed), seed, "before start") for seed in (1, 2))
    end_current_run()
    torch.manual_seed(1)
    start(dir="other", seed=5)
    assert len({one["init"], two["init"], noise()}) == 3


def test_a_seed_at_the_top_of_a_script_holds_for_all_its_runs(start):
    torch.manual_seed(1)
    drawn = []
    for folder in "ab":
        drawn.append([noise() for _ in start(dir=folder).steps(1)])
    end_current_run()
    assert drawn[0] == drawn[1] != [noise() for _ in start(dir="c").steps(1)]


def test_numpys_seed_counts_after_millions_of_draws(start):
    def with_draws(seed):
        numpy.random.seed(seed)
        numpy.random.rand(3_000_000)

    one, two = (train(start, str(seed), seed, "after start", with_draws) for seed in (1, 2))
    assert orders(one) != orders(two)


@pytest.mark.parametrize("where", ["before start", "after start", "each epoch", "generator"])
def test_the_saved_seed_wins_and_the_run_says_so(start, where, capsys):
    calm = train(start, "calm", 1, where)
    interrupted(start, "run", 1, where, stop_at=10)
    rest = train(start, "run", 7, where)

    assert (rest[10], rest[11]) == (calm[10], calm[11])
    assert rest["after fold 0"] == calm["after fold 0"]
    assert (rest["init"] == calm["init"]) == (where != "after start")
    assert capsys.readouterr().err.count("the script now sets the seed") == 1


def test_an_open_pass_keeps_its_seed(start):
    def batches(steps):
        run = start()
        torch.manual_seed(1)
        rest, seen = iter(run.loader(SAMPLES, 2, shuffle=True)), []
        seen += [next(rest).tolist() for _ in run.steps(2)]
        torch.manual_seed(2)
        return seen + [next(rest).tolist() for _ in run.steps(steps)]

    assert sorted(itertools.chain(*batches(1), *batches(4))) == SAMPLES


@pytest.mark.parametrize("seed", [None, 1])
def test_looking_at_data_before_the_loop_changes_nothing(start, seed):
    class SeedsItself:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            set_seed(index)
            return float(index)

    def draws(folder, looks):
        run = start(dir=folder)
        if seed:
            torch.manual_seed(seed)
        loader = run.loader(SeedsItself(), 2, shuffle=True)
        held = iter(run.loader(SeedsItself(), 2, training=False))
        if looks:
            next(iter(loader))
            run.evaluate(torch.mean, loader)
            next(held)
        return [(batch.tolist(), noise()) for _ in run.epochs(1) for batch in loader]

    assert draws("a", looks=True) == draws("b", looks=False)
