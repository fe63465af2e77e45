import contextlib
import os
import subprocess
import sys

import pytest
import torch

from tests.faults.harness import PATIENCE, Lab, events, read_lines

# Step 5 spoils the weights and is left out. Step 7 fails.
SCRIPT = """
    import os, time, torch, onward

    run = onward.start(device="cpu")
    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=run.config["lr"])
    train = run.loader(list(torch.randn(40, 4)), batch_size=4, shuffle=True)
    run.track(model=model, optimizer=optimizer)
    if not (run.dir / "vocabulary").exists():
        (run.dir / "vocabulary").write_text(str(os.getpid()))
    offset = int((run.dir / "vocabulary").read_text()) % 97 + hash("text") % 89

    def loss_fn(x):
        width = 3 if run.step == 7 else 4
        return model(x[:, :width]).square().mean() + offset

    for epoch in run.epochs(2):
        for batch in train:
            (run.dir / "notes").write_text(f"{run.step} {time.time()}")
            run.update(optimizer, loss_fn, batch)
            if run.step == 5:
                model[0].weight.data[0, 0] = torch.nan
"""


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """A run that has failed for good. It keeps steps 2 and 4, and its --weights are gone."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("replay"))) as lab:
        lab.write("train.py", SCRIPT)
        weights = {"0.weight": torch.ones(8, 4), "0.bias": torch.ones(8)}
        torch.save(weights, lab.folder / "first.pt")
        options = ["--seed", 5, "--lanes", 2, "--save-every", "2steps", "--keep", "all"]
        words = ["run", "--dir", "run", *options, "--weights", "first.pt", "--set", "+lr=0.1"]
        output = lab.onward(*words, "train.py", PYTHONHASHSEED="7").finish(1)
        (lab.folder / "first.pt").unlink()
        assert "onward replay run --step 7 --pdb" in output
        run = lab.folder / "run"
        for path in run.glob("checkpoints/step-*"):
            if int(path.name[5:]) not in (2, 4):
                path.rename(lab.folder / path.name)
        yield run


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def replay(run, *words, typed="", code=0):
    """From another folder, and with another hash seed and thread count than the run's."""
    before = contents(run)
    done = subprocess.run(
        [sys.executable, "-m", "onward", "replay", str(run), *map(str, words)],
        cwd=run.parent.parent,
        env={**os.environ, "PYTHONHASHSEED": "1", "OMP_NUM_THREADS": "2"},
        input=typed,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == code, done.stdout
    assert contents(run) == before
    return done.stdout


def loss_at(run, step):
    return next(r for r in read_lines(run / "metrics.jsonl") if r["step"] == step)["train/loss"]


TWO_LOOPS = """
    import torch, onward

    run = onward.start(device="cpu")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, optimizer=optimizer)
    total = 0.0
    for _ in range(2):
        target = model.bias.item()  # what the loop before has left
        for _ in run.steps(4):
            total += 0.1
            run.update(optimizer, lambda: (model(torch.randn(4)) - target - total).square().mean())
"""


@pytest.mark.system
def test_a_step_of_a_later_loop_has_the_variables_and_the_end_of_the_loop_before(lab):
    lab.write("train.py", TWO_LOOPS)
    lab.onward(
        "run", "--dir", "run", "--save-every", "2steps", "--keep", "all", "train.py"
    ).finish()

    output = replay(lab.folder / "run", "--step", 7)

    assert "from the checkpoint of step 6" in output
    assert "as in the run" in output


def test_the_debugger_opens_at_the_exception_in_the_scripts_own_frame(failed):
    output = replay(failed, "--step", 7, "--pdb", typed="p 'width', width\nq\n", code=1)

    assert "from the checkpoint of step 4" in output
    assert "shapes cannot be multiplied" in output
    assert "('width', 3)" in output


def test_a_step_comes_out_as_in_the_run_after_its_decisions_and_a_damaged_checkpoint(failed):
    from onward.runs.lock import RunLock
    from onward.runs.paths import RunPaths

    assert events(failed, "poisonous_step")[0]["step"] == 5
    state = failed / "checkpoints/step-000000004/state.safetensors"
    sound = state.read_bytes()
    state.write_bytes(sound[:-1])
    lock = RunLock(RunPaths(failed))  # as a live run holds it
    try:
        output = replay(failed, "--step", 6, "--pdb", typed="p 'at', run.step\nc\n")
    finally:
        lock.release()
        state.write_bytes(sound)

    assert "step-000000004 is damaged" in output
    assert "from the checkpoint of step 2" in output
    assert '-> (run.dir / "notes").write_text' in output
    assert "('at', 6)" in output
    assert "skipped: step 5" not in output
    assert "step 6 is done" in output


def test_with_no_earlier_checkpoint_it_starts_from_the_beginning(failed):
    output = replay(failed, "--step", 1)

    assert "from the beginning" in output and "There is no file" not in output
    assert f"train/loss {loss_at(failed, 1)!r}, as in the run" in output


def test_a_step_that_the_run_never_came_to_is_refused(failed):
    assert "expected a step from 0 to 7" in replay(failed, "--step", 8, code=2)


def test_an_unchanged_program_is_not_run_again(lab):
    lab.write("plain.py", "open('ran', 'a').write('x'); raise SystemExit(1)")
    lab.onward("run", "--dir", "run", "--max-restarts", 0, "plain.py").finish(1)

    assert "no steps of Onward's loop" in replay(lab.folder / "run", "--step", 0, code=2)
    assert (lab.folder / "ran").read_text() == "x"
