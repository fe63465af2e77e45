"""Keras's real `fit`, killed at every point."""

import pytest

from tests.adapters.trials import Trials

pytestmark = pytest.mark.slow

EAGER = {"run_eagerly": True}  # Each launch then saves the time to compile.


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    trials = Trials(tmp_path_factory.mktemp("trials"), "with_keras.py", ["onward.adapters.keras"])
    yield trials
    trials.close()


def test_a_kill_at_every_point_ends_as_plain_python_does(trials):
    kills = [*(f"batch {number}" for number in range(1, 7)), "validation 4", "epoch 3", "after"]
    calm, _ = trials.assert_exact(kills, fit={"epochs": 9, "batch_size": 6})
    assert len(calm.report["histories"][0]["loss"]) == 3  # It has stopped early.


def test_fine_tuning_after_a_recompile(trials):
    trials.assert_exact(
        ["batch 5", "batch 8"], fine_tunes=True, fit={"batch_size": 6}, compile=EAGER
    )


def test_a_py_dataset_is_skipped_by_index(trials):
    calm, killed = trials.assert_exact(["batch 7"], data="indexed")
    reads, again = calm.lines("reads"), killed.lines("reads")
    last = again[len(again) - again[::-1].index("-") :]
    assert last == reads[:3] + reads[-2:]  # Keras's two for the shapes, and the one to compile for


def test_augmentation_is_that_of_an_undisturbed_run_with_any_workers(trials):
    options = {"data": "indexed", "augments": True, "compile": EAGER}
    options |= {"fit": {"steps_per_epoch": 3}}
    calm = trials.attached(**options).finish()
    loader = {"workers": 2, "use_multiprocessing": True}
    killed = trials.attached(["batch 5"], loader=loader, **options).finish()
    assert killed.report == calm.report


@pytest.mark.parametrize(
    ("kills", "options"),
    [
        (["batch 3", "validation 4", "batch 7"], {"data": "shuffled", "compile": EAGER}),
        (
            ["batch 3"],
            {
                "data": "endless",
                "fit": {"steps_per_epoch": 4},
                "compile": {"steps_per_execution": 2},
            },
        ),
    ],
    ids=["shuffled", "endless"],
)
def test_a_seeded_tf_data_pipeline_is_exact(trials, kills, options):
    trials.assert_exact(kills, **options)


def test_a_stop_saves_and_what_is_inexact_is_said(trials):
    options = {"data": "drawing", "kernel_noise": True, "actions": {"batch 2": "stop"}}
    trial = trials.attached(settings={"save_every": "100steps"}, **options)
    assert trial.launch() == 75
    assert trial.events("checkpoint")[-1]["step"] == 2
    assert "not be exact: the tf.data pipeline draws random numbers" in trial.output
    assert "not be exact: the model draws with tf.random" in trial.output
