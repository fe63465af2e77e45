import contextlib
import json
import shutil
import signal

import pytest

from tests.faults.conftest import Victim
from tests.faults.harness import Lab, events, is_gone, read_lines, wait_for
from tests.faults.test_replay import contents
from tests.loop.workload import outcome
from tests.release.stored import ENVIRONMENT, StoredRun

pytestmark = pytest.mark.slow

SPOIL = "model[0].weight.data[0, 0] = torch.nan"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A finished run of 12 steps that keeps those of 4, 8 and 12, and has skipped 5 and 9."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("fork"))) as lab:
        victim = Victim(lab, "parent")
        faults = {"updated 5!": SPOIL, "updated 9!": SPOIL}
        url = f"file://{lab.folder}/bucket"
        victim.run("--name", "old", "--mirror", url, faults=faults, lr=0.01).finish()
        before = contents(victim.folder)
        yield victim.folder
        assert contents(victim.folder) == before


def rows(run):
    return read_lines(run / "metrics.jsonl")


def skipped(run):
    return [entry["step"] for entry in events(run, "poisonous_step")]


def test_from_a_mirror_with_nothing_changed_it_ends_as_its_parent(parent, lab):
    url = f"file://{parent.parent}/bucket"
    bucket = contents(parent.parent / "bucket")

    output = lab.onward("fork", url, "--step", 7, "--root", "forks").finish()

    fork = lab.folder / "forks/victim/000"
    assert "from the checkpoint of step 4" in output and "with the same loss" in output
    assert "step 3\n" not in output
    assert outcome(fork) == outcome(parent)
    assert contents(parent.parent / "bucket") == bucket
    shown = json.loads(lab.onward("show", fork, "--json").finish())
    assert (shown["parent"]["path"], shown["parent"]["step"]) == (url, 7)
    assert shown["created"] > shown["parent"]["created"] and shown["mirror"] is None


def test_changes_wait_for_their_step_through_kills_and_in_a_fork_of_the_fork(parent, lab):
    fork, faults = lab.folder / "fork", {"updated 4": "kill()", "updated 6": "pause()"}
    words = ["fork", parent, "--step", 7, "--set", "lr=0.5", "--dir", "fork"]
    first = lab.onward(*words, FAULTS=json.dumps(faults))
    first.wait_for_output("paused until go")
    workers = first.descendants()
    first.process.send_signal(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, workers)))

    lab.onward("resume", fork, "--set", "+epochs=4").finish()

    ours, theirs = ({row["step"]: row for row in rows(run)} for run in (fork, parent))
    assert all(ours.get(step) == theirs.get(step) for step in range(7))
    assert ours[7]["train/loss"] == theirs[7]["train/loss"]
    assert ours[7]["train/lr"] == pytest.approx(50 * theirs[7]["train/lr"])
    assert skipped(fork) == [5] and outcome(fork)["place"] == (16, 4)

    # It goes over step 7 from the beginning, and has to change its rate there too.
    for checkpoint in fork.glob("checkpoints/step-00000000?"):
        shutil.rmtree(checkpoint)
    output = lab.onward("fork", fork, "--step", 2, "--dir", "again").finish()
    assert "from the beginning" in output
    assert outcome(lab.folder / "again") == outcome(fork)


def test_a_live_parent_on_two_ranks_goes_on_untouched(lab):
    victim = Victim(lab)
    options = ["--nproc", 2, "--keep", 1, "--save-every", "3steps"]
    live = victim.run(*options, faults={"updated 7 @0": "pause()"})
    live.wait_for_output("paused until go")
    live.wait_until((victim.folder / "checkpoints/step-000000006").exists)

    fork = lab.onward("fork", "run", "--step", 7, "--dir", "fork")
    fork.wait_for_output("forking")
    (lab.folder / "go").touch()

    live.finish()
    assert "replayed up to step 7" in fork.finish()
    assert outcome(lab.folder / "fork") == victim.outcome()


OWN_FILES = """
    import torch, onward

    run = onward.start(dir="parent", device="cpu", keep="all")
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, optimizer=optimizer)
    last = None
    for epoch in run.epochs(run.config.get("epochs", 2)):
        for _ in run.steps(2):
            run.update(optimizer, lambda: model(torch.randn(2)).square().sum() * SCALE)
        if last:
            last.unlink(missing_ok=True)
        last = run.dir / f"epoch-{epoch}.txt"
        last.write_text(run.config["api_key"][:2])
"""


def test_a_finished_run_gets_more_epochs_and_keeps_its_files_and_its_secret(lab):
    lab.write("train.py", OWN_FILES.replace("SCALE", "1"))
    lab.write("config.yml", "epochs: 2\napi_key: hunter2hunter2")
    lab.python("train.py").finish()
    before = contents(parent := lab.folder / "parent")
    assert "ONWARD_SECRET_API_KEY" in lab.onward("fork", parent).finish(2)

    key = {"ONWARD_SECRET_API_KEY": "hunter2hunter2"}
    lab.onward("fork", parent, "--set", "epochs=3", "--name", "more", **key).finish()

    fork = lab.folder / "runs/train/000_more"
    assert [path.name for path in fork.glob("epoch-*")] == ["epoch-2.txt"]
    assert rows(fork)[:4] == rows(parent) and len(rows(fork)) == 6
    assert not any(data and b"hunter2" in data for _, data in contents(fork).values())

    lab.write("train.py", OWN_FILES.replace("SCALE", "2"))
    output = lab.onward("fork", parent, "--step", 3, **key).finish()
    assert "train.py has changed" in output and "has not given the parent's state" in output
    assert contents(parent) == before


def test_a_parent_of_format_1_gives_its_own_bits(lab):
    run = StoredRun("decisions", lab)
    shutil.rmtree(run.folder / "checkpoints/step-000000008")
    lab.onward("fork", run.folder, "--step", 8, "--dir", "fork", **ENVIRONMENT).finish()
    shutil.rmtree(run.folder)
    (lab.folder / "fork").rename(run.folder)
    del run.expected["finished"]["metrics"]["train/loss at 7"]  # Now finite, yet not applied.
    run.check_the_result()
