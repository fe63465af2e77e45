"""A resume takes no more of the device's memory than training, and moves no tensor."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

from onward.worker.start import end_current_run
from tests.loop.workload import outcome

sim = torch.sim
WIDTH, LAYERS = 128, 8
WEIGHTS = 4 * WIDTH * WIDTH * LAYERS  # bytes


class Interrupted(Exception):
    pass


def network():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), fused=True, **options)


def batches(run):
    return run.loader(torch.randn(4, WIDTH), batch_size=1)


def by_update(run, point):
    model = run.prepare(network())
    run.track(model=model, optimizer=(optimizer := adam(model)))
    train = batches(run)
    for _ in run.epochs(2):
        for batch in train:
            run.update(optimizer, lambda x: model(x).sum(), batch)
            point()


def warmed_up_and_accumulating(run, point):
    model = run.prepare(network())
    run.track(model=model, optimizer=(optimizer := adam(model)))
    model(torch.ones(WIDTH, device=run.device)).sum().backward()
    optimizer.step()
    for batch in (batch for _ in run.epochs(2) for batch in batches(run)):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        model(batch).sum().backward()
        point()


class Learner:
    def __init__(self, device):
        self.model = network().to(device)
        self.optimizer = adam(self.model)


def within_an_object(run, point):
    run.track(learner=(learner := Learner(run.device)))
    train = batches(run)
    for _ in run.epochs(2):
        for batch in train:
            learner.model(batch).sum().backward()
            learner.optimizer.step()
            learner.optimizer.zero_grad(set_to_none=False)
            point()


def with_copies_of_its_own(run, point):
    """Copies that it updates in place, or has made in an earlier epoch."""
    model = run.prepare(network())
    run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    averages = [[weight.detach().clone() for weight in model.parameters()] for _ in range(2)]
    train, kept = batches(run), []
    for epoch in run.epochs(2):
        for batch in train:
            run.update(optimizer, lambda x: model(x).sum(), batch)
            for average in averages:
                torch._foreach_lerp_(average, [w.detach() for w in model.parameters()], 0.1)
            point()
        if epoch == 0:
            run.state["best"] = [copy.deepcopy(model.state_dict()) for _ in range(2)]
            kept += [copy.deepcopy(model.state_dict()) for _ in range(2)]
    run.state["sums"] = [weight.sum() for weight in (*averages[1], *kept[1].values())]


def launch(start, script, folder, at=None, **settings):
    """Return the most memory that the script has taken."""
    passed = io.StringIO()  # A count in a variable would be restored with the script's own.

    def point():
        passed.write(".")
        if passed.tell() == at:
            raise Interrupted

    end_current_run()
    gc.collect()
    before = sim.memory_allocated(0)
    with sim.counting(0) as counts:
        try:
            script(start(dir=folder, save_every="1step", **settings), point)
        except Interrupted:
            assert at
        end_current_run()
    return counts.peak - before


def resumed(start, script, tmp_path, at=7, **settings):
    """Check that an interruption leaves no trace. Return the peaks of training and the resume."""
    training = launch(start, script, tmp_path / "calm", **settings)
    launch(start, script, tmp_path / "run", at, **settings)
    resuming = launch(start, script, tmp_path / "run", **settings)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "calm")
    return training, resuming


@pytest.mark.parametrize(
    "script", [by_update, warmed_up_and_accumulating, within_an_object, with_copies_of_its_own]
)
def test_a_resume_needs_no_more_memory_than_training(start, script, tmp_path):
    training, resuming = resumed(start, script, tmp_path)
    assert training > 4 * WEIGHTS
    assert resuming / WEIGHTS < training / WEIGHTS + 0.05


def test_a_restored_tensor_that_the_epochs_top_has_moved_is_not_written_twice(start, tmp_path):
    def script(run, point):
        train, hidden = batches(run), torch.zeros(1, WIDTH, device=run.device)
        for _ in run.epochs(2):
            run.state["at the top"] = hidden
            run.state["both"] = run.state.get("now")
            for batch in train:
                hidden = hidden + batch
                run.state["now"] = 2 * hidden
                point()

    resumed(start, script, tmp_path)


def test_a_model_on_two_devices_goes_back_to_both_and_draws_the_same(start, tmp_path):
    def script(run, point):
        model = nn.ModuleList([nn.Linear(WIDTH, 4, device="sim:0"), network().to("sim:1")])
        run.track(model=model, optimizer=(optimizer := adam(model)))
        train = batches(run)
        for _ in run.epochs(2):
            for batch in train:
                far = model[1](nn.functional.dropout(batch.to("sim:1")))
                run.state["sum"] = run.state.get("sum", 0) + far.detach()
                model[0](far.to("sim:0")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                point()

    _, resuming = resumed(start, script, tmp_path)
    assert resuming < WEIGHTS / 4


def test_the_state_follows_the_run_to_another_device(start, tmp_path):
    def script(run, point):
        for _ in run.steps(4):
            run.state["sum"] = run.state.get("sum", 0) + torch.ones(2, device=run.device)
            point()
        assert run.state["sum"].tolist() == [4, 4]

    for at, device in [(2, "sim:1"), (2, "sim:0"), (None, "cpu")]:
        launch(start, script, tmp_path / "run", at, device=device)


def test_what_a_captured_graph_uses_stays_where_it_is(start, tmp_path):
    def script(run, point):
        model = run.prepare(nn.Linear(WIDTH, 2))
        optimizer = adam(model, lr=torch.tensor(0.1, device=run.device))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        model(torch.ones(WIDTH, device=run.device)).sum().backward()
        optimizer.step()

        def addresses():
            tensors = [optimizer.param_groups[0]["lr"], *model.parameters()]
            tensors += [weight.grad for weight in model.parameters()]
            tensors += [t for state in optimizer.state.values() for t in state.values()]
            return tensors, [tensor.data_ptr() for tensor in tensors]

        held = io.StringIO()  # Onward does not look into it, as it cannot into a graph.
        held.tensors, held.addresses = addresses()
        train = batches(run)
        for _ in run.epochs(2):
            for batch in train:
                assert addresses()[1] == held.addresses
                optimizer.zero_grad(set_to_none=False)
                model(batch).square().sum().backward()
                optimizer.step()
                scheduler.step()
                point()

    resumed(start, script, tmp_path, variables="off")


def test_a_rate_that_the_script_only_reads_is_left_alone(start, tmp_path):
    def script(run, point):
        model, first = run.prepare(nn.Linear(WIDTH, 2)), torch.tensor(0.1, device=run.device)
        run.track(model=model, optimizer=(optimizer := adam(model, lr=first)))
        for step in run.steps(8):
            optimizer.param_groups[0]["lr"] = first / (step + 1)
            run.update(optimizer, lambda: model.weight.square().sum())
            point()

    resumed(start, script, tmp_path)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_sharded_state_is_not_built_beside_itself(start, tmp_path, is_offloaded):
    from torch.distributed.fsdp import CPUOffloadPolicy

    def script(run, point):
        options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if is_offloaded else {}
        model = run.prepare(network().to(run.device), **options)
        run.track(model=model, optimizer=(optimizer := adam(model)))
        train = batches(run)
        for _ in run.epochs(2):
            for batch in train:
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                point()

    training, resuming = resumed(start, script, tmp_path, strategy="fsdp")
    assert resuming <= training and (training < 2 * WEIGHTS) == is_offloaded


def test_a_gradient_from_before_the_loop_that_training_has_replaced_is_left_alone(start, tmp_path):
    def script(run, point):
        model = run.prepare(nn.Linear(2, 2))
        run.track(model=model, optimizer=(optimizer := adam(model)))
        model.weight.square().sum().backward()
        importance = model.weight.grad
        for _ in run.steps(8):
            optimizer.zero_grad()
            (model.weight.square() * importance).sum().backward()
            optimizer.step()
            point()

    resumed(start, script, tmp_path)
