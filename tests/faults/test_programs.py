"""Programs that know nothing of Onward."""

import signal
import sys

import pytest

from tests.faults.harness import events, is_gone, read_lines, wait_for
from tests.faults.stand_ins import arm, install
from tests.faults.stand_ins.files import save, truncate

RESUMING = ("run", "--checkpoints", "my out/*.pt", "--resume-with", "--ckpt {checkpoint}")

TRAINER = """
    import os, signal, sys
    from files import load, record, save, strikes, truncate

    record(handed=sys.argv[-1].split("-")[-1][:-3] if sys.argv[1:] else None)
    state = load(sys.argv[2]) if sys.argv[1:] else {"step": 0}
    assert not state.get("poisoned")
    for step in range(state["step"] + 1, 13):
        assert not os.path.exists(f"bug-{step}"), "the bug"
        save({"step": step}, f"my out/step-{step}.pt")
        if strikes(f"tear-{step}"):
            truncate(f"my out/step-{step}.pt")
        if strikes(f"kill-{step}"):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def trainer(lab):
    install(lab)
    lab.write("train.py", TRAINER)
    return lambda: [call["handed"] for call in read_lines(lab.folder / "calls.jsonl")]


def test_a_command_is_restarted_logged_and_named_after_its_program(lab):
    lab.write("config.yml", "out: ${hydra:runtime.cwd}")
    script = 'echo "try $WORD $1"; test -e tried || { touch tried; kill -SEGV $$; }'
    output = lab.onward("run", "--", "WORD=a", "sh", "-c", script, "sh", "$(b) c").finish()
    assert "segmentation fault" in output
    for attempt in (1, 2):
        assert (
            "try a $(b) c" in (lab.folder / f"runs/sh/000/logs/attempt-00{attempt}.log").read_text()
        )


def test_a_command_that_always_fails_gets_three_tries(lab):
    output = lab.onward("run", "--", "sh", "-c", "echo tried; exit 3").finish(1)
    assert output.count("tried") == 3
    assert "after 3 tries: exit code 3" in output


def test_wrong_usage_is_refused_before_a_folder_is_made(lab, trainer):
    lab.write("step-1.pt", "")
    lab.write("train.sh", "")
    for words, expected in [
        (["--", "no-such-program"], "was not found"),
        (["--resume-with", "-r {checkpoint}", "train.py"], "--checkpoints"),
        (["--checkpoints", "*.pt", "--resume-with", "-r", "train.py"], "{checkpoint}"),
        (["--checkpoints", "step-1.pt", "train.py"], "Quote the pattern"),
        (["train.sh"], "-- bash train.sh"),
        (["--workers", "2", "train.py"], "is for SCRIPT.py:FUNCTION"),
    ]:
        assert expected in lab.onward("run", *words).finish(2)
    assert not (lab.folder / "runs").exists()


def test_silence_is_a_hang_also_in_a_script_that_only_imports_onward(lab):
    install(lab)
    lab.write("quiet.py", "import onward, files; files.wait_if('sleep')")
    arm(lab, "sleep")
    assert "hang: no output" in lab.onward("run", "--hang-timeout", "3", "quiet.py").finish()


def test_a_stop_signal_is_passed_on_and_the_grace_period_ends(lab):
    script = "trap 'echo got it' USR1; echo ready; while :; do sleep 0.05; done"
    launched = lab.onward("run", "--grace", "2", "--", "sh", "-c", script)
    launched.wait_for_output("ready")
    processes = launched.descendants()
    launched.process.send_signal(signal.SIGUSR1)
    assert "got it" in launched.finish(75)
    wait_for(lambda: all(map(is_gone, processes)))


def test_each_restart_gets_the_newest_sound_file_and_renews_the_budget(lab, trainer):
    arm(lab, "kill-2", "kill-4", "kill-9", "kill-10", "tear-11", "kill-11")
    output = lab.onward(*RESUMING, "--", sys.executable, "train.py").finish()
    assert trainer() == [None, "2", "4", "9", "10", "10"]
    assert output.count("step-11.pt: it is cut short") == 1


def test_a_checkpoint_that_keeps_crashing_gives_way(lab, trainer):
    save({"step": 9}, lab.folder / "my out/step-9.pt")
    save({"step": 10, "poisoned": True}, lab.folder / "my out/step-10.pt")
    assert "keeps crashing" in lab.onward(*RESUMING, "train.py").finish()
    assert trainer() == ["10", "10", "9"]


def test_a_bug_after_a_checkpoint_ends_the_run_and_costs_no_checkpoint(lab, trainer):
    lab.write("bug-5", "")
    assert lab.onward(*RESUMING, "train.py").finish(1).count("Traceback") == 1
    assert trainer() == [None, "4", "3"]
    (lab.folder / "bug-5").unlink()
    lab.onward("resume").finish()
    assert trainer()[3:] == ["4"]


@pytest.mark.parametrize(("name", "key"), [("epoch_1.pt", "other"), ("last.pt", "epoch")])
def test_saving_other_weights_at_the_same_place_is_no_progress(lab, name, key):
    install(lab)
    state = f"{{{key!r}: 1, 'weights': os.urandom(9)}}"
    lab.write("train.py", f"import files, os; files.save({state}, {name!r}); exit(1)")
    assert "after 3 tries" in lab.onward("run", "--checkpoints", "*.pt", "train.py").finish(1)


def test_options_that_have_no_effect_are_named(lab):
    options = ("--seed", 1, "--grace", 1, "--checkpoints", "typo/*")
    output = lab.onward("run", *options, "--", "true").finish()
    assert "it ignores --seed\n" in output
    assert "nothing matches --checkpoints typo/*" in output


def test_it_never_starts_over_when_nothing_is_sound(lab, trainer):
    save({"step": 9}, lab.folder / "my out/step-9.pt")
    truncate(lab.folder / "my out/step-9.pt")
    assert "is not sound" in lab.onward(*RESUMING, "train.py").finish(1)
    assert trainer() == []


LIGHTNING = """
    import argparse, os, signal
    import lightning, torch
    from files import strikes, truncate

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            if self.current_epoch == 3 and strikes("kill"):
                truncate("out/epoch=2-step=12.ckpt")
                os.kill(os.getpid(), signal.SIGKILL)
            return (self.layer(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    def train(checkpoint=None, callbacks=None):
        torch.manual_seed(0)
        model, data = Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)
        lightning.Trainer(
            max_epochs=5, accelerator="cpu", logger=False, enable_progress_bar=False,
            enable_checkpointing=bool(callbacks), callbacks=callbacks,
        ).fit(model, data, ckpt_path=checkpoint)
        return model.layer.weight

    parser = argparse.ArgumentParser()
    parser.add_argument("--ckpt")
    saver = lightning.pytorch.callbacks.ModelCheckpoint("out", save_top_k=-1)
    weights = train(parser.parse_args().ckpt, [saver])
    print("same as undisturbed:", torch.equal(weights, train()))
"""


@pytest.mark.slow
def test_a_lightning_script_survives_a_kill_and_a_truncated_checkpoint(lab):
    install(lab)
    lab.write("lit.py", LIGHTNING)
    arm(lab, "kill")
    options = ("--checkpoints", "out/*.ckpt", "--resume-with", "--ckpt {checkpoint}")
    output = lab.onward("run", *options, "lit.py").finish()
    (handed,) = events(lab.folder / "runs/lit/000", "handed_over")
    assert handed["file"].endswith("epoch=1-step=8.ckpt")
    assert "epoch=2-step=12.ckpt: it is cut short" in output
    assert "same as undisturbed: True" in output
