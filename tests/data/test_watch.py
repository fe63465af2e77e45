"""Data sets that the script changes, between passes and within them."""

import contextlib
import os
import types

import pytest
import torch

from onward import Shards
from tests.data.training import Killed

OFFSET = 0


class Rows:
    def __init__(self):
        self.labels = torch.zeros(6)
        self.transforms = {"scale": types.SimpleNamespace(strength=0)}

    def __len__(self):
        return 6

    def __getitem__(self, index):
        values = [self.labels[index], self.transforms["scale"].strength, OFFSET, os.getpid()]
        return torch.tensor(values, dtype=torch.float64)


def indexed(rows):
    return rows


def in_shards(rows):
    return Shards([0], lambda _: rows)


class Streamed:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(self.rows.__getitem__, range(6))


PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize("source", [indexed, in_shards, Streamed])
def test_a_change_between_passes_reaches_persistent_workers(start, monkeypatch, capsys, source):
    run, rows, seen = start(), Rows(), []
    train = run.loader(source(rows), 2, **PERSISTENT)
    val = run.loader(source(rows), 6, training=False, **PERSISTENT)
    for epoch in run.epochs(5):
        if epoch == 1:
            rows.labels[5] = 1
        if epoch == 2:
            rows.transforms["scale"].strength = 2
        if epoch == 3:
            monkeypatch.setitem(globals(), "OFFSET", 3)
        seen.append([list(loader)[-1][-1].tolist() for loader in (train, val)])

    for by_epoch in zip(*seen, strict=True):
        values, pids = [row[:3] for row in by_epoch], [row[3] for row in by_epoch]
        assert values == [[0, 0, 0], [1, 0, 0], [1, 2, 0], [1, 2, 3], [1, 2, 3]]
        assert (pids[3] == pids[4]) == (source is indexed)
    assert "not be exact" not in capsys.readouterr().err


class WithState(Streamed):
    done = 0

    def __iter__(self):
        while self.done < 6:
            self.done += 1
            yield self.rows[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [indexed, in_shards, Streamed, WithState])
def test_a_change_between_passes_outlives_a_restart(start, source, workers):
    def attempt(kill_at):
        run, rows, others = start(save_every="1step"), Rows(), Rows()
        train = run.loader(source(rows), 2, num_workers=workers)
        val = run.loader(source(others), 6, training=False, num_workers=workers)
        for epoch in run.epochs(3):
            for data in [rows, others] if epoch == 1 else []:
                data.labels[5], data.transforms["scale"].strength = 1, 2
            for batch in train:
                if run.step == kill_at:
                    raise Killed
                last = batch
        return last[-1, :2].tolist(), next(iter(val))[-1, :2].tolist()

    for step in (6, 7):
        with contextlib.suppress(Killed):
            attempt(step)
    assert attempt(None) == ([1, 2], [1, 2])


def test_a_transform_that_is_replaced_in_a_stream_is_named(start, capsys):
    run, stream = start(), Streamed(Rows())
    stream.transform = indexed
    train = run.loader(stream, 2)
    for _ in run.epochs(3):
        list(train)
        stream.transform = in_shards
    assert capsys.readouterr().err.count("has replaced dataset.transform in a stream") == 1


@pytest.mark.parametrize("source", [indexed, Streamed])
def test_a_global_that_the_data_set_does_not_use_is_no_change(start, monkeypatch, capsys, source):
    run, pids = start(), set()
    train = run.loader(source(Rows()), 2, **PERSISTENT)
    for _ in run.epochs(2):
        for batch in train:
            monkeypatch.setitem(globals(), "last_batch", batch)
            pids.add(batch[0, 3].item())
    assert len(pids) == (1 if source is indexed else 2)
    assert "not be exact" not in capsys.readouterr().err


def test_a_look_before_the_loop_does_not_undo_a_change_to_a_stream(start):
    run, stream = start(), Streamed(Rows())
    stream.strong = True
    train = run.loader(stream, 2)
    next(iter(train))
    for _ in run.epochs(1):
        stream.strong = False
        assert [stream.strong for _ in train] == [False] * 3


@pytest.mark.parametrize(
    ("source", "workers", "resume_at", "is_named"),
    [
        (indexed, 1, "step", True),
        (indexed, 0, "step", False),
        (indexed, 1, "epoch", False),
        (in_shards, 1, "step", True),
        (Streamed, 0, "step", True),
        (Streamed, 1, "step", True),
    ],
)
def test_a_change_in_each_step_is_named_once_where_it_cannot_be_exact(
    start, capsys, source, workers, resume_at, is_named
):
    run, rows = start(resume_at=resume_at), Rows()
    train = run.loader(source(rows), 2, num_workers=workers)
    for _ in run.epochs(2):
        for _ in train:
            rows.transforms["scale"].strength += 1
    said = capsys.readouterr().err
    assert said.count("transforms['scale'].strength changes within a pass") == is_named
    assert ("--resume-at epoch" in said) == is_named


@pytest.mark.parametrize("matters", [False, True])
def test_a_counter_in_a_worker_is_named_if_it_changes_the_samples(start, capfd, matters):
    class Counting(Rows):
        def __getitem__(self, index):
            self.reads += 1
            return self.reads if matters else index

    run, rows = start(), Counting()
    rows.reads = 0
    train = run.loader(rows, 3, num_workers=1)
    seen = [torch.cat(list(train)).tolist() for _ in run.epochs(2)]
    assert seen == [[index + matters for index in range(6)]] * 2
    assert capfd.readouterr().err.count("changes dataset.reads") == matters
