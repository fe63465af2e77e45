"""A live run's folder is moved, deleted or replaced, and another run takes its name."""

import shutil
import sys

import pytest
import torch

import onward
from onward.runs.record import read_record
from onward.store.audit import audit
from onward.worker.start import end_current_run
from tests.faults.harness import events, read_lines, wait_for

STEPS = 8


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }


def train(run, disturb=lambda: None, at=4):
    """Use every writer: checkpoints, pruning, metrics, images, a named save and a loop's end."""
    model = torch.nn.Linear(1, 1)
    run.track(model=model)
    for step in run.steps(STEPS):
        if step == at:
            disturb()
        model.bias.data += torch.rand(1)
        run.log(count=step, picture=torch.rand(4, 4), score=step)
    for _ in run.steps(1):
        pass
    end_current_run()
    return model.bias.item()


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "config.yml").write_text("lr: 3")


@pytest.fixture
def begin(start):
    return lambda folder: start(dir=folder, save_every="1step", keep=1, best="score:max")


def assert_whole(folder, bias):
    assert onward.load(folder)["model"]["bias"].item() == bias
    assert not any(finding.damage for finding in audit(folder))
    assert read_record(folder / "run.json").state == "finished"
    rows = read_lines(folder / "metrics.jsonl")
    assert [row["count"] for row in rows if "count" in row] == list(range(STEPS))
    assert events(folder, "launch")
    assert (folder / "config.yml").read_text() == "lr: 3\n"


@pytest.mark.parametrize(
    ("remove", "ends_in"),
    [
        (lambda run: run.rename(run.with_name("kept")), "runs/kept"),
        (lambda run: run.parent.rename(run.parents[1] / "old"), "old/a"),
        (
            lambda run: shutil.rmtree(run.rename(run.parents[1] / "bin"), ignore_errors=True),
            "*/*-recovered",
        ),
    ],
    ids=["moved", "parent moved", "deleted"],
)
def test_a_run_leaves_alone_the_folder_that_takes_its_name(begin, tmp_path, remove, ends_in):
    other, folder = tmp_path / "other", tmp_path / "runs/a"
    bias = train(begin(other))
    before = contents(other)

    def replace():
        wait_for((folder / "checkpoints/step-000000004").exists)
        wait_for((folder / "source/launch-001/launch.json").exists)
        remove(folder)
        folder.parent.mkdir(exist_ok=True)
        other.rename(folder)

    assert train(begin(folder), replace) == bias

    assert contents(folder) == before
    (new,) = [*tmp_path.glob(ends_in), *tmp_path.glob("bin-recovered")]
    assert_whole(new, bias)
    assert events(new, "moved")[-1]["new"] == str(new)
    assert (new / "loops/0/manifest.json").exists()
    assert (new / "vis/picture/step-000000007.png").exists()
    assert list(new.glob("tensorboard/script/events.*"))


@pytest.mark.parametrize("pattern", ["[!.]*", "checkpoints"])
def test_what_is_deleted_after_the_last_save_is_written_again(start, tmp_path, pattern):
    run, folder = start(keep=1, tensorboard=False), tmp_path / "run"
    run.track(model=(model := torch.nn.Linear(1, 1)))
    for step in run.steps(STEPS):
        run.log(count=step)
    wait_for(lambda: events(folder, "checkpoint"))
    (tmp_path / "bin").mkdir()
    for path in sorted(folder.glob(pattern), key=lambda path: path.name == "journal.jsonl"):
        path.rename(tmp_path / "bin" / path.name)
    end_current_run()

    assert_whole(folder, model.bias.item())


def test_plain_python_stops_a_script_that_may_hold_the_old_path(begin, tmp_path, capsys):
    run, new = begin(tmp_path / "run"), tmp_path / "kept"

    def move():
        run.dir.rename(new)
        assert run.dir == new
        wait_for(lambda: "may still hold the old run.dir" in capsys.readouterr().err)

    with pytest.raises(SystemExit, match="75"):
        train(run, move)
    end_current_run()

    assert onward.load(new).step == 5
    assert not (tmp_path / "run").exists()


SCRIPT = """
    import os, signal, sys, time, onward
    from pathlib import Path

    sys.path.insert(0, "../library")
    import rates

    run = onward.start(save_every="2steps", keep=1, tensorboard=False)
    notes = run.dir / "notes"
    run.state["total"] = 0
    for step in run.steps(12):
        run.state["total"] += rates.RATE
        while step in (3, 6, 9) and not Path(f"go-{step}").exists():
            print(f"at {step} with {notes}")
            time.sleep(0.1)
        if step == 9 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with notes.open("a") as file:
            print(step, file=file)
"""


@pytest.mark.slow
def test_a_supervised_run_follows_its_folder_and_reports_edits(lab):
    top, lab.folder = lab.folder, lab.folder / "project"
    lab.write("../library/rates.py", "RATE = 1")
    first, second = top / "runs/a", top / "kept"
    launched = lab.onward("run", "--dir", first, lab.write("train.py", SCRIPT))

    launched.wait_for_output("at 3")
    first.rename(second)
    first.mkdir()
    launched.wait_for_output(f"at 3 with {second}")
    lab.write("go-3", "")

    launched.wait_for_output("at 6")
    launched.wait_until(lambda: read_record(second / "run.json").saved_step == 6)
    shutil.rmtree(second, ignore_errors=True)
    third = top / "kept-recovered"
    launched.wait_for_output(f"at 6 with {third}")
    launched.wait_until((third / "checkpoints/step-000000006").exists)
    lab.write("../library/rates.py", "RATE = 100")
    lab.write("go-6", "")
    lab.write("go-9", "")
    output = launched.finish()

    assert not list(first.iterdir())
    assert onward.load(third).step == 12
    assert (third / "notes").read_text().split()[-1] == "11"
    assert "finished at step 12" in "".join(log.read_text() for log in third.glob("logs/*"))
    assert f"changed during this launch: {top}/library/rates.py" in output
    assert len(events(third, "source_changed")) == 1
    assert "/proc/" not in output


def test_a_program_outlives_the_deletion_of_its_working_folder_and_run(lab):
    top = lab.folder
    (top / "project").mkdir()
    command = ["env", "-C", "project", sys.executable, "-m", "onward"]
    wait = f"echo waiting; until [ -e {top}/go ]; do sleep 0.1; done"
    launched = lab.launch(*command, "run", "--dir", "runs/a", "--", "sh", "-c", wait)
    launched.wait_for_output("waiting")
    (top / "project").rename(top / "bin")
    launched.wait_until(lambda: events(top / "bin/runs/a", "moved"))
    shutil.rmtree(top / "bin", ignore_errors=True)
    (top / "go").touch()

    launched.finish()
    assert read_record(top / "bin/runs/a-recovered/run.json").state == "finished"
