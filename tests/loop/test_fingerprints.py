"""What steps leave on the status page for a restart to compare."""

import itertools

import pytest
import torch

from onward.protocol.self_check import parse
from onward.worker.run import core_of


@pytest.fixture
def fingerprints(start, tmp_path):
    """Train four steps in a new run, and return the fingerprints of each."""
    numbers = itertools.count()

    def train(style, wrong=None, device="cpu"):
        run = start(
            dir=tmp_path / f"run{next(numbers)}", device=device, deterministic=device != "cpu"
        )
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)).to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, **({} if style == "no optimizer" else {"optimizer": optimizer}))
        for step in run.steps(4):
            batch = torch.randn(5, 4, device=run.device)
            if step == 2 and wrong == "batch":
                batch[0] += 0.01
            if step == 2 and wrong == "rate":
                optimizer.param_groups[0]["lr"] = 0.101
            if step == 1 and wrong == "storage":
                for weight in model.parameters():
                    weight.data = weight.data.clone()
            if style == "update":
                run.update(optimizer, lambda x: model(x).square().mean(), batch)
            else:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            if device != "cpu":
                torch.cuda.synchronize()
        found = parse(core_of(run).attempt.status.fingerprints_since(0)[0], 0)
        return [{key: v for key, v in found.items() if key[0] == step} for step in range(4)]

    return train


@pytest.mark.parametrize("style", ["update", "by hand", "no optimizer"])
def test_a_wrong_batch_or_rate_shows_in_its_own_step(fingerprints, style):
    right = fingerprints(style)
    assert all(right)
    assert fingerprints(style, "storage") == right
    for wrong in ("batch", "rate"):
        found = fingerprints(style, wrong)
        assert found[:2] == right[:2]
        assert found[2].keys() == right[2].keys() and found[2] != right[2]


@pytest.mark.gpu
def test_on_a_gpu_they_arrive_a_step_late_at_most(fingerprints):
    right, wrong = fingerprints("by hand", device="cuda"), fingerprints("by hand", "rate", "cuda")
    torch.use_deterministic_algorithms(False)
    assert all(right[:3])
    assert wrong[:2] == right[:2] and wrong[2] != right[2]
