"""When snapshots are taken. `tests/device` has those of their copies from an accelerator."""

import torch

from onward.worker.run import core_of
from tests.faults.harness import wait_for


def test_a_large_state_that_grows_in_every_step_still_gets_snapshots(start):
    run = start(save_every="1h")
    run.track(ballast=torch.zeros(5 << 20))
    core, losses = core_of(run), run.state.setdefault("losses", [])
    for step in run.steps(4):
        losses.append(torch.tensor(float(step)))
        wait_for(lambda: not core.attempt.store.busy)
        newest, core.snapshots._snapshot_at = core.attempt.store.newest(), 0
    assert newest and newest.in_memory
