"""Restarts that check themselves. The harness fails every other test on a mismatch."""

import json
import re

import pytest

from onward.protocol.self_check import FingerprintFile, parse
from tests.faults.harness import MISMATCH, events, read_lines

# A hand-written loop that logs nothing, and that depends on a file.
SCRIPT = """
    import os, signal, time
    from pathlib import Path
    import torch
    import onward

    run = onward.start(device="cpu", dir="run", save_every="10steps")
    model = run.prepare(torch.nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)

    def is_first(name):
        path = Path(name)
        return not path.exists() and not path.touch()

    for step in run.steps(20):
        while Path("slow").exists() and run.rank == 0:
            time.sleep(0.01)
        scale = 2 if Path("drift").exists() and run.rank == run.world_size - 1 else 1
        model(scale * torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        exec(os.environ["FAULT"])
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def verdicts(lab):
    return [entry["result"] for entry in events(lab.folder / "run", "redone")]


@pytest.mark.slow
def test_a_match_a_slow_match_and_a_mismatch_on_another_rank(lab):
    lab.expects_mismatch = True
    lab.write("train.py", SCRIPT)
    fault = f"""
if step == 3 and run.rank == 0 and is_first("a"): {KILL}
if step == 7 and run.rank == 0 and is_first("b"): Path("slow").touch(); {KILL}
if step == 14 and run.rank == 0 and is_first("c"): Path("drift").touch(); {KILL}
"""
    launched = lab.onward("run", "--nproc", "2", "train.py", FAULT=fault)
    launched.wait_for_output("restart at step 7")
    (lab.folder / "slow").unlink()
    output = launched.finish()

    assert re.search(r"restart at step 3: .*; lost .*; \d redone steps? matched\n", output)
    assert re.search(
        r"restart at step 7: [^;]*; lost [^;]*\n(.*\n)?.*since step \d: \d redone steps? matched",
        output,
    )
    assert re.search(rf"restart at step 14: .* s; redone step 1\d {MISMATCH}.*onward check", output)
    assert verdicts(lab) == ["matched", "matched", "differed"]
    assert not (lab.folder / "run" / ".fingerprints").exists()
    assert not read_lines(lab.folder / "run" / "metrics.jsonl")

    shown = " ".join(lab.onward("show", "run").finish().split())
    assert shown.count("matched") == 2 and shown.count(MISMATCH) == 2
    incidents = json.loads(lab.onward("show", "--json", "run").finish())["incidents"]
    assert [incident["verdict"]["result"] for incident in incidents] == verdicts(lab)


@pytest.mark.slow
def test_a_launch_checks_itself_against_one_that_was_killed_whole(lab):
    lab.expects_mismatch = True
    lab.write("train.py", SCRIPT)
    folder = lab.folder / "run"

    def kill_after(step):
        launched = lab.onward(
            "run", "train.py", FAULT=f"step == {step} and (print('paused'), time.sleep(999))"
        )
        launched.wait_for_output("paused")
        launched.wait_until(lambda: events(folder, "checkpoint"))
        launched.wait_until(lambda: last_fingerprint(folder) == step)
        if step > 13:
            launched.wait_for_output("since step")
        launched.end()
        return launched.output

    assert "redone" not in kill_after(13)
    output = kill_after(15)
    assert "since step 10: 4 redone steps matched" in output
    (lab.folder / "drift").touch()
    assert f"redone step 10 {MISMATCH}" in lab.python("train.py", FAULT="").finish()
    assert verdicts(lab) == ["matched", "differed"]


def last_fingerprint(folder):
    _, data = FingerprintFile(folder / ".fingerprints").read()
    return max(parse(data, 0), default=(None,))[0]
