"""Transformers' real trainers, killed at every point. `test_unchanged.py` has `onward run`."""

import shutil

import pytest

from tests.adapters.trials import Trials

pytestmark = pytest.mark.slow

SAVING = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
SAVING |= {"load_best_model_at_end": True, "save_total_limit": 2}
WORKERS = {"dataloader_num_workers": 1}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    modules = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"]
    modules += ["trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "sentence_transformers"]
    trials = Trials(tmp_path_factory.mktemp("trials"), "with_transformers.py", modules)
    yield trials
    trials.close()


def test_a_kill_at_every_point_ends_as_plain_python_does(trials):
    arguments = SAVING | {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_on_start": True}
    arguments |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}}
    calm, killed = trials.assert_exact("all", arguments=arguments)
    assert killed.launches == 6 + 4 + 3 + 2 + 1  # steps, evaluations, saves, the ends, the last
    assert (
        calm.report["best"]
        and len({row.get("learning_rate") for row in calm.report["history"]}) > 2
    )


def test_no_used_sample_is_read_again(trials):
    calm, killed = trials.assert_exact(["step 5"])
    reads, again = calm.lines("reads"), killed.lines("reads")
    assert again[again.index("-") + 1 :] == reads[10 + 4 :]


def test_a_restart_logs_to_the_same_tensorboard_folder(trials):
    killed = trials.attached(["step 3"], board=True).finish()
    assert killed.launches == 2
    assert len(list(killed.folder.glob("out/runs/*"))) == 1


def test_early_stopping_and_grouping_by_length(trials):
    arguments = SAVING | {"train_sampling_strategy": "group_by_length", "num_train_epochs": 9}
    calm, _ = trials.assert_exact(
        ["step 3", "step 5", "step 6"], arguments=arguments, stops_early=True
    )
    assert calm.report["counts"]["steps"] == 6


def test_lora_with_workers_that_last(trials):
    arguments = WORKERS | {"dataloader_persistent_workers": True, "eval_strategy": "epoch"}
    arguments |= {"num_train_epochs": 3}
    trials.assert_exact(["step 2", "step 4", "step 5", "step 8"], arguments=arguments, lora=True)


@pytest.mark.parametrize("arguments", [{}, WORKERS])
def test_a_shuffled_stream(trials, arguments):
    arguments = arguments | {"max_steps": 8}
    trials.assert_exact(["step 2", "step 4", "step 6"], arguments=arguments, stream=True)


@pytest.mark.parametrize(("arguments", "seed"), [({}, None), ({}, 7), (WORKERS, 7)])
def test_masks_come_out_as_in_an_undisturbed_run(trials, arguments, seed):
    collator = {"mlm": True, "mlm_probability": 0.7, "seed": seed}
    trials.assert_exact(
        ["step 2", "step 6"], as_plain=False, arguments=arguments, collator=collator
    )


@pytest.mark.parametrize("trainer", ["sft", "dpo", "sentences"])
def test_trainers_that_are_built_on_it(trials, trainer):
    trials.assert_exact(["step 2", "step 4", "step 6"], trainer=trainer)


def test_each_of_two_fits_is_made_once(trials):
    trials.assert_exact(["after", "step 8", "after both"], twice=True, arguments=SAVING)


def test_the_scripts_own_checkpoint_gives_the_starting_state(trials, tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    first = trials.plain(arguments=arguments | {"save_total_limit": None}).folder
    options = {"arguments": arguments, "resume": True}
    calm, killed = trials.prepare(options), trials.attached("all", **options)
    for trial in (calm, killed):
        shutil.copytree(first / "out/checkpoint-1", trial.folder / "out/checkpoint-1")
        trial.finish()
    assert killed.launches > 8
    assert killed.report == calm.report, killed.output


def test_a_script_that_looks_for_its_last_checkpoint_is_not_misled(trials):
    trials.assert_exact(["save 2", "step 4", "save 4"], arguments=SAVING, resume="last")


@pytest.mark.parametrize("arguments", [{}, {"label_smoothing_factor": 0.1}])
def test_a_batch_that_does_not_fit_is_split_with_no_sample_lost(trials, arguments):
    arguments = arguments | {"per_device_train_batch_size": 5, "optim": "sgd"}
    whole = trials.plain(arguments=arguments, fits=99, dropout=False)
    split = trials.attached(arguments=arguments, fits=16, dropout=False)
    while split.launch():
        assert "did not fit" in split.output and split.launches < 8, split.output
    for found, expected in zip(split.report["values"], whole.report["values"], strict=True):
        assert found == pytest.approx(expected, abs=1e-6)
    assert split.events("out_of_memory")


def test_a_loss_that_does_not_add_up_is_not_split(trials):
    trial = trials.attached(arguments={"per_device_train_batch_size": 5}, fits=16, sums=True)
    assert trial.launch() == 1
    assert "was not split" in trial.output
    assert not trial.events("out_of_memory")


def test_what_cannot_be_exact_is_named_and_runs_as_it_is(trials):
    options = {"arguments": {"auto_find_batch_size": True}}
    trial = trials.attached(**options).finish()
    assert "cannot resume auto_find_batch_size" in trial.warnings[0]
    assert trial.report == trials.plain(**options).report
