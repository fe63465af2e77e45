"""The test, at the first split, of whether a loss adds up over samples."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from onward.report.details import incidents_of
from onward.step.additivity import AdditivityTest
from onward.worker.run import core_of
from tests.faults.harness import events
from tests.step.test_update import LENGTHS, language_model, padded, texts, token_loss, tokens


def mean_square(out, y):
    return (out - y).square().mean()


def contrastive(out, y):
    return F.cross_entropy(out @ y.T, torch.arange(len(y)))


def ranking(out, y):
    return F.softplus(out[None, :, 0] - out[:, None, 0])[y[:, None, 0] > y[None, :, 0]].mean()


def with_noise(out, y):
    return mean_square(out + torch.randn_like(out) * random.random(), y)


def with_penalty(out, y):
    (slope,) = torch.autograd.grad(out.square().sum(), out, create_graph=True)
    return mean_square(out, y) + slope.square().mean()


def in_half(out, y):
    return mean_square(out.bfloat16(), y.bfloat16()).float()


def fit(run, criterion, fits=4, wrap=lambda loss_fn, model: loss_fn, **options):
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 4)]
    layers += [nn.BatchNorm1d(4, track_running_stats=False)] if fits > 1 else []
    model = run.prepare(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)
    train = run.loader(TensorDataset(torch.randn(32, 4), torch.randn(32, 4)), 16, **options)

    def loss_fn(batch):
        if len(batch[0]) > fits:
            raise MemoryError
        return criterion(model(batch[0]), batch[1])

    wrapped = wrap(loss_fn, model)
    for _ in run.epochs(2):
        for batch in train:
            run.update(optimizer, wrapped, batch)
    return model


def verdicts(run):
    return [event["verdict"] for event in events(run.dir, "split_tested")]


@pytest.mark.parametrize(
    ("criterion", "fits", "settings", "verdict"),
    [
        (mean_square, 4, {}, "adds_up"),
        (mean_square, 2, {"lanes": 2}, "adds_up"),
        (mean_square, 8, {"precision": "bf16"}, "adds_up"),
        (in_half, 4, {}, "adds_up"),
        (with_noise, 4, {}, "adds_up"),
        (with_penalty, 4, {}, "adds_up"),
        (contrastive, 4, {}, "differs"),
        (contrastive, 2, {"precision": "bf16"}, "differs"),
        (ranking, 2, {}, "differs"),
        (lambda out, y: contrastive(out + 0.1 * torch.randn_like(out), y), 8, {}, "differs"),
        (lambda out, y: (out - y).square().sum(), 4, {}, "sums"),
        (contrastive, 1, {}, "vanishes"),
        (mean_square, 1, {}, "untested"),
    ],
)
def test_the_verdict_is_reached_once_and_told_everywhere(
    start, capsys, criterion, fits, settings, verdict
):
    run = start(**settings)
    fit(run, criterion, fits)
    core_of(run).skips.report()
    assert verdicts(run) == [verdict]
    is_told = verdict != "adds_up"
    assert capsys.readouterr().err.count("training train optimizer: ") == 2 * is_told
    assert len(incidents_of(events(run.dir, "split_tested"))) == is_told


@pytest.mark.parametrize("count", [tokens, None])
def test_neither_a_count_of_tokens_nor_unmasked_padding_is_an_alarm(start, count):
    run = start()
    model, optimizer = language_model(run)

    def loss_fn(batch):
        if len(batch) > 4:
            raise MemoryError
        return token_loss(model, batch) if count else model(batch).square().mean()

    for _ in run.epochs(1):
        for batch in run.loader(texts(), len(LENGTHS), collate_fn=padded):
            run.update(optimizer, loss_fn, batch, count=count)
    assert verdicts(run) == ["adds_up"]


def test_the_trial_calls_leave_no_trace(start, tmp_path, monkeypatch):
    def outcome(folder):
        run, held = start(dir=tmp_path / folder), {}

        def wrap(loss_fn, model):
            calls, rng, teacher = 0, random.Random(0), copy.deepcopy(model)
            held.update(sizes=[], queue=torch.zeros(4), teacher=list(teacher.parameters()))

            def wrapped(batch):
                nonlocal calls
                loss = loss_fn(batch)
                calls += 1
                held["sizes"].append((calls, len(batch[0]), rng.random(), torch.rand(()).item()))
                held["queue"][calls % 4] += batch[0].sum()
                run.state["seen"] = run.state.get("seen", 0) + len(batch[0])
                teacher[0].weight.data = teacher[0].weight.data * 0.9
                teacher[0].bias.data.mul_(0.9)
                run.log(size=len(batch[0]))
                return loss

            return wrapped

        model = fit(run, contrastive, wrap=wrap)
        tensors = [*model.state_dict().values(), held["queue"], *held["teacher"]]
        modes = [part.training for part in model.modules()]
        logged = core_of(run).metrics.latest()
        return [t.tolist() for t in tensors], held["sizes"], dict(run.state), modes, logged

    tested = outcome("tested")
    monkeypatch.setattr(AdditivityTest, "run", lambda *_: None)
    assert tested == outcome("untested")


def test_a_sum_in_an_evaluation_is_named(start):
    run = start()

    def total(batch):
        if len(batch) > 4:
            raise MemoryError
        return batch.sum()

    run.evaluate(total, run.loader(torch.arange(1.0, 17.0), 8, training=False))
    assert verdicts(run) == ["sums"]


@pytest.mark.parametrize(("lanes", "fits"), [(1, 1), (4, 4)])
def test_a_piece_or_lane_that_collates_to_none_is_left_out(start, lanes, fits):
    run = start(lanes=lanes)
    model = run.prepare(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run.track(model=model, optimizer=optimizer)

    def collate(rows):
        rows = [row for row in rows if row > 2]
        return default_collate(rows) if rows else None

    def loss_fn(batch):
        if len(batch) > fits:
            raise MemoryError
        return batch.mean() + 0 * model(batch).mean()

    data = torch.arange(8.0)[:, None]
    for _ in run.epochs(1):
        for batch in run.loader(data, 8, collate_fn=collate):
            assert run.update(optimizer, loss_fn, batch, count=len).loss == 5
    val = run.loader(data, 8, collate_fn=collate, training=False)
    assert run.evaluate(loss_fn, val, count=len).loss == 5
