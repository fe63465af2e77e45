"""Streams whose passes depend on more than their own attributes."""

import itertools
import random

import pytest
import torch
import webdataset

from tests.data.test_stream import ALL, KeepsItsPlace, streaming
from tests.data.training import assert_resumes_everywhere, attempt, indices, noisy, train


class Stage:
    def __init__(self):
        self.passes, self.order = 0, list(ALL)

    def run(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return map(noisy, self.order)


class Pipeline:
    def __init__(self, begin):
        self.stages = {"only": [begin]}

    def __iter__(self):
        return iter(self.stages["only"][0]())


def counting_in_a_closure():
    passes = 0

    def begin():
        nonlocal passes
        passes += 1
        return map(noisy, random.Random(passes).sample(ALL, 10))

    return begin


@pytest.mark.parametrize("begin", [lambda: Stage().run, counting_in_a_closure])
def test_state_deep_in_a_stream_is_set_back_for_the_replay(start, begin, capsys):
    whole = assert_resumes_everywhere(start, streaming(lambda: Pipeline(begin())), epochs=3)
    assert indices(whole, 0) == [int(row[0]) for row in begin()()] != indices(whole, 1)
    assert "not be exact" not in capsys.readouterr().err


PIPELINES = {
    "seeded": lambda shards: webdataset.WebDataset(
        shards, shardshuffle=4, detshuffle=True, seed=1
    ).compose(webdataset.detshuffle(6, 3, seed=1)),
    "unseeded": lambda shards: webdataset.WebDataset(shards, shardshuffle=4).shuffle(6),
    "resampled": lambda shards: (
        webdataset.WebDataset(shards, shardshuffle=False, resampled=True).shuffle(6).with_epoch(12)
    ),
}


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", PIPELINES)
def test_webdataset_resumes_exactly(start, tmp_path, capsys, kind, workers):
    shards = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(shards):
        with webdataset.TarWriter(path) as file:
            for index in range(4 * number, 4 * number + 4):
                file.write({"__key__": str(index), "cls": index})

    def stream():
        return PIPELINES[kind](shards).decode().map(lambda sample: noisy(sample["cls"]))

    make = streaming(stream, num_workers=workers)
    whole = train(start, make)
    assert train(start, make, kills=[2, 4, 5]) == whole
    assert indices(whole, 0) != indices(whole, 1) or (workers and kind == "seeded")
    assert "not be exact" not in capsys.readouterr().err


class SeedsItself:
    def __iter__(self):
        return (torch.tensor([random.Random().random()]) for _ in ALL)


class CarriesAnIterator:
    def __init__(self):
        self.rest = itertools.count()

    def __iter__(self):
        return map(noisy, itertools.islice(self.rest, 10))


class ShufflesALongList:
    def __init__(self):
        self.files = list(range(60_000))

    def __iter__(self):
        random.shuffle(self.files)
        return map(noisy, self.files[:10])


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (SeedsItself, "SeedsItself gives other samples"),
        (CarriesAnIterator, "the iterator dataset.rest"),
        (ShufflesALongList, "reorders dataset.files"),
    ],
)
def test_what_a_replay_cannot_repeat_is_named_once_in_the_undisturbed_run(
    start, capsys, stream, words
):
    attempt(start, streaming(stream), {}, epochs=3)
    assert capsys.readouterr().err.count(words) == 1


class JittersUnsaved(KeepsItsPlace):
    def __init__(self):
        super().__init__()
        self.steps = {"jitter": random.Random(0)}

    def __iter__(self):
        return (row + self.steps["jitter"].random() for row in super().__iter__())


def test_a_generator_that_a_streams_state_leaves_out_is_kept(start):
    make = streaming(JittersUnsaved, 2)
    assert train(start, make, kills=[1, 3], epochs=1) == train(start, make, epochs=1)


def test_a_generator_that_a_stream_with_state_shares_with_the_loop_is_named(start, capsys):
    run, stream = start(), JittersUnsaved()
    for _ in run.epochs(1):
        for _ in run.loader(stream, 2):
            stream.steps["jitter"].random()
    assert capsys.readouterr().err.count("draw from dataset.steps['jitter']") == 1
