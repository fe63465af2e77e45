"""Whatever is tracked comes back whole, with its types and its sharing."""

import argparse
import collections
import dataclasses
import datetime
import enum
import io
import random
import threading
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import onward
from onward.state.decode import Decoder
from onward.state.encode import Encoder
from onward.state.file import StateFile, StoredStateFile
from onward.worker.start import end_current_run
from tests.loop.workload import digest, network

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED GREEN", module=__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    loss: float
    weights: object


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "state.safetensors"

    def through_a_file(value):
        encoder = Encoder()
        tree = encoder.tree(value=encoder.encode(value, "value"))
        path.unlink(missing_ok=True)
        StateFile(tree, encoder.tensors, []).write(path)
        safetensors.torch.load_file(path)
        stored = StoredStateFile(path)
        return Decoder(stored.tree, stored.tensor, None).decode(stored.tree["value"])

    return through_a_file


def described(value):
    """Types and bits, all the way down."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.layout != torch.strided else value
        strides = value.layout == torch.strided and value.numel() and value.stride()
        return type(value), value.layout, value.requires_grad, strides, digest(dense.resolve_conj())
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(described(k), described(v)) for k, v in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", 0), [described(item) for item in value]
    return type(value), repr(value)


TYPES = [torch.float32, torch.bfloat16, torch.int8, torch.bool, torch.complex128, torch.uint16]
keys = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.binary())
tensors = st.builds(
    lambda shape, dtype: (9 * torch.rand(shape, generator=torch.Generator())).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(TYPES),
)
values = st.recursive(
    st.one_of(keys, st.floats(), st.complex_numbers(), st.frozensets(keys), tensors),
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner, inner), st.dictionaries(keys | st.tuples(keys), inner)
    ),
    max_leaves=12,
)


@given(values)
def test_any_nesting_comes_back(round_trip, value):
    assert described(round_trip(value)) == described(value)


def test_special_kinds_come_back(round_trip):
    kinds = [
        collections.Counter({30: 1, 60: 2}),
        collections.deque([1.5], maxlen=4),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        *(Pair(1, [2]), Colour.GREEN, Best(0.5, (1,)), argparse.Namespace(a=1), range(1, 9, 2)),
        *(Path("a/b"), datetime.datetime(2020, 1, 2), torch.float16, torch.Size([2]), {1, 2}),
        *(numpy.float32(0.1), numpy.float64(0.1), numpy.bool_(True), numpy.array(["a", "bc"] * 20)),
        *(numpy.arange(99.0)[::-2], numpy.zeros((0, 3)), numpy.array([{}, None], dtype=object)),
        numpy.ones(30, dtype=[("a", "<i4"), ("b", ">f8")]),
        *(nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True), torch.eye(3).to_sparse()),
        torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.ones(1).expand(3, 2),
    ]
    for value, back in zip(kinds, round_trip(kinds), strict=True):
        assert described(back) == described(value)


def test_sharing_comes_back(round_trip):
    base, cycle = torch.arange(6.0), []
    cycle.append(cycle)
    same, again, view, whole, circle, twice = round_trip(
        [base, base, base[2:4], base[:], cycle, cycle]
    )

    same += 1
    assert again is same
    assert view.tolist() == [3, 4]
    assert whole[0] == 1
    assert circle is twice is circle[0]


class Average:
    """A plain object, with a module of its own and references to tracked things."""

    def __init__(self, model):
        self.model, self.weights = model, list(model.parameters())
        self.shadow, self.count, self.rng = network(), 0, numpy.random.default_rng(1)
        self.decay = lambda: 0.9

    def update(self):
        self.count += self.rng.integers(9)
        for shadow, weight in zip(self.shadow.parameters(), self.weights, strict=True):
            shadow.data.lerp_(weight.data.float(), self.decay())


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy, self.first, self.tied = nn.LazyLinear(6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.norm = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("seen", torch.zeros(1), persistent=False)
        self.register_buffer("bank", None)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls, self.seen = self.calls + 1, self.seen + 0.1
        self.bank = x if self.bank is None else torch.cat([self.bank, x])
        x = x + self.bank.mean()
        return self.norm(self.tied(self.first(self.lazy(x)))) * self.seen / self.calls


SCHEDULERS = [
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9, cycle_momentum=False),
    lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
    lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 9),
    lambda o: swa_utils.SWALR(o, 0.05),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
    ),
]
OPTIMIZERS = [
    torch.optim.AdamW,
    torch.optim.NAdam,
    torch.optim.Adafactor,
    torch.optim.ASGD,
    torch.optim.Rprop,
]


@pytest.mark.parametrize(
    ("optimizer_of", "scheduler_of"), [*zip(OPTIMIZERS, SCHEDULERS, strict=True)]
)
def test_real_objects_go_on_as_if_never_saved(start, tmp_path, optimizer_of, scheduler_of):
    def launch(folder, steps):
        run = start(dir=tmp_path / folder)
        odd, model = run.prepare(Odd()), run.prepare(network())
        optimizer = optimizer_of([*odd.parameters(), *model.parameters()], lr=0.01)
        scheduler, average = scheduler_of(optimizer), Average(model)
        draws = [torch.Generator(), numpy.random.RandomState(0), random.Random(0)]
        run.track(odd=odd, model=model, optimizer=optimizer, scheduler=scheduler, average=average)
        run.track(first=draws[0], second=draws[1], third=draws[2], history=(history := []))
        for _ in run.steps(steps):
            x = torch.randn(4, 6, generator=draws[0]) + draws[1].rand() + draws[2].random()
            history.append(run.update(optimizer, lambda x: model(odd(x)).square().mean(), x).loss)
            scheduler.step()
            average.update()
        assert odd.tied.weight is odd.first.weight
        return digest([average.shadow.state_dict(), optimizer.state_dict(), history, average.count])

    launch("run", 3)
    assert launch("run", 6) == launch("calm", 6)


@pytest.mark.parametrize("value", [lambda: 0, io.StringIO(), threading.Lock(), object()])
def test_what_cannot_be_stored_is_named_before_the_first_step(start, value):
    run = start()
    run.state["deep"] = [{"thing": value}]
    with pytest.raises(onward.CheckpointError, match=r"run\.state/deep/0/thing cannot be stored"):
        next(run.steps(1))
    run.state.clear()


def test_tracking_is_strict(start):
    def launch(**objects):
        run = start()
        run.track(**objects)
        list(run.steps(1))
        return run

    model = network()
    run = launch(model=model, optimizer=torch.optim.Adam(model.parameters()))
    with pytest.raises(onward.UsageError, match="after the loop had begun"):
        for _ in run.steps(1):
            run.track(late=network())
    with pytest.raises(
        onward.CheckpointError, match="holds model, optimizer, but the script tracks model"
    ):
        launch(model=model)
    with pytest.raises(onward.CheckpointError, match="Adam there, SGD here"):
        launch(model=model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(onward.UsageError, match=r"run\.state\['count'\]"):
        launch(count=3)


def test_a_changed_learning_rate_is_shown_journalled_and_in_effect(start, tmp_path, capsys):
    def launch(rate, steps):
        run, model = start(variables="off"), network()
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        scheduler = lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        rates = []
        for _ in run.steps(steps):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return rates

    assert launch(1.0, 3) + launch(4.0, 5) + launch(4.0, 7) == [1, 1, 0.5, 2, 1, 1, 0.5]
    assert capsys.readouterr().err.count("has changed from 1.0 to 4.0, in effect from step 3") >= 1
    assert '"event": "changed", "step": 3' in (tmp_path / "run/journal.jsonl").read_text()


def test_a_longer_cosine_goes_on_at_the_longer_schedules_rate(start, tmp_path):
    def launch(folder, steps):
        run, model = start(dir=tmp_path / folder, variables="off"), network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        rates = []
        for _ in run.steps(steps):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return rates

    launch("run", 3)
    assert launch("run", 9) == pytest.approx(launch("calm", 9)[3:])


def test_other_changes_to_the_script_are_in_effect_or_named(start, capsys):
    def launch(steps, decay, trained):
        run, model = start(), network()
        model[0].requires_grad_(trained)
        run.track(model=model, average=(average := argparse.Namespace(decay=decay)))
        list(run.steps(steps))
        return model[0].weight.requires_grad, average.decay

    launch(1, 0.9, trained=True)
    assert launch(2, 0.99, trained=False) == (False, 0.9)
    messages = capsys.readouterr().err
    assert "model/0.weight/requires_grad has changed from True to False" in messages
    assert "sets average/decay to 0.99 where it was 0.9" in messages


def test_what_a_resume_could_not_bring_back_is_named_at_once(start, capsys):
    run, stopper = start(save_every="1step", variables="off"), argparse.Namespace(best=None)
    run.track(stopper=stopper, optimizer=torch.optim.SGD(network().parameters()))
    with pytest.raises(onward.CheckpointError, match="stopper/best cannot be stored"):
        for _ in run.steps(3):
            stopper.best = network()
    assert "optimizer trains weights that are not tracked" in capsys.readouterr().err


def test_a_bare_parameter_that_turns_non_finite_is_never_saved(start):
    run, weight = start(save_every="1step"), nn.Parameter(torch.ones(2))
    run.track(weight=weight, optimizer=torch.optim.SGD([weight]))
    with pytest.raises(onward.OnwardError, match="non-finite"):
        for step in run.steps(4):
            weight.data /= 2 - step
    with pytest.raises(onward.OnwardError, match="non-finite"):
        end_current_run()
    assert onward.load(run.dir).step == 2
