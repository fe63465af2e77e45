"""Each shape of loop is interrupted at every position, and must end as if it had not been."""

import io
import random
import shutil

import pytest
import torch

from onward.worker.run import core_of
from onward.worker.start import end_current_run
from tests.loop.workload import Noisy, loss_of, network, outcome

SHAPES = []


def shape(**settings):
    return lambda script: (
        SHAPES.append(pytest.param(script, settings, id=script.__name__)) or script
    )


def usual(run, **more):
    model = run.prepare(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train = run.loader(Noisy(), batch_size=8, shuffle=True)
    run.track(model=model, optimizer=optimizer, **more)
    return model, optimizer, train, loss_of(model)


def note(run, value):
    run.state.setdefault("seen", []).append(value)


@shape()
def design_example(run, point):
    _, optimizer, train, loss_fn = usual(run)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    val = run.loader(Noisy(7), batch_size=4, training=False, name="val")
    run.track(scheduler=scheduler)
    for epoch in run.epochs(3):
        note(run, ("top", epoch, random.random()))
        run.log(top=epoch)
        point()
        for batch in train:
            point()
            result = run.update(optimizer, loss_fn, batch)
            scheduler.step()
            note(run, (train.position, batch[2].tolist(), torch.rand(()).item()))
        point()
        # `result` is always there: no resume begins after a pass's last step.
        note(run, (result.loss, random.random()))
        run.evaluate(lambda batch: point() or loss_fn(batch), val)


@shape(lanes=3)
def lanes(run, point):
    _, optimizer, train, loss_fn = usual(run)
    for _ in run.epochs(2):
        for batch in train:
            run.update(optimizer, lambda lane: point() or loss_fn(lane), batch)


@shape(lanes=2)
def hand_written_lanes(run, point):
    _, optimizer, train, loss_fn = usual(run)
    for _ in run.epochs(2):
        for batch in train:
            optimizer.zero_grad()
            for lane in (lanes := run.lanes(batch)):
                (loss_fn(lane)[0] / len(lanes)).backward()
                point()
            optimizer.step()


@shape()
def accumulation_across_epochs(run, point):
    _, optimizer, train, loss_fn = usual(run)
    for _ in run.epochs(3):
        for batch in train:
            loss_fn(batch)[0].backward()
            point()
            if run.step % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)


@shape()
def two_optimizers_at_their_own_pace(run, point):
    model, optimizer, train, loss_fn = usual(run)
    critic = run.prepare(torch.nn.Linear(3, 1))
    slow = torch.optim.SGD(critic.parameters(), lr=0.1, momentum=0.9)
    run.track(critic=critic, slow=slow)
    for _ in run.epochs(2):
        for batch in train:
            run.update(optimizer, loss_fn, batch)
            point()
            critic(model(batch[0]).detach()).square().mean().backward()
            if run.step % 4 == 3:
                slow.step()
                slow.zero_grad()


@shape()
def several_loaders(run, point):
    _, optimizer, first, loss_fn = usual(run)
    second = run.loader(Noisy(12), batch_size=4, shuffle=True)
    beside = run.loader(Noisy(30), batch_size=5, shuffle=True)
    val = run.loader(Noisy(6), batch_size=6, training=False)
    for _ in run.epochs(2):
        for batch in first:
            point()
            run.update(optimizer, loss_fn, batch)
        between = run.evaluate(loss_fn, val).loss
        for one, other in zip(second, beside, strict=False):
            run.update(optimizer, loss_fn, one)
            point()
            run.update(optimizer, loss_fn, other)
            note(run, between)


@shape()
def breaks_and_two_loops(run, point):
    model, optimizer, train, loss_fn = usual(run)
    for epoch in run.epochs(5):
        for batch in train:
            point()
            run.update(optimizer, loss_fn, batch)
            if train.position == 1:
                break
        if epoch == 1:
            break
    point()
    with torch.no_grad():
        model[0].weight.add_(torch.randn(12, 6, device=run.device))
    model[4].requires_grad_(False)
    for epoch in run.epochs(2):
        for batch in train:
            point()
            run.update(optimizer, loss_fn, batch)
            note(run, epoch)


@shape()
def steps_over_an_endless_loader(run, point):
    _, optimizer, train, loss_fn = usual(run)
    next(iter(train))

    def endless():
        while True:
            yield from train

    batches = endless()
    for step in run.steps(8):
        run.update(optimizer, loss_fn, next(batches))
        note(run, (step, random.random()))
        point()


@shape()
def steps_within_epochs(run, point):
    _, optimizer, train, loss_fn = usual(run)
    batches = iter(train)
    for _ in run.epochs(3):
        for step in run.steps(2):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(train))
            run.update(optimizer, loss_fn, batch)
            note(run, step)
            point()


@shape()
def bounded_steps_and_a_loader_per_epoch(run, point):
    model, optimizer, _, loss_fn = usual(run)
    for epoch in run.epochs(steps=7):
        if epoch == 1:
            model[1].eval()
        for batch in run.loader(Noisy(8 + 4 * epoch), batch_size=4, shuffle=True):
            point()
            run.update(optimizer, loss_fn, batch)
        point()


@shape(precision="fp16", lanes=2)
def fp16_with_no_batch(run, point):
    model, optimizer, _, _ = usual(run)

    def loss_fn():
        return 50 * model(torch.randn(5, 6, device=run.device)).square().mean()

    for _ in run.steps(8):
        note(run, run.update(optimizer, loss_fn).applied)
        point()


class Agent:
    def __init__(self):
        self.temperature = torch.zeros(1, requires_grad=True)


@shape()
def references_into_the_state(run, point):
    agent, weights, constant = Agent(), [torch.ones(2, requires_grad=True)], torch.zeros(2)
    optimizer = torch.optim.Adam([agent.temperature, *weights])
    train = run.loader(Noisy(), batch_size=8)
    run.track(agent=agent, weights=weights, optimizer=optimizer)
    history = run.state.setdefault("history", [])
    run.state["hidden"] = constant
    for _ in run.epochs(2):
        losses = run.state["losses"] = []
        run.state["hidden"] = constant
        for x, _, _ in train:
            point()
            hidden = run.state["hidden"] = run.state["hidden"] + x[0, :2]
            loss = run.update(
                optimizer, lambda h: (weights[0] @ h - agent.temperature) ** 2, hidden
            )
            losses.append(loss.loss)
        history.append(sum(losses))
    assert not constant.any()


class Learner:
    """Holds its own model and optimizer."""

    def __init__(self):
        self.model = network()
        self.optimizer = torch.optim.Adam(self.model.parameters())


@shape()
def a_plain_object_that_accumulates(run, point):
    run.track(learner=(learner := Learner()))
    for step in run.steps(8):
        learner.model(torch.randn(4, 6)).square().mean().backward()
        point()
        if step % 2:
            learner.optimizer.step()
            learner.optimizer.zero_grad()


@shape()
def gradual_unfreezing_with_two_optimizers_on_one_loss(run, point):
    model = run.prepare(network())
    head, norm = torch.optim.Adam(model[4].parameters()), torch.optim.SGD(model[1].parameters())
    train = run.loader(Noisy(), batch_size=10)
    run.track(model=model, head=head, norm=norm)
    for epoch in run.epochs(3):
        if epoch == 1:
            head.add_param_group({"params": model[0].parameters(), "lr": 0.5})
        for batch in train:
            point()
            run.update([head, norm], loss_of(model), batch)


@shape()
def a_dict_of_models_and_a_list_of_optimizers(run, point):
    models = {name: run.prepare(network()) for name in ("left", "right")}
    optimizers = [torch.optim.Adam(model.parameters()) for model in models.values()]
    train = run.loader(Noisy(), batch_size=7)
    run.track(models=models, optimizers=optimizers)
    for _ in run.epochs(2):
        for batch in train:
            point()
            for model, optimizer in zip(models.values(), optimizers, strict=True):
                run.update(optimizer, loss_of(model), batch)


class Interrupted(Exception):
    pass


@pytest.mark.parametrize(("script", "settings"), SHAPES)
def test_ends_the_same_from_every_position(script, settings, start, tmp_path):
    def launch(folder, at=None):
        passed = io.StringIO()  # A count in a variable would be restored with the script's own.

        def point():
            passed.write(".")
            if passed.tell() - 1 == at:
                raise Interrupted

        script(start(dir=folder, save_every="1step", **settings), point)
        end_current_run()
        return passed.tell()

    positions = launch(tmp_path / "calm")
    expected = outcome(tmp_path / "calm")
    assert positions > 5
    for at in range(positions):
        with pytest.raises(Interrupted):
            launch(tmp_path / "run", at)
        repeated = launch(tmp_path / "run") - (positions - at)
        assert outcome(tmp_path / "run") == expected, f"interrupted at {at}"
        assert repeated <= 6, "it went back further than to the last safe point"
        shutil.rmtree(tmp_path / "run")
    launch(tmp_path / "calm")
    assert outcome(tmp_path / "calm") == expected, "a finished run was changed by a new launch"


@pytest.mark.parametrize("bounds", [[{"n": 1}, {"n": 3}], [{"steps": 4}, {"steps": 6}, {"n": 3}]])
def test_goes_on_with_a_higher_bound(bounds, start, tmp_path):
    def launch(folder, **bound):
        run = start(dir=folder)
        _, optimizer, train, loss_fn = usual(run)
        for _ in run.epochs(**bound):
            for batch in train:
                run.update(optimizer, loss_fn, batch)
        end_current_run()

    launch(tmp_path / "calm", n=3)
    for bound in bounds:
        launch(tmp_path / "run", **bound)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "calm")


class Broken(Noisy):
    def __getitem__(self, index):
        return object() if index == 9 else super().__getitem__(index)


@pytest.mark.parametrize("hold", [lambda batches: batches, enumerate])
def test_an_exception_through_a_wrapper_is_not_taken_for_a_break(start, hold):
    def launch(data):
        run = start(save_every="1step")
        train = run.loader(data, batch_size=4)
        batches = hold(batch for _ in run.epochs(2) for batch in train)
        for _ in batches:
            pass
        return run.step

    with pytest.raises(TypeError):
        launch(Broken())
    assert launch(Noisy()) == 10


def test_a_loop_that_is_entered_again_after_an_exception_goes_back_and_on(start, tmp_path):
    def launch(folder, faults):
        run = start(dir=folder, save_every="2steps")
        _, optimizer, train, loss_fn = usual(run)
        core_of(run).snapshot_on_entry = True
        while True:
            try:
                for _ in run.epochs(3):
                    for batch in train:
                        run.update(optimizer, loss_fn, batch)
                        if run.step in faults:
                            faults.remove(run.step)
                            raise Interrupted
                break
            except Interrupted:
                continue
        end_current_run()

    launch(tmp_path / "calm", set())
    launch(tmp_path / "run", {0, 3, 8})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "calm")
