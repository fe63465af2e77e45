"""Draws, running out of memory, `--deterministic` and real kills, on the device."""

import contextlib
import io

import pytest
import torch
from torch import nn

from onward.errors import OnwardError
from onward.tensors.memory import is_out_of_memory
from onward.worker.run import core_of
from tests.device.test_restoring import resumed
from tests.faults.conftest import Victim
from tests.faults.harness import events
from tests.loop import test_resume
from tests.loop.workload import Noisy, loss_of, network

sim = torch.sim
NO_ENGINE = "FIND was unable to find an engine to execute this computation"


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (test_resume.design_example, {"precision": "bf16"}),
        (test_resume.fp16_with_no_batch, {"precision": "fp16", "lanes": 2}),
        (test_resume.accumulation_across_epochs, {}),
        (test_resume.two_optimizers_at_their_own_pace, {}),
        (test_resume.steps_over_an_endless_loader, {"lanes": 2}),
    ],
)
def test_loops_of_each_shape_resume_exactly(script, settings, start, tmp_path):
    resumed(start, script, tmp_path, at=5, **settings)


class DrawsOnDevice(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(3, device="sim") + index


class StreamOnDevice(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (DrawsOnDevice()[index] for index in range(8))


@pytest.mark.parametrize("data", [DrawsOnDevice, StreamOnDevice])
def test_a_data_set_may_draw_on_the_device(data, start, tmp_path):
    def script(run, point):
        train = run.loader(data(), 2, collate_fn=lambda rows: nn.functional.dropout(sum(rows)))
        for _ in run.epochs(2):
            for batch in train:
                run.state["sum"] = run.state.get("sum", 0) + batch + torch.rand_like(batch)
                point()

    resumed(start, script, tmp_path)


def refuse():
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="sim")


def without_an_engine(size):
    try:
        return torch.empty(size, dtype=torch.uint8, device="sim")
    except torch.OutOfMemoryError:
        pass
    raise RuntimeError(NO_ENGINE)


@pytest.mark.parametrize(
    "allocate", [lambda size: torch.empty(size, dtype=torch.uint8, device="sim"), without_an_engine]
)
def test_a_batch_beyond_the_cap_is_split_and_a_resume_splits_it_alike(allocate, start, tmp_path):
    def script(run, point):
        model = run.prepare(network())
        run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))

        def loss_fn(batch):
            allocate(len(batch[0]) << 20)
            return loss_of(model)(batch)

        train = run.loader(Noisy(24), 8, pin_memory=True)
        for _ in run.epochs(2):
            for batch in train:
                assert run.update(optimizer, loss_fn, batch).count == 8
                point()

    with sim.capped(1 << 40):  # which takes the run's own cap off again
        resumed(start, script, tmp_path, at=3, memory_cap=sim.memory_allocated() + (5 << 20))
    assert events(tmp_path / "run", "out_of_memory")


def test_a_missing_engine_is_only_blamed_on_memory_that_was_refused():
    with pytest.raises(torch.OutOfMemoryError) as explained:
        torch.empty(1 << 40, device="sim")
    assert is_out_of_memory(explained.value)
    assert not is_out_of_memory(RuntimeError(NO_ENGINE))
    refuse()
    error = RuntimeError(NO_ENGINE.replace("FIND", "GET"))
    assert is_out_of_memory(error) and is_out_of_memory(error)


@pytest.fixture
def deterministic(start):
    yield start(deterministic=True)
    torch.use_deterministic_algorithms(False)


def test_deterministic_overrules_a_late_benchmark_and_names_refused_memory(deterministic, capfd):
    torch.backends.cudnn.benchmark = True
    for step in deterministic.steps(3):
        assert not torch.backends.cudnn.benchmark
        if step == 1:
            assert "refused memory" not in (said := capfd.readouterr().err)
            refuse()
    assert said.count("cudnn.benchmark") == 1 and "refused memory" in capfd.readouterr().err


def test_kills_under_the_supervisor_leave_no_trace(lab):
    options = ["--deterministic", "--device", "auto", "--save-every", "2steps"]
    calm, killed = Victim(lab, "calm"), Victim(lab)
    launches = [
        calm.run(*options, workers=1),
        killed.run(
            *options, workers=1, faults={"backward 3": "kill()", "validation 1 4": "kill()"}
        ),
    ]
    for launch in launches:
        launch.finish()
    assert killed.outcome() == calm.outcome()
    assert [attempt["warm"] for attempt in events(killed.folder, "attempt")] == [False, True, True]


def test_a_step_by_hand_is_fingerprinted_with_no_wait(deterministic):
    run, model = deterministic, nn.Linear(2, 2, device="sim")
    run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    for _ in run.steps(4):
        model.weight.sum().backward()
        with sim.counting() as counts:
            optimizer.step()
        assert counts.waits == 0
    assert core_of(run).attempt.status.fingerprints >= 2


def test_a_leak_of_the_devices_memory_is_noticed(start):
    run = start(on_leak="fail", memory_cap=sim.memory_allocated() + (1 << 30))
    hoard = io.StringIO()  # Onward does not look into it, and so takes nothing for state.
    hoard.tensors = []
    with sim.capped(1 << 40), pytest.raises(OnwardError, match="GPU memory has grown"):
        for _ in run.steps(1500):  # The device would give more than the guard's cap.
            hoard.tensors.append(torch.empty(4 << 20, dtype=torch.uint8, device="sim"))
    hoard.tensors.clear()
