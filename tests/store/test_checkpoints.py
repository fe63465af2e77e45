import json
import shutil

import pytest
import safetensors.torch
import torch

import onward
from onward.format import FORMAT
from onward.runs.record import read_record
from onward.store.checkpoints import Checkpoints, Damaged, verify
from onward.store.slots import affordable_slots
from onward.worker.start import end_current_run

LATER = FORMAT + 1


def count_up(run, steps, each=lambda step: None):
    """The weight is the number of finished steps."""
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    run.track(model=model)
    for step in run.steps(steps):
        model.weight.data += 1
        each(step)
    end_current_run()


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def weight(folder, **choice):
    return onward.load(folder, **choice)["model"]["weight"].item()


def test_the_safetensors_library_opens_a_checkpoint(start):
    count_up(run := start(), 2)
    checkpoint = run.dir / "checkpoints/step-000000002"

    assert safetensors.torch.load_file(checkpoint / "state.safetensors")["model/weight"] == 2
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert (manifest["format"], manifest["step"], [*manifest["files"]]) == (
        2,
        2,
        ["state.safetensors"],
    )


def test_pruning_spares_the_best_the_named_and_what_is_a_strangers(start, tmp_path):
    checkpoints = tmp_path / "run/checkpoints"
    run = start(save_every="1step", keep=2, best="score:max")
    (checkpoints / "step-notes").mkdir(parents=True)
    (checkpoints / "step-000000000").mkdir()
    (checkpoints / "step-000000000/mine.txt").write_text("mine")

    def each(step):
        run.log(score=-abs(step - 3))
        if step in (1, 5):
            run.save("milestone")
        if step == 2:
            onward.load(run.dir)
            (checkpoints / "step-000000002/plot.png").write_text("mine")

    count_up(run, 9, each)

    steps = [f"step-{step:09}" for step in (0, 2, 3, 8, 9)]
    steps[1] += ".leftover"
    assert names(run.dir) == ["best", "milestone", *steps, "step-notes"]
    assert [path.name for path in (checkpoints / steps[1]).iterdir()] == ["plot.png"]
    assert (weight(run.dir, name="best"), weight(run.dir, name="milestone")) == (4, 6)


def test_checkpoints_are_ordered_by_number_and_not_by_name(tmp_path):
    for name in ("step-999999999", "step-1000000000", "step-5"):
        (tmp_path / name).mkdir()
    assert [path.name[5:] for path in Checkpoints(tmp_path).by_step()] == [
        "1000000000",
        "999999999",
        "5",
    ]


@pytest.mark.parametrize(
    ("every", "steps"), [("4steps", [4, 8, 9]), ("2epochs", [6, 9]), ("1h", [9])]
)
def test_save_every(start, every, steps):
    run = start(save_every=every, keep="all")
    for _ in run.epochs(3):
        list(run.loader(range(3), 1))
    assert names(run.dir) == [f"step-{step:09}" for step in steps]


def test_a_time_interval_saves_by_itself(start):
    run = start(save_every="0.01s")
    for _ in run.steps(10**9):
        if (run.dir / "checkpoints").exists() and list(run.dir.glob("checkpoints/step-*")):
            break
    assert run.step > 1


def test_a_kill_between_the_two_renames_of_a_replacement_loses_nothing(start):
    count_up(run := start(), 2)
    checkpoints = run.dir / "checkpoints"
    shutil.copytree(checkpoints / "step-000000002", checkpoints / ".incoming-0")
    shutil.copytree(checkpoints / "step-000000002", checkpoints / ".pruned-step-000000001")
    (checkpoints / "step-000000002").rename(checkpoints / ".replaced-step-000000002")

    count_up(start(), 3)
    assert names(run.dir) == ["step-000000002", "step-000000003"]
    assert weight(run.dir) == 3


def test_a_newer_format_is_refused_and_left_alone(start):
    count_up(run := start(), 1)
    (run.dir / "checkpoints/step-000000001/manifest.json").write_text(json.dumps({"format": LATER}))
    with pytest.raises(onward.CheckpointError, match="Upgrade Onward"):
        start()
    assert names(run.dir) == ["step-000000001"]


def raise_the_format(patch):
    patch.setattr("onward.store.checkpoints.FORMAT", LATER)
    patch.setattr("onward.runs.record.FORMAT", LATER)


def format_of(path):
    return json.loads(path.read_text())["format"]


def test_a_release_with_a_later_format_goes_on_from_an_earlier_one(start, monkeypatch):
    count_up(run := start(), 2)
    old, new = (run.dir / f"checkpoints/step-{step:09}" for step in (2, 4))

    with monkeypatch.context() as patch:
        raise_the_format(patch)
        steps = []
        count_up(start(), 4, steps.append)
        assert steps == [2, 3]
        assert (verify(old).step, weight(run.dir)) == (2, 4)

    files = [old / "manifest.json", new / "manifest.json", run.dir / "run.json"]
    assert [format_of(path) for path in files] == [FORMAT, LATER, LATER]
    with pytest.raises(onward.CheckpointError, match=rf"has format {LATER}.*Upgrade Onward"):
        verify(new)
    with pytest.raises(onward.OnwardError, match=rf"has format {LATER}.*Upgrade Onward"):
        read_record(run.dir / "run.json")


@pytest.mark.parametrize("number", [0, 1, LATER, LATER + 1])
def test_a_changed_format_number_is_damage(start, monkeypatch, number):
    count_up(run := start(), 1)
    manifest = run.dir / "checkpoints/step-000000001/manifest.json"
    manifest.write_text(manifest.read_text().replace(f'"format": {FORMAT}', f'"format": {number}'))
    raise_the_format(monkeypatch)

    with pytest.raises(Damaged, match="does not match its checksum"):
        verify(manifest.parent)


@pytest.mark.parametrize("name", ["", "../up", "step-7", ".hidden", 3])
def test_a_name_must_be_a_plain_one(start, name):
    with pytest.raises(onward.UsageError, match="cannot be named"):
        start().save(name)


def test_fewer_snapshots_are_held_as_memory_gets_short():
    assert [affordable_slots(10, free) for free in (1000, 40, 39, 20, 19)] == [2, 2, 1, 1, 0]
