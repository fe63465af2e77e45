import itertools
import json
import signal
import sys

import pytest

from onward.store.foreign.outputs import choose_files
from tests.compat.stand_ins import install
from tests.faults.harness import read_lines
from tests.faults.stand_ins import arm
from tests.faults.stand_ins.files import load, save, truncate

SPLITS = ("splits", "--command", "command")


@pytest.fixture
def project(lab):
    """Writes a corpus that is read-only, and the command file."""
    install(lab, xlm="train.py")

    def make(shards, more=""):
        lab.write("my data/valid.en.pth", "valid")
        for shard in range(shards):
            lab.write(f"my data/split{shard}/train.en.pth", str(shard))
        for path in [*(lab.folder / "my data").rglob("*"), lab.folder / "my data"]:
            path.chmod(0o555)
        lab.write(
            "command",
            f"""
            NGPU=2 {sys.executable} train.py --exp_name mlm \\
                --data_path "my data" --dump_path=./dumped/ \\
                --lgs 'en --dump_path fr' {more}
            """,
        )

    yield make
    for path in [lab.folder / "my data", *(lab.folder / "my data").rglob("*")]:
        path.chmod(0o755)


def calls(lab):
    return read_lines(lab.folder / "calls.jsonl")


def checkpoint(lab, run):
    (path,) = (lab.folder / "dumped" / f"run{run}").rglob("checkpoint.pth")
    return path


def state_of(folder):
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in folder.rglob("*")}


def test_each_shard_goes_on_from_the_last_and_the_data_is_untouched(lab, project):
    project(11, "--reload_checkpoint first.pth")
    save({"model": ["pretrained"]}, lab.folder / "first.pth")
    before = state_of(lab.folder / "my data")
    arm(lab, "kill-3")
    output = lab.onward(*SPLITS, "--n_reps", 1, "--delete_old").finish()

    assert load(checkpoint(lab, 10))["model"] == ["pretrained", *map(str, range(11))]
    assert "killed by SIGKILL" in output
    assert state_of(lab.folder / "my data") == before
    for call in calls(lab):
        assert (call["files"], call["ngpu"]) == (["train.en.pth", "valid.en.pth"], "2")
        assert "en --dump_path fr" in call["argv"]
    for run in range(11):
        assert list(checkpoint(lab, run).parents[1].iterdir()) == [checkpoint(lab, run).parent]


def test_the_same_command_goes_on_after_a_kill_a_stop_and_damage(lab, project):
    project(2, "--exp_id fixed")
    words = (*SPLITS, "--grace", "0.2", "--n_reps")
    arm(lab, "wait-1", "wait-3", "kill-2")
    first = lab.onward(*words, 2)
    first.wait_for_output("waiting at wait-1")
    assert "is in use by" in lab.onward(*words, 2).finish(2)
    first.end()

    second = lab.onward(*words, 2)
    second.wait_for_output("waiting at wait-3")
    second.process.send_signal(signal.SIGTERM)
    second.finish(75)
    assert [call["shard"] for call in calls(lab)] == list("011001")

    truncate(checkpoint(lab, 2))
    assert "it is cut short" in lab.onward("resume", "latest").finish()
    assert load(checkpoint(lab, 3))["model"] == list("0101")
    assert "finished already" in lab.onward(*words, 2).finish()
    assert len(calls(lab)) == 8
    lab.onward(*words, 3).finish()
    assert load(checkpoint(lab, 5))["model"] == list("010101")
    assert len(list((lab.folder / "runs" / "train").iterdir())) == 1
    assert (lab.folder / "dumped/run0/mlm/0000rank1").exists()

    command = lab.folder / "command"
    command.write_text(command.read_text().replace("mlm", "other"))
    assert "belongs to --exp_name mlm" in lab.onward(*words, 3).finish(2)


def epochs_asked_for(lab):
    """The --max_epoch of each launch, or None."""
    flags = [dict(itertools.pairwise(call["argv"])) for call in calls(lab)]
    return [each.get("--max_epoch") for each in flags]


@pytest.mark.parametrize(
    ("more", "options"),
    [("", ()), ("--exp_id fixed", ("--reload-flag", "--reload_checkpoint"))],
)
def test_a_shard_goes_on_for_the_epochs_that_are_left(lab, project, more, options):
    project(2, f"--max_epoch 5 {more}")
    words = (*SPLITS, *options, "--grace", "0.1", "--max-restarts", 1)
    # Each kill comes after a further epoch. That of `kill-8` tears the only checkpoint.
    arm(lab, "early-kill-1", "early-kill-2", "early-kill-4", "wait-6", "await-spare-8", "kill-8")
    first = lab.onward(*words)
    first.wait_for_output("waiting at wait-6")
    first.process.send_signal(signal.SIGTERM)
    first.finish(75)
    lab.onward(*words).finish()

    assert epochs_asked_for(lab) == list("5431542")
    newest, before = choose_files(lab.folder / "runs/train/000", None, None)
    assert (load(before)["model"], load(newest)["model"]) == (list("00000"), list("0000011111"))
    assert not list((lab.folder / "dumped").rglob(".spare*"))


def test_the_patience_counts_through_restarts(lab, project):
    project(1, "--stopping_criterion _ppl,2 --scores [5,6,7,4,6,6,6,6,6]")
    arm(lab, "early-kill-2", "early-kill-5", "early-kill-6")
    lab.onward(*SPLITS).finish()
    # Epoch 3 improves in the last moment. Three more do not, which is one more than is allowed.
    assert epochs_asked_for(lab) == [None, "2", None, "2", "1"]
    assert load(choose_files(lab.folder / "runs/train/000", None, None)[0])["epoch"] == 6


def test_what_is_not_this_shards_own_is_not_gone_on_from(lab, project):
    project(2, "--max_epoch 2 --exp_id fixed")
    for folder in ("run0/another/1", "run1/mlm/fixed"):
        save({"epoch": 0, "model": ["old"]}, lab.folder / "dumped" / folder / "checkpoint.pth")
    lab.onward(*SPLITS).finish()
    assert load(checkpoint(lab, 1))["model"] == list("0011")


def test_a_program_without_xlms_flag_begins_the_shard_again_and_says_so(lab, project):
    project(1, "--max_epoch 2")
    script = lab.folder / "train.py"
    script.write_text(script.read_text().replace("reload_checkpoint", "other"))
    arm(lab, "early-kill-1")
    assert "run0 begins again" in lab.onward(*SPLITS).finish()
    assert epochs_asked_for(lab) == ["2", "2"]


def test_a_shard_that_saves_nothing_is_not_counted(lab, project):
    project(2)
    arm(lab, "no-checkpoint-1")
    assert "left no sound checkpoint.pth" in lab.onward(*SPLITS).finish(1)
    lab.onward(*SPLITS).finish()
    assert load(checkpoint(lab, 1))["model"] == ["0", "1"]


def test_the_dry_run_tells_the_shuffled_order_and_writes_nothing(lab, project):
    project(4)
    options = ("splits", "--n_reps", 2, "--shuffle", "--reload-flag", "--reload_checkpoint")
    command = ("--", "NGPU=1", sys.executable, "train.py", "--data_path", "my data")
    plan = json.loads(lab.onward(*options, "--dry-run", "--json", *command).finish())["runs"]
    assert not {"runs", "dumped", "calls.jsonl"} & {path.name for path in lab.folder.iterdir()}
    order = [run["shard"].removeprefix("split") for run in plan]
    assert sorted(order[:4]) == sorted(order[4:]) == list("0123")
    assert order[:4] != order[4:]

    lab.onward(*options, *command).finish()
    assert load(checkpoint(lab, 7))["model"] == order
    assert calls(lab)[-1]["argv"][-2:] == ["--reload_checkpoint", str(checkpoint(lab, 6))]
