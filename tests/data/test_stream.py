import itertools
import json
import random
import time

import pytest
import torch
from torch.utils import data

from onward import OnwardError, UsageError
from onward.data.batch import PassSpec
from onward.data.spec import make_spec
from tests.data.training import (
    assert_ranks_share_out,
    assert_resumes_everywhere,
    assert_stays_out,
    attempt,
    evaluated,
    indices,
    noisy,
    pieces_after_running_out,
    train,
)

ALL = list(range(10))


def own_share(items):
    info = data.get_worker_info()
    if not info:
        return items
    return items[:7] if info.id == 0 and info.num_workers > 1 else items[7 * info.id :]


class Plain:
    def __init__(self, count=10):
        self.count = count

    def __iter__(self):
        return map(noisy, random.sample(range(self.count), self.count))


class WithHiddenState(data.IterableDataset):
    def __init__(self):
        self.order, self.generator = list(ALL), random.Random()

    def __iter__(self):
        self.generator.shuffle(self.order)
        yield from map(noisy, self.order)


class SharedOut(data.IterableDataset):
    def __iter__(self):
        yield from map(noisy, own_share(ALL))


class KeepsItsPlace(data.IterableDataset):
    """It goes on from its position, which it resets at the end."""

    def __init__(self):
        self.position, self.laps, self.reads = 0, 0, []

    def __iter__(self):
        items = own_share(random.Random(self.laps).sample(ALL, 10))
        while self.position < len(items):
            self.position += 1
            self.reads.append(items[self.position - 1])
            yield noisy(self.reads[-1])
        self.position, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"position": self.position, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


class BeginsAnew:
    """It begins at the top, unless a state has just been loaded."""

    first = 0

    def __iter__(self):
        self.position, self.first = self.first, 0
        for index in ALL[self.position :]:
            self.position += 1
            yield noisy(index)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.first = state["position"]


def streaming(stream, size=4, **options):
    return lambda run: run.loader(stream(), size, **options)


@pytest.mark.parametrize("stream", [Plain, WithHiddenState, KeepsItsPlace, BeginsAnew])
def test_a_stream_resumes_at_every_step(start, stream, capsys):
    whole = assert_resumes_everywhere(start, streaming(stream), lanes=2)
    assert sorted(indices(whole, 0)) == sorted(indices(whole, 1)) == ALL
    assert (indices(whole, 0) == indices(whole, 1)) == (stream is BeginsAnew)
    said = capsys.readouterr().err
    assert ("replaying 2 batches" in said) != hasattr(stream, "state_dict")
    assert "not exact" not in said


def test_a_stream_with_state_reads_no_used_sample_again(start):
    stream, seen = KeepsItsPlace(), {}
    attempt(start, streaming(KeepsItsPlace, 2), seen, kill_at=3, epochs=1)
    attempt(start, streaming(lambda: stream, 2), seen, epochs=1)
    assert stream.reads == indices(seen, 0)[6:]


def test_after_a_break_a_stream_with_state_goes_on_and_loses_nothing(start):
    whole = assert_resumes_everywhere(start, streaming(KeepsItsPlace), per_epoch=2)
    assert sorted(indices(whole, 0) + indices(whole, 1)) == ALL


def test_a_look_before_the_loop_changes_nothing(start):
    for stream in (KeepsItsPlace, WithHiddenState):

        def make(run, stream=stream):
            loader = run.loader(stream(), 4)
            next(iter(loader))
            return loader

        assert train(start, make, kills=[1, 4]) == train(start, streaming(stream))


def test_a_generator_goes_on_from_pass_to_pass(start):
    make = streaming(lambda: (noisy(index) for index in itertools.count()))
    whole = assert_resumes_everywhere(start, make, per_epoch=2, epochs=3)
    assert [index for epoch in range(3) for index in indices(whole, epoch)] == list(range(24))


def test_a_generator_resumes_after_a_look_before_the_loop(start, capsys):
    def make(run):
        loader = run.loader((noisy(index) for index in itertools.count()), 4)
        next(iter(loader))
        return loader

    assert train(start, make, kills=[3], per_epoch=2) == train(start, make, per_epoch=2)
    assert "replaying 4 batches" in capsys.readouterr().err


def test_a_generator_that_is_used_up_is_not_taken_for_an_empty_epoch(start):
    with pytest.raises(UsageError, match="can be read only once"):
        train(start, streaming(lambda: map(noisy, ALL)))


def test_a_stream_that_does_not_share_itself_out_is_not_repeated_by_workers(start):
    assert train(start, streaming(Plain, num_workers=2), kills=[2]) == train(
        start, streaming(Plain)
    )


@pytest.mark.parametrize("stream", [SharedOut, KeepsItsPlace])
def test_a_stream_resumes_with_workers_and_keeps_their_number(start, stream, capsys):
    whole = train(start, streaming(stream, 2, num_workers=2))
    assert sorted(indices(whole, 0)) == sorted(indices(whole, 1)) == ALL
    makes = [streaming(stream, 2, num_workers=count) for count in (2, 0, 3, 2, 2)]
    assert train(start, makes, kills=[1, 5, 6, 8]) == whole
    assert "num_workers stays at 2" in capsys.readouterr().err


def test_worker_init_fn_may_share_the_stream_out(start):
    class Range(data.IterableDataset):
        def __iter__(self):
            return map(noisy, self.mine)

    def prepare(number):
        data.get_worker_info().dataset.mine = ALL[number::2]

    def make(run):
        return run.loader(data.DataLoader(Range(), 2, num_workers=2, worker_init_fn=prepare))

    assert indices(train(start, make, kills=[3], epochs=1), 0) == [0, 2, 1, 3, 4, 6, 5, 7, 8, 9]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_batch_holds_the_same_samples(start, workers):
    class Records(Plain):
        def __iter__(self):
            return ({"row": row} for row in super().__iter__())

    def collate(records):
        return torch.stack([record.pop("row") for record in records])

    make = streaming(Records, num_workers=workers, collate_fn=collate)
    assert pieces_after_running_out(start, make, fits=2) == train(start, streaming(Plain))


def test_ranks_share_out_the_lanes():
    assert_ranks_share_out(lambda: make_spec(Plain(13), 4, False, None, {}).source())


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluation_takes_each_sample_once_and_in_order(start, workers):
    run = start()
    loader = run.loader(SharedOut(), 4, training=False, drop_last=True, num_workers=workers)
    assert evaluated(run, loader) == evaluated(run, loader) == ALL


def test_evaluating_the_training_stream_does_not_move_it(start):
    run, seen = start(), []
    loader = run.loader(KeepsItsPlace(), 2)
    for _ in run.epochs(1):
        for batch in loader:
            seen += batch[:, 0].tolist()
            assert sorted(evaluated(run, loader)) == ALL
    assert sorted(seen) == ALL


def test_an_unreadable_sample_is_left_out_also_on_a_replay(start, capsys):
    def parse(index):
        return noisy(index + 0 // (index != 5))

    seen = train(start, streaming(lambda: map(parse, ALL)), epochs=1)
    assert_stays_out(map(noisy, ALL), {1: [1]}, seen)
    assert indices(seen, 0) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert "sample 5 of train cannot be read" in capsys.readouterr().err


def test_a_generator_that_raises_does_not_end_the_pass_quietly(start):
    class Dying:
        def __iter__(self):
            return itertools.islice((noisy(1 // (5 - index)) for index in ALL), 99)

    with pytest.raises(ZeroDivisionError):
        train(start, streaming(Dying))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_replay_gives_signs_of_life(workers):
    class Slow:
        def __iter__(self):
            return (time.sleep(0.06) or index for index in own_share(ALL))

    def source(signs):
        spec = make_spec(Slow(), 1, False, None, {"num_workers": workers})
        return spec.source(lambda: signs.append(1))

    first, again = source([]), source(signs := [])
    batches = first.read(PassSpec(0, 1, [2], [0]))
    list(itertools.islice(batches, 7))
    again.load_state_dict(first.state_dict())
    rest = again.read(PassSpec(0, 1, [2], [0], True, 7, 7))
    assert [b.lanes[0].data.item() for b in rest] == [b.lanes[0].data.item() for b in batches]
    assert signs


def test_a_replay_that_finds_other_data_says_so(start, capsys):
    attempt(start, streaming(lambda: Plain(20)), {}, kill_at=3)
    with pytest.raises(OnwardError, match="has ended after 2 batches"):
        attempt(start, streaming(lambda: Plain(8)), {})
    assert "this resume is not exact" in capsys.readouterr().err


@pytest.mark.parametrize(("workers", "shuffle"), [(0, False), (2, False), (0, True), (2, True)])
def test_a_hugging_face_stream_over_local_files(
    start, tmp_path, monkeypatch, capsys, workers, shuffle
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or each use is reported to the hub.
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    files = [str(tmp_path / f"{number}.jsonl") for number in range(4)]
    for number, name in enumerate(files):
        with open(name, "w") as file:
            file.writelines(json.dumps({"id": 5 * number + i}) + "\n" for i in range(5))

    def stream():
        rows = datasets.load_dataset(
            "json", data_files=files, split="train", streaming=True, cache_dir=tmp_path / "cache"
        )
        return rows.shuffle(seed=1, buffer_size=6) if shuffle else rows

    def collate(rows):
        return torch.stack([noisy(row["id"]) for row in rows])

    make = streaming(stream, num_workers=workers, collate_fn=collate)
    whole = train(start, make)
    assert sorted(indices(whole, 0)) == sorted(indices(whole, 1)) == list(range(20))
    assert train(start, make, kills=[1, 3, len(whole) // 2, 8]) == whole
    assert ("shuffle buffer" in capsys.readouterr().err) == shuffle
