"""A loop that is written with the real Accelerate, killed at every point."""

import pytest

from tests.adapters.trials import Trials

pytestmark = pytest.mark.slow

SOME = ["batch 3", "batch 6", "batch 9", "validation 1"]
OFTEN = {"save_every": "1steps"}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    modules = ["onward.adapters.accelerate"]
    trials = Trials(tmp_path_factory.mktemp("trials"), "with_accelerate.py", modules)
    yield trials
    trials.close()


def assert_exact(trials, kills, as_plain=True, **options):
    """The script starts the run itself, after it has set its seed and drawn from it."""
    calm = trials.plain(**options) if as_plain else trials.plain(settings=OFTEN, **options)
    killed = trials.prepare({**options, "settings": OFTEN}, kills).finish()
    assert killed.launches > (3 if kills == "all" else len(kills))
    assert [line for line in killed.warnings if "code that is no script" not in line] == []
    assert killed.report == calm.report
    return calm, killed


def test_a_kill_at_every_point_ends_as_plain_python_does(trials):
    _, killed = assert_exact(trials, "all")
    assert killed.launches == 10 + 2 + 1 + 1  # batches, validations, the end, the last


def test_no_used_sample_is_read_again(trials):
    calm, killed = assert_exact(trials, ["batch 9"])
    reads, again = calm.lines("reads"), killed.lines("reads")
    assert again[again.index("-") + 1 :] == reads[10 + 4 :]


@pytest.mark.parametrize(
    "options",
    [
        {"config": {"use_seedable_sampler": True}, "anew": True},
        {"zipped": True},
        {"stream": True},
        {"loader": {"num_workers": 1, "persistent_workers": True}},
        {"augments": True, "as_plain": False},
    ],
    ids=str,
)
def test_other_ways_to_read(trials, options):
    assert_exact(trials, SOME, **options)


def test_a_stop_waits_for_the_accumulated_step(trials):
    trial = trials.prepare({"settings": {}, "actions": {"batch 3": "stop"}})
    assert trial.launch() == 75
    assert trial.events("checkpoint")[-1]["step"] == 4
    assert trial.finish().report == trials.plain().report


def test_a_pass_that_outlasts_its_epoch(trials):
    assert_exact(trials, ["batch 7", "batch 9", "batch 14", "batch 16"], cycled=3)
