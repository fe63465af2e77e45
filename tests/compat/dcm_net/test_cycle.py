import json
import sys

import pytest

from tests.compat.stand_ins import install
from tests.faults.harness import events, read_lines
from tests.faults.stand_ins import arm
from tests.faults.stand_ins.files import save, truncate

CYCLE = ("cycle", "-c", "my config.json")


@pytest.fixture
def project(lab, monkeypatch):
    """Writes the config, and returns the checkpoints' folder, whose path has pitfalls."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    install(lab, dcm_net="run.py")

    def configure(epochs, **more):
        trainer = {"epochs": epochs, "save_dir": "saved [9 epoch]; $x"}
        config = {"name": "net", "id": 1, "trainer": trainer, "batches": [5], "memory": 99}
        lab.write("my config.json", json.dumps(config | more))
        return lab.folder / trainer["save_dir"] / "net" / "1"

    return configure


def calls(lab):
    return read_lines(lab.folder / "calls.jsonl")


def test_it_goes_through_lack_of_memory_and_a_kill_to_exit_0(lab, project):
    folder = project(2, batches=[5, 100, 200, 5], shuffled=True)
    folder.mkdir(parents=True)
    (folder / "max_num_points.txt").touch()
    arm(lab, "kill-2")
    output = lab.onward(*CYCLE, "-s").finish()

    resumed = [call["resume"] for call in calls(lab) if not call["evaluate"]]
    current, first, last = "checkpoint-curr", "checkpoint-epoch1", "checkpoint-epoch2"
    assert resumed == [None, current, first, first, current, last]
    limits = [call["limit"] for call in calls(lab) if not call["evaluate"]]
    assert limits == [[None, None], *[[100, 1]] * 3, *[[100, 2]] * 2]
    assert all(call["limit"] == [None, None] for call in calls(lab) if call["evaluate"])
    assert all(call["argv"][-1] == "-s" for call in calls(lab))
    assert sorted(path.stem for path in folder.glob("checkpoint*.txt")) == [first, last]
    assert "killed by SIGKILL" in output
    assert "out of memory (exit code 91); the limit is 100" in output


def test_the_same_command_repeats_only_the_evaluation_that_was_cut_off(lab, project):
    folder = project(3)
    arm(lab, "evaluation-2")
    first = lab.onward(*CYCLE)
    first.wait_for_output("waiting at evaluation-2")
    assert "is in use by" in lab.onward(*CYCLE).finish(2)
    assert "is in use by" in lab.onward(*CYCLE, "--dir", "other").finish(2)
    first.end()

    lab.onward(*CYCLE).finish()
    evaluated = [call["resume"][-1] for call in calls(lab) if call["evaluate"]]
    assert evaluated == ["1", "2", "2", "3", "3"]  # dcm-net refuses the last epoch at first
    assert all((folder / f"checkpoint-epoch{epoch}.txt").read_text() for epoch in (1, 2, 3))

    before = len(calls(lab))
    lab.onward("resume").finish()
    assert [call["evaluate"] for call in calls(lab)[before:]] == [False]
    (run,) = (lab.folder / "runs" / "run").iterdir()
    assert [entry["epoch"] for entry in events(run, "evaluated")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("finished", "torn", "expected"),
    [(9, None, "epoch10"), (10, None, "curr"), (10, "curr", "epoch10"), (8, "epoch10", "epoch9")],
)
def test_it_goes_on_from_the_furthest_sound_file(lab, project, finished, torn, expected):
    folder = project(10)
    for epoch in (10, 9):
        save({"epoch": epoch, "num": 0}, folder / f"checkpoint-epoch{epoch}.pth")
    save({"epoch": finished, "num": 1}, folder / "checkpoint-curr.pth")
    (folder / "max_num_points.txt").write_text("7;1234")
    if torn:
        truncate(folder / f"checkpoint-{torn}.pth")
    lab.onward(*CYCLE, "-z").finish()
    assert calls(lab)[0]["resume"] == f"checkpoint-{expected}"
    assert calls(lab)[0]["limit"] == [1234, 7]
    assert not any(call["evaluate"] for call in calls(lab))


def test_a_kill_while_the_first_epoch_is_saved_costs_that_epoch(lab, project):
    save({"epoch": 1, "num": 0}, first := project(1) / "checkpoint-epoch1.pth")
    truncate(first)
    lab.onward(*CYCLE, "-z").finish()
    assert [call["resume"] for call in calls(lab)] == [None, "checkpoint-epoch1"]


def test_lack_of_memory_that_gets_no_further_ends_the_run(lab, project):
    project(2, batches=[100])
    assert "out of memory" in lab.onward(*CYCLE).finish(1)
    assert len(calls(lab)) == 3


def test_success_without_a_checkpoint_ends_the_run(lab, project):
    project(2)
    lab.write("run.py", "import files; files.record(); exit(92)")
    assert "exit code 92, but no new" in lab.onward(*CYCLE).finish(1)
    assert len(calls(lab)) == 3


def test_another_project_names_its_commands_codes_and_files(lab, project):
    lab.write(
        "fit.py",
        """
        import sys
        from files import load, record, save
        record()
        epoch = load(sys.argv[1].removeprefix("from="))["n"] + 1 if sys.argv[1:] else 1
        if epoch > 2:
            sys.exit(7)
        save({"n": epoch}, f"out/net_{epoch}.pt")
        """,
    )
    lab.write("score.py", "import files; files.record()")
    words = ["cycle", "--train", f"{sys.executable} fit.py", "--checkpoints", "out/net_*.pt"]
    words += ["--eval", f"{sys.executable} score.py {{checkpoint}} --fast"]
    words += ["--resume-with", "from={checkpoint}", "--trained-code", 0]
    for _ in range(2):
        assert "no scores" not in lab.onward(*words, "--finished-code", 7).finish()
    one, two = (str(lab.folder / "out" / f"net_{epoch}.pt") for epoch in (1, 2))
    assert [call["argv"] for call in calls(lab)] == [
        *([], [one, "--fast"], [f"from={one}"], [two, "--fast"]),
        *([f"from={two}"], [f"from={two}"]),
    ]
