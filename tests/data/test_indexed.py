import os
import random

import pytest
import torch
from torch.utils import data

from onward import UsageError
from onward.data.spec import make_spec
from tests.data.training import (
    Noisy,
    assert_ranks_share_out,
    assert_resumes_everywhere,
    assert_stays_out,
    attempt,
    indices,
    pieces_after_running_out,
    train,
)


def shuffling(dataset=lambda: Noisy(10), **options):
    return lambda run: run.loader(dataset(), 4, shuffle=True, **options)


def test_each_epoch_has_every_sample_once_in_its_own_order(start):
    whole = assert_resumes_everywhere(start, shuffling(), lanes=2)
    assert sorted(indices(whole, 0)) == sorted(indices(whole, 1)) == list(range(10))
    assert indices(whole, 0) != indices(whole, 1)
    assert len({row[1] for _, rows in whole.values() for row in rows}) == 20


def test_no_used_sample_is_read_again(start):
    dataset, seen = Noisy(10), {}
    attempt(start, shuffling(), seen, kill_at=2, epochs=1)
    attempt(start, shuffling(lambda: dataset), seen, epochs=1)
    # The list is the data set's state, and so comes back with the eight reads from before.
    assert dataset.reads == indices(seen, 0)


class WithOwnGenerator(Noisy):
    def __init__(self):
        super().__init__(10)
        self.transforms = [random.Random()]

    def __getitem__(self, index):
        return super().__getitem__(index) + self.transforms[0].random() / 2


def test_workers_do_not_change_the_result(start):
    makes = [
        shuffling(WithOwnGenerator, num_workers=2),
        shuffling(WithOwnGenerator),
        shuffling(WithOwnGenerator, num_workers=2, persistent_workers=True),
    ]
    whole = train(start, makes[1], epochs=3)
    assert train(start, makes, kills=[2, 4], epochs=3) == whole


def test_a_spawned_worker_gives_the_same_result(start):
    spawned = shuffling(num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    assert train(start, spawned) == train(start, shuffling())


def test_persistent_workers_begin_anew_after_a_break(start):
    persistent = shuffling(num_workers=2, persistent_workers=True)
    assert train(start, persistent, per_epoch=1) == train(start, shuffling(), per_epoch=1)


def test_worker_init_fn_sees_the_scripts_own_data_set(start):
    def prepare(number):
        data.get_worker_info().dataset.first = 100 * (number + 1)

    seen = train(start, lambda run: run.loader(Noisy(4), 2, num_workers=2, worker_init_fn=prepare))
    assert indices(seen, 0) == [100, 101, 202, 203]


def test_a_dataloader_is_taken_over_with_its_settings(start, capsys):
    class Named(data.DataLoader):
        title = "mine"

        def __iter__(self):
            raise NotImplementedError

    def make(run):
        loader = run.loader(Named(Noisy(10), 4, shuffle=True, drop_last=True))
        assert (loader.title, len(loader)) == ("mine", 2)
        return loader

    assert train(start, make, kills=[1]) == train(start, shuffling(drop_last=True))
    assert "has its own __iter__" in capsys.readouterr().err


def test_a_batch_size_given_later_turns_on_collating(start):
    batch = next(iter(start().loader(data.DataLoader(Noisy(10), batch_size=None), 4)))
    assert batch.shape == (4, 4)


def test_a_split_batch_holds_the_same_samples(start):
    assert pieces_after_running_out(start, shuffling(), fits=2) == train(start, shuffling())


def test_ranks_share_out_the_lanes():
    assert_ranks_share_out(lambda: make_spec(Noisy(13), 4, True, None, {}).source())


def test_an_unreadable_sample_is_named_and_stays_out_on_a_replay(start, capsys):
    class Flawed(Noisy):
        def __getitem__(self, index):
            if index == 5:
                raise OSError("bad file")
            return super().__getitem__(index)

    seen = train(start, lambda run: run.loader(Flawed(10), 4), epochs=1)
    assert_stays_out(Noisy(10), {1: [1]}, seen)
    assert indices(seen, 0) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert "sample 5 of train cannot be read: OSError: bad file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (os.curdir, {}, "was given a str"),
        (torch.nn.ReLU(), {}, "was given a ReLU"),
        ([1], {"batch_size": 0}, "batch_size is 0"),
        ([1], {"num_workers": -1}, "num_workers is -1"),
        ([1], {"num_worker": 1}, "Did you mean 'num_workers'"),
        ([1], {"sampler": [0], "shuffle": True}, "both a sampler and shuffle"),
        (iter([1]), {"shuffle": True}, "shuffle=True cannot apply"),
        (iter([1]), {"sampler": [0]}, "takes no sampler"),
    ],
)
def test_wrong_arguments_are_explained(start, source, options, message):
    with pytest.raises(UsageError, match=message):
        start().loader(source, **options)
