"""What `onward fork` decides before any script runs."""

import json
import shutil
import sys
import threading
import time
from dataclasses import replace

import pytest

from onward.errors import OnwardError, UsageError
from onward.jobs.fork import fork_launch
from onward.runs.folder import RunFolder
from onward.runs.paths import RunPaths
from onward.runs.provenance import record_launch
from onward.runs.record import Command, read_record
from onward.runs.stages import stage_at
from onward.store.checkpoints import Checkpoints, Manifest, verify
from onward.store.layout import TREE, Spec, lay_out
from onward.store.writer import write_file
from tests.faults.harness import events, read_lines
from tests.report.folders import event, make_run

STATE = memoryview(lay_out([Spec(TREE, "U8", 1, (2,), 2)], []).header + b"{}")


def save(run, step, name=None):
    checkpoints = Checkpoints(run.checkpoints)
    draft = checkpoints.draft()
    files = {"state.safetensors": write_file(draft / "state.safetensors", STATE)}
    checkpoints.commit(draft, Manifest(step, 0, False, name, time.time(), {"loss": 1.0}, files))


def changed(step, key, old, new):
    return event("changed", step=step, key=key, old=repr(old), new=repr(new))


@pytest.fixture
def parent(tmp_path, monkeypatch):
    """Its rate was 1 up to step 10, and 2 from there on."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    run = make_run(
        tmp_path / "parent",
        rows=[{"step": step, "loss": 1.0} for step in range(20)],
        events=[
            event("poisonous_step", step=3),
            changed(10, "lr", 1, 2),
            changed(10, "optimizer/param_groups/0/lr", 1, 2),
            event("poisonous_step", step=15),
        ],
        config={"lr": 2, "width": 8, "onward": {"name": "old", "mirror": "file:///nowhere"}},
        command=Command("script", ["train.py"], str(tmp_path)),
        fixed={"seed": 3, "lanes": 1, "threads": 1},
        step=20,
        best={"metric": "loss", "value": 1.0, "step": 12},
    )
    for step, name in ((4, None), (12, "best"), (12, None), (20, None)):
        save(run, step, name)
    return run


def launch_of(parent, step=None, *overrides, **flags):
    return fork_launch(parent, str(parent.root), step, [], overrides, flags)


def fork(parent, *arguments, **flags):
    launch = launch_of(parent, *arguments, **flags)
    launch.origin(root := launch.make_folder({}), print)
    return RunPaths(root), launch


def rates(run, launch):
    record = read_record(run.record)
    stages = (stage_at(run, record, launch.tree, step) for step in (0, 6, 10, 14))
    return [(stage.tree if stage else launch.tree)["lr"] for stage in stages]


@pytest.mark.parametrize(
    ("step", "overrides", "expected", "skipped"),
    [
        (6, [], [1, 1, 2, 2], [3, 15]),
        (6, ["width=9"], [1, 1, 2, 2], [3]),
        (6, ["lr=1"], [1, 1, 1, 1], [3]),
        (6, ["lr=2"], [1, 2, 2, 2], [3]),
        (0, ["lr=5"], [5, 5, 5, 5], []),
        (14, ["lr=5"], [1, 1, 2, 5], [3]),
    ],
)
def test_it_follows_its_parent_in_all_that_is_not_set(parent, step, overrides, expected, skipped):
    run, launch = fork(parent, step, *overrides)
    assert rates(run, launch) == expected
    assert [entry["step"] for entry in events(run.root, "poisonous_step")] == skipped


def test_it_has_nothing_from_later_steps_nor_its_parents_name_and_mirror(parent, capsys):
    run, launch = fork(parent, 6)
    assert run.root.name == "000" and "mirror" not in launch.given({})
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-000000004"]
    assert read_lines(run.metrics)[-1]["step"] == 4 and read_record(run.record).best is None
    assert "the fork has none" in capsys.readouterr().out
    assert read_record(fork(parent, 13)[0].record).best["step"] == 12


def test_by_default_it_begins_at_the_newest_sound_checkpoint(parent):
    (parent.checkpoints / "step-000000020/state.safetensors").write_bytes(b"torn")
    assert read_record(fork(parent)[0].record).parent.step == 12


def test_a_parent_that_prunes_all_the_while_is_forked_whole(parent):
    is_done = threading.Event()

    def train():
        for step in range(21, 10_000):
            save(parent, step)
            Checkpoints(parent.checkpoints).prune(1)
            if is_done.is_set():
                break

    (thread := threading.Thread(target=train)).start()
    try:
        forks = [fork(parent)[0] for _ in range(10)]
    finally:
        is_done.set()
        thread.join()
    for run in forks:
        newest = verify(Checkpoints(run.checkpoints).by_step()[0])
        assert newest.step == read_record(run.record).parent.step >= 20


def test_the_same_command_goes_on_with_the_fork_in_its_folder(parent):
    created = read_record(fork(parent, 6, dir="fork")[0].record).created
    assert read_record(fork(parent, 6, dir="fork")[0].record).created == created
    with pytest.raises(UsageError, match=r"no fork of .* at step 7"):
        fork(parent, 7, dir="fork")


def test_a_replaying_fork_outlasts_a_failure_and_a_lost_record_but_not_a_lost_journal(parent):
    run, launch = fork(parent, 16, "lr=5")
    RunFolder(run.root, launch, print).close("failed")
    run.record.unlink()
    folder = RunFolder(run.root, launch, print)
    folder.close("stopped")
    assert folder.is_replaying and [d["step"] for d in folder.journal.decisions] == [3, 15]
    other = replace(launch, command=replace(launch.command, words=["train.py", "--fast"]))
    with pytest.raises(UsageError, match="its parent's command"):
        RunFolder(run.root, other, print)
    run.journal.unlink()
    with pytest.raises(UsageError, match="lost the journal"):
        RunFolder(run.root, launch, print)


def as_program(run):
    run.record.write_bytes(replace(read_record(run.record), fixed={}).render())


def as_notebook(run):
    command = Command("interactive", [], str(run.root))
    run.record.write_bytes(replace(read_record(run.record), command=command).render())


def damage_all(run):
    for path in run.checkpoints.glob("*/state.safetensors"):
        path.write_bytes(b"torn")


@pytest.mark.parametrize(
    ("prepare", "arguments", "flags", "message"),
    [
        (None, [21], {}, "from 0 to 20"),
        (None, [6, "rate=1"], {}, "no key 'rate'"),
        (None, [6], {"seed": 4}, "keeps its parent's seed"),
        (None, [6], {"weights": "other"}, "keeps its parent's weights"),
        (None, [6], {"mirror": "file:///nowhere"}, "holds the parent"),
        (None, [6], {"dir": "parent/inside"}, "cannot lie in its parent"),
        (None, [6], {"dir": "."}, "not empty"),
        (as_program, [6], {}, "no steps of Onward's loop"),
        (as_notebook, [6], {}, "not begun from a script"),
        (lambda run: run.sweep.write_text(json.dumps({"number": 1})), [6], {}, "several runs"),
        (lambda run: shutil.rmtree(run.checkpoints), [], {}, "no sound checkpoint"),
        (damage_all, [], {"dir": "fork"}, "no sound checkpoint"),
    ],
)
def test_a_refusal_leaves_no_folder(parent, tmp_path, prepare, arguments, flags, message):
    if prepare:
        prepare(parent)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(OnwardError, match=message):
        fork(parent, *arguments, **flags)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("script", "is_hydra", "is_named"),
    [
        ("lr = args.lr", False, True),
        ("lr = cfg.lr", True, True),
        ("lr, width = cfg.lr, model.config.width", True, True),
        ("trainer.fit(model)", False, True),
        ("lr = run.config.get('lr', cfg.lr)", True, False),
        ("lr = job.config.lr", False, False),
        ("import helper", False, False),
        ("import onward; Mine(onward.Trainer)", False, False),
    ],
)
def test_a_key_that_the_script_does_not_read_is_named(parent, capsys, script, is_hydra, is_named):
    (parent.root.parent / "train.py").write_text(script)
    (parent.root.parent / "helper.py").write_text("lr = run.config.lr")
    if is_hydra:
        parent.sweep.write_text(json.dumps({"parameters": {"lr": "1"}}))
    fork(parent, 6, "lr=5")
    assert ("never sees lr" in capsys.readouterr().out) == is_named


@pytest.mark.parametrize(("text", "skipped"), [("", [3, 15]), ("edited = True", [3])])
def test_where_the_parents_project_is_gone_it_runs_in_the_present_folder(
    parent, tmp_path, monkeypatch, capsys, text, skipped
):
    there, here = tmp_path / "there", tmp_path / "here"
    there.mkdir()
    monkeypatch.chdir(there)
    (there / "train.py").touch()
    record = replace(
        read_record(parent.record), command=Command("script", ["train.py"], str(there))
    )
    parent.record.write_bytes(record.render())
    record_launch(parent, record.launches, there / "train.py", [], "")
    there.rename(here)
    (here / "train.py").write_text(text)

    run, _ = fork(parent, 6)
    assert read_record(run.record).command.cwd == str(here)
    assert f"the script runs in {here}" in capsys.readouterr().out
    assert [entry["step"] for entry in events(run.root, "poisonous_step")] == skipped

    (here / "train.py").unlink()
    with pytest.raises(UsageError, match=r"there, which is not there.*train\.py does not exist"):
        fork(parent, 6)


def test_an_unread_key_is_named_for_a_trainer_behind_a_command_line_too(parent, capsys):
    project = parent.root.parent
    (project / "train.py").write_text("trainer.fit(model)")
    command = Command("program", [sys.executable, "train.py"], str(project))
    parent.record.write_bytes(replace(read_record(parent.record), command=command).render())
    fork(parent, 6, "lr=5")
    assert "never sees lr" in capsys.readouterr().out
