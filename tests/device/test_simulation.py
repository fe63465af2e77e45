"""The simulation keeps those of CUDA's rules that the other tests here rely on."""

import copy
import multiprocessing

import pytest
import torch
from torch import nn

sim = torch.sim


def test_training_gives_the_cpus_numbers():
    def train(model, device):
        optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            model(images.to(device)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return {name: value.cpu() for name, value in model.state_dict().items()}

    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.LayerNorm(12)
    model, images = nn.Sequential(*layers, nn.Linear(12, 1)), torch.randn(4, 2, 4, 4)
    torch.testing.assert_close(train(copy.deepcopy(model), "sim"), train(model, "cpu"))


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
def test_devices_do_not_mix(other):
    ones = torch.ones(2, device="sim:0")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2, device=other)
    assert (ones + torch.tensor(1.0))[torch.tensor([0])].tolist() == [2]


def test_each_device_has_its_own_generator():
    torch.manual_seed(1)
    host, other = torch.get_rng_state(), sim.get_rng_state(1)
    first = nn.functional.dropout(torch.ones(64, device="sim"))
    assert torch.equal(torch.get_rng_state(), host) and torch.equal(sim.get_rng_state(1), other)
    assert not torch.equal(nn.functional.dropout(torch.ones(64, device="sim")), first)
    sim.default_generators[0].manual_seed(1)
    assert torch.equal(nn.functional.dropout(torch.ones(64, device="sim")), first)
    own = [torch.rand(3, device="sim", generator=torch.Generator("sim")) for _ in range(2)]
    assert torch.equal(*own)


def test_memory_has_a_cap_and_a_peak():
    before = sim.memory_allocated()
    with sim.counting() as counts, sim.capped(before + 6000):
        held = torch.empty(1000, device="sim")
        with pytest.raises(torch.OutOfMemoryError):
            held.clone()
        del held
    assert (counts.peak, sim.memory_allocated()) == (before + 4000, before)


def test_waits_and_launches_are_counted():
    same = [torch.ones(2, device="sim") for _ in range(3)]
    mixed = [*same, same[0].half()]
    for work, waits, launches in [
        (lambda: same[0].view(1, 2).t(), 0, 0),
        (lambda: same[0].sum().item(), 1, 1),
        (lambda: same[0].cpu(), 1, 1),
        (lambda: same[0].nonzero(), 1, 1),
        (lambda: torch.ones(2).to("sim"), 1, 1),
        (lambda: torch.ones(2).to("sim", non_blocking=True), 0, 1),
        (lambda: same[0].to("cpu", non_blocking=True), 0, 1),
        (lambda: torch.empty(2).copy_(same[0], non_blocking=True), 1, 1),
        (lambda: torch.accelerator.current_stream().record_event().synchronize(), 1, 0),
        (lambda: torch._foreach_neg_(same), 0, 1),
        (lambda: torch._foreach_neg_(mixed), 0, 4),
    ]:
        with sim.counting() as counts:
            work()
        assert (counts.waits, counts.launches) == (waits, launches), work.__code__


@pytest.mark.parametrize("fenced", [True, False])
def test_a_copy_on_a_side_stream_is_torn_without_a_fence(fenced):
    weights, host = torch.ones(2, device="sim"), torch.zeros(2, pin_memory=True)
    with torch.Stream() as side:
        host.copy_(weights, non_blocking=True)
        copied = side.record_event()
    assert host.tolist() == [0, 0] and not copied.query()
    if fenced:
        torch.accelerator.current_stream().wait_event(copied)
    weights.add_(1)
    copied.synchronize()
    assert host.tolist() == ([1, 1] if fenced else [2, 2])


def test_a_copy_on_the_default_stream_keeps_its_order_but_arrives_late():
    weights, host = torch.ones(2, device="sim"), torch.zeros(2, pin_memory=True)
    host.copy_(weights, non_blocking=True)
    weights.add_(1)
    torch.accelerator.synchronize(1)
    assert host.tolist() == [0, 0]
    torch.accelerator.synchronize(0)
    assert host.tolist() == [1, 1]


def test_autocast_narrows():
    with torch.autocast("sim", torch.bfloat16):
        output = nn.Linear(2, 2, device="sim")(torch.ones(2, device="sim"))
        assert (output.dtype, output.softmax(0).dtype) == (torch.bfloat16, torch.float32)


def test_a_fork_cannot_use_a_started_device():
    def use():
        with pytest.raises(RuntimeError, match="forked subprocess"):
            torch.ones(1, device="sim")

    sim.init()
    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join(60)
    assert child.exitcode == 0
