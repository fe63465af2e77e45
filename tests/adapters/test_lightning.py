"""Lightning's real trainer, killed at every point. `test_unchanged.py` has the supervised runs."""

import shutil

import pytest

from onward.jobs.fork import first_events, write_fork
from onward.runs.paths import RunPaths
from onward.runs.record import Parent, read_record
from onward.store.copying import copy_state
from tests.adapters.trials import Trials
from tests.faults.test_replay import contents

pytestmark = pytest.mark.slow

SOME = ["batch 2", "batch 6", "batch 8", "epoch 1"]


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    modules = ["lightning.pytorch", "pytorch_lightning"]
    trials = Trials(tmp_path_factory.mktemp("trials"), "with_lightning.py", modules)
    yield trials
    trials.close()


def test_a_kill_at_every_point_ends_as_plain_python_does(trials):
    arguments = {"accumulate_grad_batches": 2, "val_check_interval": 2}
    calm, killed = trials.assert_exact("all", arguments=arguments)
    assert killed.launches == 10 + 5 + 2 + 1 + 1  # batches, validations, epochs, the end, the last
    assert len(calm.report["table"]) == 1


def test_a_fork_leaves_its_parents_logs_and_checkpoints_alone(trials):
    trial = trials.attached(settings={"keep": "all"}).finish()
    logs = trial.folder / "lightning_logs"
    before = contents(logs / "version_0")
    run, fork = RunPaths(trial.folder / "parent"), RunPaths(trial.folder / "run")
    fork.root.rename(run.root)
    record = read_record(run.record)
    parent = Parent(str(run.root), record.created, 7)
    write_fork(fork, record, parent, copy_state(run, fork, 7), first_events([], parent, {}))

    trial.finish()

    assert contents(logs / "version_0") == before
    assert (logs / "version_1/metrics.csv").exists() and list(logs.glob("version_1/*/*.ckpt"))


def test_no_used_sample_is_read_again(trials):
    calm, killed = trials.assert_exact(["batch 8"])
    reads, again = calm.lines("reads"), killed.lines("reads")
    assert again[again.index("-") + 1 :] == reads[10 + 4 :]


@pytest.mark.parametrize(
    "options",
    [
        {"package": "pytorch_lightning", "generator": True},
        {"manual": True},
        {"two_loaders": True},
        {"stream": True},
        {"loader": {"num_workers": 1}},
        {"tunes": True},
        {"arguments": {"max_steps": 10, "max_epochs": -1, "enable_progress_bar": True}},
        {
            "loader": {"num_workers": 1, "persistent_workers": True},
            "arguments": {"num_sanity_val_steps": 0},
        },
    ],
    ids=str,
)
def test_other_ways_to_train(trials, options):
    trials.assert_exact(SOME, **options)


def test_loaders_that_are_made_anew_and_early_stopping(trials):
    arguments = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 9}
    kills = ["batch 8", "batch 12", "batch 16", "batch 18"]
    calm, _ = trials.assert_exact(kills, arguments=arguments, patience=3)
    assert calm.report["step"] == 20


@pytest.mark.parametrize("callback", ["averaging", "unfreezing"])
def test_callbacks_that_change_the_schedule_or_the_optimizer(trials, callback):
    kills = ["batch 8", "batch 13", "batch 20"]
    trials.assert_exact(kills, callback=callback, arguments={"max_epochs": 4})


def test_the_config_that_lightning_cli_has_saved_does_not_stop_a_restart(trials):
    calm, _ = trials.assert_exact(["batch 3"], callback="config")
    assert "config.yaml" in calm.report["files"]


def test_augmentation_is_that_of_an_undisturbed_run_with_any_workers(trials):
    options = {"as_plain": False, "augments": True, "arguments": {"limit_val_batches": 1}}
    here, _ = trials.assert_exact(SOME, **options)
    there, _ = trials.assert_exact(SOME, loader={"num_workers": 2}, **options)
    assert here.report["means"][0] == there.report["means"][0]


def test_the_scripts_own_checkpoint_gives_the_starting_state(trials):
    first = trials.plain(arguments={"max_epochs": 1}).folder
    options = {"resume": "last.ckpt", "arguments": {"max_epochs": 3}}
    calm, killed = (
        trials.prepare(options),
        trials.attached(["batch 2", "batch 4", "batch 8"], **options),
    )
    for trial in (calm, killed):
        shutil.copy(next(first.rglob("last.ckpt")), trial.folder)
        trial.finish()
    assert killed.report == calm.report, killed.output
    assert calm.report["step"] == 15


def test_a_stop_saves_and_the_same_script_goes_on(trials):
    trial = trials.attached(actions={"batch 7": "stop"}, settings={"save_every": "100steps"})
    assert trial.launch() == 75
    assert trial.events("checkpoint")[-1]["step"] == 7
    assert trial.finish().report == trials.plain().report


def test_a_fit_that_is_called_again_goes_on_where_it_stopped(trials):
    trial = trials.attached(actions={"batch 7": "interrupt"}, tries_again=True).finish()
    assert trial.report == trials.plain().report, trial.output
