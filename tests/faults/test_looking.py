"""A real run, watched and steered from outside while it is killed, stopped and killed whole."""

import json
import os
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from onward.runs.status import read_status
from tests.faults.harness import read_lines, wait_for

SCRIPT = """
    import os, time
    import onward

    run = onward.start()
    print("worker", os.getpid(), flush=True)
    for step in run.steps(10**9):
        run.log(**{"train/loss": float(step)})
        if step % 50 == 0:
            print("reached", step, flush=True)
        time.sleep(0.002)
"""


def steps_shown(folder):
    train = folder / "tensorboard" / "train"
    if not train.exists():
        return []
    reader = EventAccumulator(str(train), {"scalars": 0}).Reload()
    return [event.step for tag in reader.Tags()["scalars"] for event in reader.Scalars(tag)]


@pytest.mark.slow
def test_a_run_is_followed_stopped_and_found_dead(lab):
    lab.write("train.py", SCRIPT)
    folder = lab.folder / "run"
    words = ("run", "--dir", folder, "--device", "cpu", "--save-every", "1000000steps", "train.py")

    first = lab.onward(*words)
    first.wait_until(lambda: steps_shown(folder))
    assert read_status(folder).state == "running"
    first.end()
    wait_for(lambda: read_status(folder).state == "dead")

    # Nothing was saved, so this launch goes back behind all that TensorBoard has.
    second = lab.onward(*words)
    second.wait_for_output("reached 50")
    follower = lab.onward("logs", "-f", folder)
    follower.wait_for_output("--- attempt 2 ---")
    os.kill(int(second.output.split("worker ")[1].split()[0]), signal.SIGKILL)
    follower.wait_for_output("restart at step")
    assert "has stopped and saved at step" in lab.onward("stop", folder).finish()
    second.finish(75)
    assert "--- attempt 3 ---" in follower.finish()
    assert "stopped and saved" in follower.output

    logged = [row["step"] for row in read_lines(folder / "metrics.jsonl")]
    assert steps_shown(folder) == logged == list(range(len(logged)))
    facts = json.loads(lab.onward("show", "--json", folder).finish())
    assert [incident["kind"] for incident in facts["incidents"]] == ["died", "restart", "stopped"]
