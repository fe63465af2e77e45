import multiprocessing
import os
import random
import time
import weakref
from dataclasses import replace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onward import OnwardError, Shards, UsageError
from onward.data.batch import PassSpec
from onward.data.shard_workers import wait_for_load
from onward.data.spec import make_spec
from tests.data.training import (
    Noisy,
    assert_ranks_share_out,
    assert_resumes_everywhere,
    assert_stays_out,
    attempt,
    evaluated,
    indices,
    pieces_after_running_out,
    train,
)
from tests.faults.harness import wait_for

LENGTHS = [9, 1, 0, 2, 10]
ALL = [100 * shard + index for shard, length in enumerate(LENGTHS) for index in range(length)]


def load_noisy(shard):
    return Noisy(LENGTHS[shard], 100 * shard)


def shuffling(load=load_noisy, **options):
    return lambda run: run.loader(Shards(range(len(LENGTHS)), load), 4, shuffle=True, **options)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 7), st.booleans())
def test_borders_lose_and_repeat_nothing_wherever_a_pass_resumes(lengths, size, drop_last):
    def source():
        shards = Shards(range(len(lengths)), lambda n: range(100 * n, 100 * n + lengths[n]))
        return make_spec(shards, size, True, None, {"drop_last": drop_last}).source()

    def samples(batch):
        return [sample for lane in batch.lanes for sample in lane.data.tolist()]

    first, pass_spec = source(), PassSpec(0, 3, [10, 20], range(2))
    batches, states = [], []
    for batch in first.read(pass_spec):
        batches.append(samples(batch))
        states.append((first.state_dict(), batch.last))
    flat = [sample for batch in batches for sample in batch]
    assert len(set(flat)) == len(flat) == sum(lengths) - sum(lengths) % size * drop_last
    assert all(len(batch) == size for batch in batches[:-1])
    for done, (state, last) in enumerate(states, 1):
        assert not last or done == len(batches)
        again = source()
        again.load_state_dict(state)
        rest = replace(pass_spec, batches_done=done, samples_done=min(done * size, len(flat)))
        assert [samples(batch) for batch in again.read(rest)] == batches[done:]


def test_each_epoch_has_every_sample_once_in_its_own_order(start):
    whole = assert_resumes_everywhere(start, shuffling(), lanes=2)
    first, second = indices(whole, 0), indices(whole, 1)
    assert sorted(first) == sorted(second) == ALL
    assert [index // 100 for index in first] != [index // 100 for index in second]
    assert [index for index in first if index < 100] != list(range(9))


def test_workers_do_not_change_the_result(start):
    makes = [shuffling(num_workers=2), shuffling(), shuffling(num_workers=1)]
    assert train(start, makes, kills=[4, 8]) == train(start, shuffling())
    assert not multiprocessing.active_children()


def test_a_resume_opens_only_the_shards_that_are_left(start):
    opened = []

    def make(run):
        opened.clear()
        return run.loader(Shards(range(5), lambda n: opened.append(n) or Noisy(8, 100 * n)), 4)

    seen = {}
    attempt(start, make, seen, kill_at=5, epochs=1)
    attempt(start, make, seen, kill_at=6, epochs=1)
    assert opened[0] == 2
    attempt(start, make, seen, epochs=1)
    assert opened == [3, 4]


def test_two_shards_at_most_are_held_and_the_next_loads_meanwhile(start):
    storages, most = [], []

    def load(shard):
        most.append(1 + sum(storage() is not None for storage in storages))
        rows = torch.full((10, 4), float(shard))  # Its samples are views, which keep it alive.
        storages.append(weakref.ref(rows.untyped_storage()))
        return rows

    run = start()
    loader = run.loader(Shards(range(6), load), 4)
    for _ in run.epochs(1):
        for batch in loader:
            wait_for(lambda: len(storages) == min(batch[-1, 0] + 2, 6))  # noqa: B023
    assert max(most) == 2


def test_with_workers_each_shard_loads_once_in_one_of_two_processes(start, tmp_path):
    def load(shard):
        hosts = [host for host in trainer.children() if host.pid not in others]
        alive = sum(len(host.children()) for host in hosts)
        (tmp_path / f"loaded-{shard}-{os.getpid()}-{alive}").touch()
        return Noisy(8, shard * 100)

    run = start()
    loader = run.loader(Shards(range(4), load), 4, num_workers=3)
    trainer = psutil.Process()
    others = {child.pid for child in trainer.children()}
    for _ in run.epochs(1):
        for batch in loader:
            following = min(int(batch[0, 0]) // 100 + 1, 3)
            wait_for(lambda: list(tmp_path.glob(f"loaded-{following}-*")))  # noqa: B023
    loads = [path.name.split("-") for path in tmp_path.glob("loaded-*")]
    assert sorted(shard for _, shard, _, _ in loads) == ["0", "1", "2", "3"]
    assert max(int(alive) for *_, alive in loads) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_load_that_works_gives_signs_of_life(tmp_path, workers):
    def load(shard):
        while not (tmp_path / "sign").exists():
            sum(range(100_000))
        (tmp_path / "sign").unlink()
        return [shard]

    spec = make_spec(Shards([7, 8], load), 1, False, None, {"num_workers": workers})
    batches = spec.source((tmp_path / "sign").touch).read(PassSpec(0, 1, [2], [0]))
    assert [batch.lanes[0].data.item() for batch in batches] == [7, 8]


def test_a_load_that_sleeps_gives_none():
    looks, signs = iter([False, False, True]), []
    wait_for_load(lambda seconds: next(looks), lambda: signs.append(1))
    assert not signs


def test_a_holder_hands_over_any_tensor_as_it_is():
    def collate(_):
        small = torch.arange(24.0).view(1, 2, 3, 4)
        last = small.contiguous(memory_format=torch.channels_last)
        return [small, last, small.bfloat16(), small.sum(), torch.ones(100_000)]

    options = {"num_workers": 1, "collate_fn": collate}
    source = make_spec(Shards([2, 2, 2], range), 2, False, None, options).source()
    for batch in source.read(PassSpec(0, 1, [2], [0])):
        torch.testing.assert_close(batch.lanes[0].data, collate([]), check_stride=True)


def test_a_load_that_draws_is_seeded_and_does_not_run_beside_the_training(start, capsys):
    def load(shard):
        time.sleep(0.02)  # Beside the training, this would let a step draw first.
        return Noisy(5, 100 * random.randrange(1000))

    whole = train(start, shuffling(load), epochs=1)
    makes = [shuffling(load), shuffling(load, num_workers=1)]
    assert train(start, makes, kills=[3], epochs=1) == whole
    assert "draws random numbers" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_batch_holds_the_same_samples(start, workers):
    split = pieces_after_running_out(start, shuffling(num_workers=workers), fits=2)
    assert split == train(start, shuffling())


def test_a_batch_can_be_fetched_again_after_its_shard_is_gone():
    source = make_spec(Shards([0, 4], load_noisy), 4, True, None, {}).source()
    for batch in list(source.read(PassSpec(0, 1, [2], [0]))):
        assert torch.equal(torch.stack(source.samples_of(batch.lanes[0])), batch.lanes[0].data)


def test_ranks_share_out_the_lanes():
    shards = Shards(range(5), load_noisy)
    assert_ranks_share_out(lambda: make_spec(shards, 7, True, None, {}).source())


def test_evaluation_takes_each_sample_once_and_leaves_the_training_alone(start):
    run, seen = start(), []
    loader = shuffling(drop_last=True)(run)
    for _ in run.epochs(1):
        for batch in loader:
            seen += batch[:, 0].tolist()
            assert evaluated(run, loader) == ALL
    assert len(set(seen)) == 20


def test_unreadable_samples_are_named_with_their_shard(start, capsys):
    class Flawed(Noisy):
        def __getitem__(self, index):
            if index == 1:  # once within a shard, and once in a batch across the border
                raise OSError("bad line")
            return super().__getitem__(index)

    def shards(kind):
        return Shards(["a", "b"], lambda name: kind(6, 10 * (name == "b")))

    seen = train(start, lambda run: run.loader(shards(Flawed), 4), epochs=1)
    assert_stays_out(shards(Noisy), {0: [1], 1: [3]}, seen)
    assert indices(seen, 0) == [0, 2, 3, 4, 5, 10, 12, 13, 14, 15]
    said = capsys.readouterr().err
    assert "sample a[1] of train cannot" in said
    assert "sample b[1] of train cannot" in said


def test_changed_shards_are_announced(start, capsys):
    def make(paths, length):
        return lambda run: run.loader(Shards(paths, lambda _: Noisy(length)), 4)

    attempt(start, make(["a", "b"], 8), {}, kill_at=1)
    attempt(start, make(["a", "b", "c"], 12), {})
    said = capsys.readouterr().err
    assert "the shards are not those" in said
    assert "the shard a has changed from 8 samples to 12" in said


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_that_cannot_be_loaded_fails_the_run_when_its_turn_comes(start, workers):
    seen = {}

    def make(run):
        return run.loader(Shards([1, 0], lambda n: Noisy(8 // n)), 4, num_workers=workers)

    with pytest.raises(OnwardError, match="The shard 0 cannot be loaded: ZeroDivisionError"):
        attempt(start, make, seen)
    assert len(seen) == 2


def test_an_error_in_a_worker_reaches_the_loop(start):
    with pytest.raises(ZeroDivisionError):
        train(start, shuffling(lambda _: Noisy(8), num_workers=1, collate_fn=lambda _: 1 / 0))


def test_wrong_arguments_are_explained(start, tmp_path):
    for paths, load, message in [
        (tmp_path, list, "expected a list of paths"),
        (tmp_path.glob("*.nothing"), list, "no paths"),
        ([tmp_path / "gone"], list, "does not exist"),
        (["a"], None, "expected a function"),
        (["a"], iter, "load returned a str_"),
    ]:
        with pytest.raises(UsageError, match=message):
            list(start().loader(Shards(paths, load), 2))
