"""All that a tracked object holds comes back, in the script's own objects."""

import collections
import functools
import gc
import time
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

import onward
from onward.state.tracked import Tracked
from onward.tensors.modules import load_module
from tests.loop.workload import digest


@pytest.fixture
def resumed(start, tmp_path):
    """Run `script(run, steps)` in two launches and in one, and compare what it returns."""

    def compare(script, stop=3, end=7):
        script(start(dir=tmp_path / "resumed"), stop)
        result = script(start(dir=tmp_path / "resumed"), end)
        assert digest(result) == digest(script(start(dir=tmp_path / "calm"), end))
        return result

    return compare


class Shelf(dict):
    pass


def nested(codes):
    return functools.reduce(lambda inner, _: {"in": [(inner,)]}, range(6), codes)


CONTAINERS = [
    list,
    tuple,
    set,
    collections.deque,
    collections.UserList,
    nested,
    dict.fromkeys,
    lambda codes: Shelf(enumerate(codes)),
]


@pytest.mark.parametrize("container_of", CONTAINERS)
def test_parameters_in_any_container_go_on_training(resumed, container_of):
    def members(value):
        if isinstance(value, torch.Tensor):
            return [value]
        if isinstance(value, dict):
            value = [*value, *value.values()]
        is_container = hasattr(value, "__iter__") and not isinstance(value, str)
        return [found for item in value for found in members(item)] if is_container else []

    def script(run, steps):
        codes = [nn.Parameter(torch.tensor([float(n)])) for n in range(1100)]
        optimizer, container = torch.optim.SGD(codes, lr=1.0), container_of(codes)
        run.track(container=container, optimizer=optimizer)
        for _ in run.steps(steps):
            run.update(optimizer, lambda: torch.cat(members(container)).sum())
        return torch.cat(codes)

    assert resumed(script, 1, 2).tolist() == list(range(-2, 1098))


def test_moved_parameters_and_a_long_list_of_tensors_stay_the_scripts_own(resumed):
    def script(run, steps):
        codes = [torch.full((1,), float(n), requires_grad=True) for n in range(4)]
        optimizer = torch.optim.Adam(codes)
        sums = [torch.zeros(1) for _ in range(1100)]
        run.state.update(queue=collections.deque(codes), sums=list(sums))
        run.track(optimizer=optimizer)
        for _ in run.epochs(steps=steps):
            for _ in run.steps(5):
                run.state["queue"].rotate()
                run.update(optimizer, lambda: run.state["queue"][0].square().sum())
                run.state["sums"][-1] += 1
        return codes, sums[-1]

    resumed(script)


def test_an_optimizers_state_is_restored_into_its_tensors(resumed):
    def script(run, steps):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adagrad(model.parameters())
        total = optimizer.state[model.weight]["sum"]
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(steps):
            run.update(optimizer, lambda: model(torch.randn(2)).sum())
        assert total is optimizer.state[model.weight]["sum"]
        return total

    resumed(script)


def test_many_small_tensors_take_time_in_line_with_their_number(start, tmp_path):
    def seconds(count):
        began = time.process_time()
        for steps in (1, 2):
            run = start(dir=tmp_path / str(count))
            run.state["buffer"] = []
            for _ in run.steps(steps):
                run.state["buffer"] += [torch.zeros(4) for _ in range(count // 2)]
        assert len(run.state["buffer"]) == count
        return time.process_time() - began

    assert seconds(20_000) < 30 * seconds(2_000)


class Ramp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        if self.last_epoch < 1:
            super().step()
        else:
            self.later[0].step()


@pytest.mark.parametrize("is_chained", [False, True])
def test_a_scheduler_may_hold_others(resumed, is_chained):
    def script(run, steps):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        later = lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        scheduler = Ramp(optimizer, [later])
        if is_chained:
            decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
            scheduler = lr_scheduler.ChainedScheduler([scheduler, decay])
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.steps(steps):
            run.update(optimizer, lambda: model(torch.randn(2)).sum())
            scheduler.step()
        return model.state_dict(), later.last_epoch

    resumed(script)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)


class NeverSetUp(Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def step(self):
        self.inner.step()


class NeverSetUpForwarding(Forwarding, Optimizer):
    def step(self):
        self.inner.step()


class OnlyStep:
    def __init__(self, inner):
        self.inner, self.count = inner, 0

    def step(self):
        self.count += 1
        self.inner.param_groups[0]["lr"] = 0.1 / self.count
        self.inner.step()


class GivesItsAttributes(OnlyStep):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def hidden(inner):
    class Hidden:
        def __getattr__(self, name):
            return getattr(inner, name)

    return Hidden()


def accelerated(inner):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(inner)


WRAPPERS = [
    *(Forwarding, NeverSetUp, NeverSetUpForwarding, OnlyStep, GivesItsAttributes),
    *(hidden, accelerated),
]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_an_optimizer_may_wrap_another(resumed, wrap, by_hand):
    def script(run, steps):
        model = nn.Linear(2, 1)
        inner = torch.optim.Adam(model.parameters())
        optimizer = wrap(inner)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(steps):
            if not by_hand:
                run.update(optimizer, lambda: model(torch.randn(2)).sum())
                continue
            model(torch.randn(2)).sum().backward()
            if step % 2:  # The first launch ends with a gradient that is waiting.
                optimizer.step()
                inner.zero_grad()
        return model.state_dict(), inner.state_dict()

    resumed(script)


def dense(module):
    return {key: value.to_dense() for key, value in module.state_dict().items()}


LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_buffers_and_parameters_come_back(resumed, layout):
    def sparse(rows):
        blocks = (2, 2) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
        return (torch.rand(4, 4) * (torch.arange(4) < rows)).to_sparse(
            layout=layout, blocksize=blocks
        )

    def script(run, steps):
        model = nn.Linear(4, 1)
        model.register_buffer("graph", sparse(1))
        model.register_buffer("cache", sparse(1), persistent=False)
        model.links = nn.Parameter(sparse(2))
        optimizer = torch.optim.SGD([model.weight])
        run.track(model=model, optimizer=optimizer)

        def loss_fn():
            return model(sum(t.to_dense() for t in (model.graph, model.cache, links.data))).sum()

        links = model.links
        for step in run.steps(steps):
            run.update(optimizer, loss_fn)
            if step == 1:
                model.graph, model.cache = sparse(4), sparse(3)
                links.detach().mul_(2)
        assert model.graph.layout == layout
        return dense(model)

    resumed(script)


@pytest.mark.parametrize("stop", [3, 4])
def test_sparse_gradients_may_wait_or_be_spent(resumed, stop):
    def script(run, steps):
        model = nn.Embedding(5, 2, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters())
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(steps):
            model(torch.randint(5, (6,))).square().sum().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return model.state_dict()

    resumed(script, stop)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_layers_come_back(start, bits):
    layers = pytest.importorskip("bitsandbytes").nn

    def launch(steps):
        run = start()
        if bits == 4:
            layer = layers.Linear4bit(64, 64, quant_type="nf4")
        else:
            layer = layers.Linear8bitLt(64, 64, has_fp16_weights=False)
        layer.weight.data *= steps  # Only the checkpoint has the first launch's scales.
        model = run.prepare(nn.Sequential(layer))
        model(torch.ones(2, 64))
        run.track(model=model)
        list(run.steps(steps))
        return model(torch.ones(2, 64))

    assert torch.equal(launch(1), launch(2))


def test_a_module_may_save_keys_that_it_does_not_load():
    class Scaled(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}scale"] = self.scale

    saved, live = Scaled(1, 1), Scaled(1, 1)
    saved.scale, live.scale = torch.ones(1), torch.zeros(1)
    load_module(live, saved.state_dict(), "model")
    assert live.scale == 1
    with pytest.raises(onward.CheckpointError, match=r"scale: \(1,\) in the checkpoint, absent"):
        load_module(nn.Linear(1, 1), saved.state_dict(), "model")


def test_compiled_and_plain_children_resume_from_each_other(start, tmp_path):
    def launch(folder, steps, compiled):
        def wrap(module):
            return torch.compile(module, backend="eager") if compiled else module

        run, norm = start(dir=tmp_path / folder), nn.BatchNorm1d(2)
        model = nn.Sequential(wrap(nn.Sequential(wrap(norm))))
        run.track(model=model)
        for step in run.steps(steps):
            norm(torch.randn(3, 2))
            if step == 0:
                norm.bias.requires_grad_(False)
        assert not norm.bias.requires_grad
        assert b"_orig_mod" not in (onward.load(run.dir).path / "state.safetensors").read_bytes()
        return model

    launch("run", 1, compiled=True)
    launch("run", 2, compiled=False)
    compiled, plain = launch("run", 3, compiled=True), launch("calm", 3, compiled=False)
    assert digest(list(compiled.state_dict().values())) == digest(list(plain.state_dict().values()))
    load_module(plain, compiled.state_dict(), "with the keys of an older checkpoint")


def test_what_training_has_resized_fits_but_not_what_the_user_has(resumed, start, tmp_path):
    def script(run, steps, width=2):
        model, loose = nn.Module(), nn.Parameter(torch.ones(1))
        model.points = nn.Parameter(torch.ones(1, width))
        model.register_buffer("ages", torch.ones(1))
        optimizer = torch.optim.SGD([model.points, loose])
        run.track(model=model, optimizer=optimizer, loose=[loose])
        for _ in run.steps(steps):
            run.update(optimizer, lambda: (model.points.T @ (model.ages * loose)).sum())
            for tensor in (model.points, model.ages, loose):
                tensor.grad, tensor.data = None, torch.cat([tensor.data, tensor.data[:1] / 2])
        return model.state_dict(), loose

    resumed(script)
    with pytest.raises(onward.CheckpointError, match=r"points: \(8, 2\) in the checkpoint, \(1, 3"):
        script(start(dir=tmp_path / "resumed"), 9, width=3)


class Piece:
    def __init__(self, game, place):
        self.game, self.place = game, place


class Game:
    def reset(self):
        self.pieces = [Piece(self, place) for place in torch.randperm(3).tolist()]
        self.chosen = self.pieces[1]


def test_plain_objects_that_training_has_made_are_made_again(resumed):
    def script(run, steps):
        run.track(game=(game := Game()))
        for step in run.steps(steps):
            if step == 0:
                game.reset()
            game.chosen.place += 1
        assert game.chosen.game is game
        return [piece.place for piece in game.pieces]

    resumed(script)


def environment(kind):
    gymnasium = pytest.importorskip("gymnasium")
    wrappers = gymnasium.wrappers
    if kind == "vector":
        envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
        return wrappers.vector.NormalizeReward(envs)
    if kind == "wrapped":
        env = wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=9))
        env = wrappers.FrameStackObservation(wrappers.ClipAction(env), 3)
        return wrappers.Autoreset(wrappers.TimeAwareObservation(env, flatten=False))
    return wrappers.Autoreset(gymnasium.make(kind))


@pytest.mark.parametrize("kind", ["vector", "wrapped", "FrozenLake-v1", "Blackjack-v1"])
def test_an_environment_goes_on_exactly(resumed, kind):
    def script(run, steps):
        run.track(env=(env := environment(kind)), seen=(seen := []))
        for step in run.steps(steps):
            if step == 0:
                env.reset(seed=1)
                env.action_space.seed(2)
                assert env.spec or kind == "vector"
            with numpy.printoptions(floatmode="unique"):
                seen.append(repr(env.step(env.action_space.sample())[:4]))
        return seen

    resumed(script, 13, 40)


def test_an_environment_with_state_outside_python_is_named(start):
    run, env = start(), environment("CartPole-v1")
    env.unwrapped.simulator = numpy.random.PCG64()
    run.track(env=env)
    with pytest.raises(
        onward.CheckpointError, match=r"env/.*/simulator cannot .*--resume-at epoch"
    ):
        next(run.steps(1))


def test_a_name_takes_a_new_object_between_loops_and_the_old_one_is_let_go():
    tracked, gone = Tracked(), []
    for _ in range(2):
        model = nn.Linear(1, 1)
        tracked.prepared.append(model)
        tracked.add("model", model)
        tracked.add("optimizer", torch.optim.SGD(model.parameters()))
        gone.append(weakref.ref(model.weight))
        tracked.freeze(is_new=True)
        with pytest.raises(onward.UsageError, match="after the loop had begun"):
            tracked.add("model", nn.Linear(1, 1))
        tracked.reopen()
    gc.collect()
    assert [weight() is None for weight in gone] == [True, False]
