"""A run folder that has lost a file: its facts are recovered or the launch is refused."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import onward
from onward.jobs.launches import resumed_launch
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.store.checkpoints import read_manifest
from onward.worker.start import end_current_run
from tests.faults.harness import events

CONFIG = "lr: 0.5\nwidth: 128\n"


def train(run, steps):
    run.state["draws"] = []
    for _ in run.steps(steps):
        run.state["draws"].append(torch.rand(1).item())
    end_current_run()
    return run.state["draws"]


def interrupt(run):
    run.state["draws"] = []
    with pytest.raises(KeyError):
        for step in run.steps(6):
            run.state["draws"].append(torch.rand(1).item())
            if step == 3:
                raise KeyError
    end_current_run()


@pytest.fixture
def paths(start, tmp_path):
    (tmp_path / "config.yml").write_text(CONFIG)
    interrupt(start(seed=5, lanes=2, save_every="1step"))
    return RunPaths(tmp_path / "run")


@pytest.fixture
def expected(start):
    return train(start(dir="calm", seed=5, lanes=2), 6)


def edit_record(paths, **fields):
    paths.record.write_bytes(replace(read_record(paths.record), **fields).render())


def only_checkpoints(paths):
    shutil.rmtree(old := paths.root.rename("old") / "logs")
    shutil.copytree(old.with_name("checkpoints"), paths.checkpoints)


@pytest.mark.parametrize(
    "lose",
    [
        lambda paths: paths.record.unlink(),
        only_checkpoints,
        lambda paths: edit_record(paths, saved_step=None),  # killed just after its first commit
        lambda paths: edit_record(paths, fixed={}),
    ],
)
def test_the_seed_and_lanes_come_back_from_the_checkpoint(start, expected, paths, lose):
    fixed = read_record(paths.record).fixed
    lose(paths)

    with pytest.raises(onward.UsageError, match="was begun with 5"):
        start(seed=0)
    assert train(start(), 6) == expected
    assert read_record(paths.record).fixed == fixed


def test_a_lost_record_is_named_and_overwrites_no_launch(start, paths, capsys):
    paths.record.unlink()
    train(start(), 6)

    assert "run.json is missing; the seed (5)" in capsys.readouterr().err
    assert [event["file"] for event in events(paths.root, "recovered")] == ["run.json"]
    assert (paths.source / "launch-002").is_dir()


def test_a_checkpoint_that_does_not_know_the_seed_is_not_given_one(start, paths):
    for folder in paths.checkpoints.iterdir():
        (folder / "manifest.json").write_bytes(replace(read_manifest(folder), fixed={}).render())
    paths.record.unlink()

    for given in ({}, {"seed": 5}):
        with pytest.raises(onward.UsageError, match="give both --seed and --lanes"):
            start(**given)
    assert len(train(start(seed=5, lanes=2), 6)) == 6


def test_a_record_whose_seed_is_not_the_checkpoints_is_refused(start, paths):
    paths.record.write_text(paths.record.read_text().replace('"seed": 5', '"seed": 7'))

    with pytest.raises(onward.CheckpointError, match=r"has seed 7, but .* was saved with 5"):
        start()


@pytest.mark.parametrize("left", [None, "", "\0" * 20, CONFIG[:-2], CONFIG[:8]])
def test_a_resume_takes_a_lost_config_from_its_copy_and_never_from_the_project(
    start, paths, tmp_path, left
):
    (tmp_path / "train.py").touch()
    edit_record(paths, command=Command("script", ["train.py"], str(tmp_path)))
    paths.config.unlink() if left is None else paths.config.write_text(left)
    (tmp_path / "config.yml").write_text("lr: 9\nwidth: 128")

    assert resumed_launch(paths, [], []).tree == {"lr": 0.5, "width": 128}
    if not left:
        hidden = paths.config_copy.rename("hidden")
        with pytest.raises(onward.UsageError, match="config is not known"):
            resumed_launch(paths, [], [])
        hidden.rename(paths.config_copy)

    train(start(), 6)
    assert [event["file"] for event in events(paths.root, "recovered")] == ["config.yml"]
    assert ("lr", "0.5") in [(e["key"], e["old"]) for e in events(paths.root, "changed")]
    assert paths.config.read_text() == "lr: 9\nwidth: 128\n"


def test_an_edit_of_the_saved_config_is_a_change(start, paths, tmp_path):
    for file in (paths.config, tmp_path / "config.yml"):
        file.write_text(CONFIG.replace("0.5", "0.25"))
    train(start(), 6)

    assert ("lr", "0.25") in [(e["key"], e["new"]) for e in events(paths.root, "changed")]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "missing or empty"),
        (lambda text: text + "\0\0\0\n" + json.dumps({"event": "out_of_memory"}) + "\n", "2 lines"),
    ],
)
def test_a_damaged_journal_is_named_once(start, expected, paths, damage, cause):
    paths.journal.write_text(damage(paths.journal.read_text()))

    assert train(start(), 6) == expected
    train(start(), 6)

    lines = [line for line in paths.journal.read_text().splitlines() if '"recovered"' in line]
    assert len(lines) == 1
    assert cause in lines[0]


def test_an_untracked_teacher_keeps_its_weights_when_the_journal_is_lost(start, tmp_path):
    torch.save((weights := torch.nn.Linear(2, 2).state_dict()), "teacher.pt")
    run = start(weights="teacher.pt")
    run.prepare(torch.nn.Linear(2, 2))
    train(run, 2)
    (tmp_path / "run/journal.jsonl").unlink()

    run = start()
    teacher = run.prepare(torch.nn.Linear(2, 2))
    train(run, 4)

    torch.testing.assert_close(teacher.state_dict(), weights)


def test_a_launch_that_could_not_save_is_refused_before_it_trains(start, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "unmounted/checkpoints")

    with pytest.raises(onward.UsageError, match=f"Cannot write to {tmp_path}/run/checkpoints"):
        start()
