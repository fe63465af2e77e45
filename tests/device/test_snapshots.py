"""A snapshot's copy from the device goes on beside the next step, and is never torn."""

import gc
import time

import pytest
import torch
from torch import nn

from onward.runs.paths import STATE_FILE
from onward.state.file import StoredStateFile
from onward.store import snapshots as store_module
from onward.tensors.host_copy import HostCopy
from onward.worker.run import core_of
from tests.faults.harness import events, wait_for
from tests.loop.workload import digest

WIDTH = 256  # A square weight is then large enough to be copied late.


class Training:
    """A run in which the test says when a snapshot is due, and looks at what the store holds."""

    def __init__(self, run, **embedding):
        self.run, self.snapshots, self.store = (
            run,
            core_of(run).snapshots,
            core_of(run).attempt.store,
        )
        layers = [nn.Embedding(WIDTH, WIDTH, **embedding), nn.BatchNorm1d(WIDTH)]
        self.model = run.prepare(nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.average = torch.zeros(WIDTH, WIDTH, device=run.device)
        self.batch = torch.arange(8, device=run.device)
        run.track(model=self.model, optimizer=self.optimizer)
        run.track(average=self.average, batch=self.batch)
        self.true = {}  # by step

    def loss(self, batch):
        return self.model(batch).square().mean()

    def update(self):
        self.run.update(self.optimizer, self.loss, self.batch)

    def by_hand(self):
        self.optimizer.zero_grad()
        self.loss(self.batch).backward()
        self.optimizer.step()

    def steps(self, count, due):
        """Yield the steps, with a snapshot before those that are `due`, and no others."""
        for step in self.run.steps(count):
            yield step
            state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
            for number, moments in self.optimizer.state_dict()["state"].items():
                state |= {f"optimizer/state/{number}/{k}": v for k, v in moments.items()}
            state["average"] = self.average
            self.true[step + 1] = {name: digest(value) for name, value in state.items()}
            wait_for(lambda: not self.store.busy)
            self.snapshots._snapshot_at = 0 if step + 1 in due else float("inf")

    def newest(self):
        """Return the step of the snapshot that a restart would go on from, having checked it."""
        if not (saved := self.store.newest()):
            return None
        file, true = StoredStateFile(saved.files[STATE_FILE]), self.true[saved.step]
        assert {name: digest(file.tensor(name)) for name in true} == true
        return saved.step


@pytest.fixture
def train(start):
    return lambda **embedding: Training(start(save_every="1h"), **embedding)


@pytest.mark.parametrize("way", ["update", "by_hand"])
def test_the_copy_overlaps_a_step_and_is_published_once_it_is_whole(train, way):
    training, seen = train(), []
    for _ in training.steps(8, due={2, 5}):
        seen.append((training.newest(), len(training.snapshots._capture._under_way)))
        training.average += 1  # Like the batch norm's buffers, it changes before the fence.
        getattr(training, way)()

    assert [step for step, _ in seen][:3] == [None] * 3 and seen[2][1] == 1
    assert seen[4] == (2, 0) and seen[5] == (2, 1) and seen[7] == (5, 0)
    assert not training.store._tears


def test_starting_one_takes_no_wait_and_next_to_no_memory(train):
    training = train()
    steps = training.steps(3, due=())
    for _ in range(2):
        next(steps)
        training.by_hand()
    training.snapshots._snapshot_at, before = 0, torch.sim.memory_allocated()
    with torch.sim.counting() as counts:
        training.snapshots.at_safe_point(pass_ended=False)

    (copy,) = training.snapshots._pending.filled.copies.values()
    assert counts.waits == 0
    assert counts.peak - before < training.average.nbytes / 4
    copy.wait()
    assert len(copy.checksums()) == 6, "two weights, each with its two moments"


def clamp(training):
    training.model[2].weight.data.clamp_(-0.01, 0.01)
    training.update()


def swap_rows(training):
    weight = training.model[2].weight.data
    weight.copy_(weight.flip(0))
    training.update()


def perturb_and_put_back(training):
    weight = training.model[2].weight.data
    kept = weight.clone()
    weight += 1
    torch.sim.synchronize()  # The copy reads it now.
    weight.copy_(kept)
    training.update()


@pytest.mark.parametrize(
    ("step", "embedding", "torn"),
    [
        (clamp, {}, "model/2.weight"),
        (swap_rows, {}, "model/2.weight"),
        (perturb_and_put_back, {}, "model/2.weight"),
        (Training.update, {"max_norm": 0.1}, "model/0.weight"),
    ],
)
def test_a_weight_that_changes_before_the_fence_is_found_out(train, step, embedding, torn):
    training, seen = train(**embedding), []
    for _ in training.steps(8, due={1, 4}):
        seen.append(training.newest())
        step(training)

    assert seen[:5] == [None] * 5 and seen[7] == 4
    assert training.store._tears == ({torn},)


def test_nothing_is_copied_late_after_two_torn_snapshots(train):
    training = train()
    for step in training.steps(10, due={1, 4, 7}):
        moments = training.optimizer.state[training.model[0].weight]
        if written := {1: "exp_avg", 4: "exp_avg_sq"}.get(step):
            moments[written].data.mul_(0.5)
        if step == 7:
            training.model[2].weight.data.mul_(0.5)
        training.update()
        newest = training.newest()
    assert (newest, len(training.store._tears)) == (7, 2)


def test_an_error_just_after_its_start_keeps_the_snapshot(train):
    training = train()
    with pytest.raises(KeyError):
        for step in training.steps(8, due={2}):
            if step == 2:
                raise KeyError
            training.update()
    gc.collect()
    assert training.newest() == 2


@pytest.mark.parametrize("end", ["finish", "stop", "named"])
def test_a_save_does_not_rely_on_a_snapshot_that_is_under_way(train, end):
    training = train()
    with pytest.raises((KeyboardInterrupt, SystemExit)) if end == "stop" else torch.enable_grad():
        for step in training.steps(4 if end == "stop" else 3, due={2, 3}):
            clamp(training)
            if step == 2 and end == "stop":
                core_of(training.run).attempt.status.stop = 75
            if step == 2 and end == "named":
                training.run.save("kept")

    assert training.newest() == 3
    assert (training.run.dir / "checkpoints/step-000000003").is_dir()
    assert (training.run.dir / "checkpoints/kept").is_dir() == (end == "named")


def test_every_device_of_a_model_is_waited_for(start):
    run = start()
    halves = [nn.Parameter(torch.ones(WIDTH, WIDTH, device=f"sim:{index}")) for index in (0, 1)]
    optimizer, seen = torch.optim.SGD(halves, lr=1), {}
    run.track(model=nn.ParameterList(halves), optimizer=optimizer)

    def look():
        if saved := core_of(run).attempt.store.newest():
            file = StoredStateFile(saved.files[STATE_FILE])
            seen[saved.step] = [set(file.tensor(f"model/{n}").unique().tolist()) for n in (0, 1)]

    for _ in run.steps(5):
        look()
        for half in halves:
            half.grad = torch.ones_like(half)
        optimizer.step()
    look()
    assert {1, 5} <= seen.keys()
    assert seen == {step: [{1 - step}] * 2 for step in seen}
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.parametrize(("fenced", "milliseconds"), [(False, 0), (True, 0.8)])
def test_the_cost_of_a_late_copy_is_what_the_fence_waits(fenced, milliseconds):
    source = torch.ones(2_000_000, device="sim")
    copy = HostCopy([], {"weight": (torch.empty(len(source), pin_memory=True), source)})
    if fenced:
        copy.fence()
    copy.wait()
    assert copy.seconds_at_fence() * 1000 == pytest.approx(milliseconds)


def test_the_pause_after_a_snapshot_follows_from_what_the_device_has_lost(start):
    run = start()
    weight = nn.Parameter(torch.ones(1 << 22, device=run.device))
    optimizer, snapshots = torch.optim.SGD([weight]), core_of(run).snapshots
    run.track(weight=weight, optimizer=optimizer, first=torch.ones(1 << 20, device=run.device))
    for _ in run.steps(10**9):
        if pending := snapshots._pending:
            optimizer.step()
            before = time.monotonic()
            snapshots.settle()
            break
    first, late = 4 * (1 << 20) / 1e10, weight.nbytes / 1e10  # at the simulation's 10 GB/s
    assert pending.stopwatch.seconds() == pytest.approx(first, rel=0.01)
    assert pending.filled.seconds_at_fence == pytest.approx(late)
    assert snapshots._snapshot_at >= before + 9 * (pending.filled.seconds_to_launch + late)


def test_a_slot_that_is_given_up_is_unpinned(train, monkeypatch):
    training, before, pinned = train(), torch.sim.pinned_bytes(), []
    for step in training.steps(5, due=()):
        training.update()
        training.run.save()
        pinned.append(torch.sim.pinned_bytes() - before)
        if step >= 2:
            free = pinned[2] // 2 if step == 2 else 0  # With the slots' own, enough for one.
            monkeypatch.setattr(store_module, "available_memory", lambda free=free: free)
            training.store._slots_fitted = (0, 0.0)
    assert pinned[2] > 2 * training.average.nbytes
    assert pinned[3:] == [pytest.approx(pinned[2] / 2, rel=0.01), 0]


# The simulation has no collectives, so the run itself is on the CPU. ZeRO's shares make
# each rank copy its own file, as under FSDP2.
RANKS = """
    import os, pathlib, torch, onward
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from onward.worker.run import core_of

    run = onward.start()
    small = run.prepare(torch.nn.Linear(2, 2))
    zero = ZeroRedundancyOptimizer(small.parameters(), torch.optim.Adam)
    weight = torch.nn.Parameter(torch.zeros(256, 256, device="sim"))
    optimizer = torch.optim.SGD([weight], lr=1)
    run.state["own"] = own = torch.zeros(4, device="sim")
    run.track(small=small, zero=zero, weight=weight, optimizer=optimizer)
    snapshots = core_of(run).snapshots
    for step in run.steps(12):
        if step == 1:  # Unlike a GPU's, the simulation's pinned pages do not outlive their file.
            torch.sim.synchronize()
            torch.distributed.barrier()
        if step == 1 and run.rank == 0 and snapshots._pending:
            print("a named save while the shared copy is under way")
            run.save("named")
        if step == 9 and run.rank == 1 and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), 9)
        if not snapshots._pending:
            core_of(run).attempt.store.newest()  # waits for its checks
            snapshots._snapshot_at = 0
        own += 1 + run.rank
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    print(f"rank {run.rank} has {weight.unique().tolist()} and {own.unique().tolist()}")
"""


@pytest.mark.slow
def test_ranks_publish_together_once_all_their_copies_are_done(lab):
    options = ["--dir", "run", "--device", "cpu", "--nproc", "2", "--save-every", "1h"]
    output = lab.onward("run", *options, lab.write("ranks.py", RANKS)).finish()

    assert "a named save while" in output
    assert "rank 0 has [-12.0] and [12.0]" in output and "rank 1 has [-12.0] and [24.0]" in output
    (restart,) = events(lab.folder / "run", "restart")
    assert restart["step"] >= 5
