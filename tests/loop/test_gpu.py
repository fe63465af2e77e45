"""The CUDA path. These tests skip on a machine without a GPU."""

import pytest
import torch

from onward.worker.run import core_of
from onward.worker.start import end_current_run
from tests.faults.conftest import Victim
from tests.faults.harness import events
from tests.loop.workload import Noisy, loss_of, network, outcome

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_kills_leave_no_trace_and_restarts_are_warm(lab, precision):
    options = ["--device", "cuda", "--deterministic", "--precision", precision]
    calm, killed = Victim(lab, "calm"), Victim(lab)
    calm.run(*options).finish()
    killed.run(*options, faults={"backward 2": "kill()", "validation 1 4": "kill()"}).finish()

    assert killed.outcome() == calm.outcome()
    assert [attempt["warm"] for attempt in events(killed.folder, "attempt")] == [False, True, True]


def test_snapshots_are_pinned_and_device_generators_come_back(start, tmp_path):
    def launch(folder, steps):
        run = start(dir=tmp_path / folder, device="cuda")
        noise, generator = torch.zeros(1 << 23, device="cuda"), torch.Generator("cuda")
        run.track(noise=noise, generator=generator)
        for _ in run.steps(steps):
            noise += torch.rand(len(noise), device="cuda", generator=generator)
            noise += torch.rand_like(noise)
        buffers = core_of(run).snapshots._capture._buffers.values()
        assert {each._bytes.is_pinned() for each in buffers if each.seconds_pinning} == {True}
        end_current_run()

    for folder, steps in [("run", 2), ("run", 4), ("calm", 4)]:
        launch(folder, steps)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "calm")


def test_a_batch_that_exhausts_the_gpu_is_split(start):
    run = start(device="cuda")
    model = run.prepare(network())
    whole = torch.cuda.get_device_properties(run.device).total_memory

    def loss_fn(batch):
        assert batch[0].is_cuda
        torch.empty(whole * len(batch[0]) // 6, dtype=torch.uint8, device="cuda")
        return loss_of(model)(batch)

    batch = next(iter(run.loader(Noisy(), 8, pin_memory=True)))
    assert run.update(torch.optim.SGD(model.parameters()), loss_fn, batch).count == 8
    assert events(run.dir, "out_of_memory")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_under_nccl(lab, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    options = ["--device", "cuda", "--deterministic", "--nproc", "2", "--strategy", strategy]
    calm, killed = Victim(lab, "calm"), Victim(lab)
    calm.run(*options).finish()
    killed.run(*options, faults={"backward 2 @1": "kill()"}).finish()
    assert killed.outcome() == calm.outcome()
