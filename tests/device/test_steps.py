"""What a step costs on a device, and that going on without its verdict changes no bit."""

import copy
import dataclasses
import itertools
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward.tensors.gradients import LossScale
from onward.worker.start import end_current_run
from tests.device.models import gpt2, resnet50, step_counts
from tests.faults.harness import events, read_lines
from tests.loop.workload import Noisy, digest, network, outcome
from tests.scripts.forks import Scripts

NONFINITE = "nonfinite_update"


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("workload", [resnet50, gpt2])
def test_a_step_waits_once_unless_it_is_fused_and_adds_few_launches(start, workload, fused):
    ours, bare = step_counts(start(), workload, fused)
    assert bare.waits == 0
    assert ours.waits == (0 if fused else 1)
    assert ours.launches - bare.launches <= 12


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_number_of_metrics_or_logs_makes_a_step_wait(start, precision):
    run = start(precision=precision)
    model = run.prepare(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, fused=True)

    def loss_fn():
        loss = model(torch.ones(1, 2, device=run.device)).float().sum() / 100
        metrics = {f"m{n}": torch.full((), n, device=run.device) for n in range(20)}
        return loss, metrics | {"row": metrics["m2"].expand(2), "table": loss.expand(2, 2), "n": 7}

    for step in run.steps(3):
        with torch.sim.counting() as counts:
            run.update(optimizer, loss_fn)
            value = torch.full((), step, dtype=torch.bfloat16, device=run.device)
            run.log(value=value, is_zero=value == 0, replaced=value)
            run.log(replaced="text")
            value += 9
        assert counts.waits == 0
    end_current_run()

    for step, row in enumerate(read_lines(run.dir / "metrics.jsonl")):
        assert (row["value"], row["is_zero"], row["replaced"]) == (step, step == 0, "text")
        assert (row["train/m19"], row["train/row"], row["train/n"]) == (19, [2, 2], 7)
        assert "train/table" not in row
    assert step == 2


def test_a_result_that_is_on_its_way_is_a_result_like_any_other(start):
    run = start()
    weight = nn.Parameter(torch.ones((), device=run.device))
    optimizer = torch.optim.SGD([weight], lr=0, fused=True)
    expected = onward.Result(2.0, {"half": 0.5}, None, True, 1.0)
    looks = [repr, vars, dataclasses.asdict, dataclasses.replace, copy.copy, pickle.dumps]
    for step in run.steps(len(looks)):
        with torch.sim.counting() as counts:
            result = run.update(optimizer, lambda: (weight * 2, {"half": weight / 2}))
        assert counts.waits == 0
        assert looks[step](result) == looks[step](expected)


def train(run, kind, spoilt, waits=False):
    """Batch norm, a schedule, clipping, a kept result, and a script that asks now and then."""
    model = run.prepare(network())
    optimizer = kind(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    if waits:  # A hook might act on a step that is to be left out.
        optimizer.register_step_post_hook(lambda *_: None)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    loader, result = run.loader(Noisy(48), 4), None

    def loss_fn(batch):
        fault = spoilt.get(run.step)
        loss = F.cross_entropy(model(batch[0] * (torch.nan if fault == "loss" else 1)), batch[1])
        loss = loss * 1e4 if fault == "large" else loss
        return loss + (loss * 0).sqrt() if fault == "gradient" else loss

    for _ in run.epochs(1):
        for batch in loader:
            if run.step in (5, 8):
                run.state[run.step] = result.applied
            result = run.update(optimizer, loss_fn, batch, clip=1.0)
            scheduler.step()
    end_current_run()
    skips = [(entry["step"], entry["cause"]) for entry in events(run.dir, NONFINITE)]
    return outcome(run.dir), skips


def adamw(weights):
    return torch.optim.AdamW(weights, fused=True)


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1, momentum=0.9, fused=True)


SPOILT = {0: "loss", 3: "gradient", 4: "loss", 11: "gradient"}


@pytest.mark.parametrize(("kind", "lanes"), [(adamw, 1), (sgd, 2)])
def test_the_device_skips_an_update_as_the_host_would(start, tmp_path, kind, lanes):
    expected = train(start(dir=tmp_path / "waits", lanes=lanes), kind, SPOILT, waits=True)
    run = start(lanes=lanes)
    assert train(run, kind, SPOILT) == expected
    assert expected[1] == [(step, f"the {what}") for step, what in SPOILT.items()]
    assert run.state == {5: False, 8: True}


def test_the_loss_scale_falls_and_grows_as_if_the_host_had_waited(start, tmp_path, monkeypatch):
    monkeypatch.setattr(LossScale, "GROWTH_INTERVAL", 3)
    spoilt, factors = {5: "large", 6: "large", 7: "loss"}, []
    factor = LossScale.factor
    monkeypatch.setattr(LossScale, "factor", lambda s: factors.append(factor(s)) or factors[-1])
    expected = train(start(dir=tmp_path / "waits", precision="fp16"), adamw, spoilt, waits=True)
    assert train(start(precision="fp16"), adamw, spoilt) == expected
    assert expected[1] == [(7, "the loss")]
    on_host, ahead = factors[:12], factors[12:]
    assert any(map(torch.is_tensor, ahead))
    assert list(map(float, ahead)) == on_host
    assert {b / a for a, b in itertools.pairwise(on_host)} == {0.5, 1, 2}


def test_a_skip_is_journalled_before_a_checkpoint_holds_it_and_a_resume_replays_it(tmp_path):
    body = """
        def loss_fn(batch):
            is_spoilt = run.step in (3, 5) and not os.path.exists(f"spoilt-{run.step}")
            open(f"spoilt-{run.step}", "w").close()  # Only the journal can repeat it.
            return model(batch[0]).square().mean() * (torch.nan if is_spoilt else 1)

        fused = torch.optim.AdamW(model.parameters(), fused=True)
        run.track(fused=fused)
        from onward.worker.run import core_of
        core_of(run).snapshots._snapshot_at = float("inf")  # So the resume is from step 4.
        for _ in run.epochs(2):
            for batch in train:
                fault(run.step)
                result = run.update(fused, loss_fn, batch)
                if run.step == 5:
                    run.state["applied"] = result.applied
        report(model, run.state)
    """
    scripts = Scripts(tmp_path)
    calm, killed = (scripts.run(body, kills, save_every="4steps") for kills in ([], [7]))
    assert (killed.launches, killed.report) == (2, calm.report)
    assert killed.report[1] == {"applied": False}
    entries = events(killed.folder / "run", NONFINITE, "checkpoint")
    assert [entry["step"] for entry in entries] in ([3, 4, 5, 8], [3, 5, 4, 8])  # The disk may lag.


def test_a_named_checkpoint_within_the_step_follows_the_skip_too(start):
    run = start()
    weight = nn.Parameter(torch.ones((), device=run.device))
    optimizer = torch.optim.SGD([weight], fused=True)
    for _ in run.steps(1):
        run.update(optimizer, lambda: weight * torch.nan)
        assert not events(run.dir, NONFINITE)
        run.save("now")
        assert events(run.dir, NONFINITE)


def test_updates_that_keep_failing_end_the_run_although_nobody_asks(start):
    with pytest.raises(onward.OnwardError, match=r"The loss is non-finite .* first at step 2"):
        train(start(max_nonfinite=2), adamw, dict.fromkeys(range(2, 12), "loss"))


class Remembering(nn.Linear):
    def __init__(self, how):
        super().__init__(2, 1)
        self.how = how
        self.register_buffer("seen", torch.zeros(3, 2).T if how == "strided" else torch.zeros(2))
        self.register_buffer("any", torch.tensor(False))

    def forward(self, x):
        if self.how == "replaced":
            self.seen = self.seen + 1
        elif self.how == "grown":
            self.seen.data = torch.cat([self.seen, x])
        else:
            self.seen += 1
        self.any.logical_not_()
        return super().forward(x)


@pytest.mark.parametrize("how", ["in place", "replaced", "grown", "strided"])
def test_a_skip_undoes_whatever_the_forward_pass_has_done_to_a_buffer(start, how):
    run = start()
    model = run.prepare(Remembering(how))
    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    for step in run.steps(4):
        before = digest(model.state_dict())
        x = torch.full((2,), torch.nan if step == 2 else 1.0, device=run.device)
        run.update(optimizer, model, x)
        assert (digest(model.state_dict()) == before) == (step == 2)


TWO_RANKS = """
    import json, sys, torch, onward
    import torch.distributed as dist
    from tests.loop.workload import digest

    def through_the_host(flat, async_op, all_reduce=dist.all_reduce):  # Gloo knows no `sim`.
        work = all_reduce(copy := flat.cpu(), async_op=True)
        work.wait()
        flat.copy_(copy)
        return work

    dist.all_reduce = through_the_host
    run = onward.start()
    fused, waiting = (torch.nn.BatchNorm1d(2).to(run.device) for _ in range(2))
    optimizers = [torch.optim.Adam(model.parameters(), fused=True) for model in (fused, waiting)]
    if run.rank == 1:  # One rank's reason to wait counts for all.
        optimizers[1].register_step_post_hook(lambda *_: None)
    run.track(fused=fused, waiting=waiting, optimizers=optimizers)
    train, seen = run.loader(torch.randn(40, 2), 8), []

    def loss_of(model, batch):
        loss = model(batch)[0].sum()
        metrics = {"rank": torch.tensor(run.rank, device=run.device)}
        if run.rank == 1:  # Its gradient stays finite.
            loss, metrics["odd"] = loss + (torch.nan if run.step == 3 else 0), batch[0, 0] < 99
        return loss, metrics

    for _ in run.epochs(1):
        for batch in train:
            for model, optimizer in zip((fused, waiting), optimizers):
                result = run.update(optimizer, lambda b: loss_of(model, b), batch)
                if run.rank == 0:
                    seen.append([result.applied, result.metrics])
    with open(f"rank-{run.rank}.json", "w") as file:
        json.dump([seen, digest(fused.state_dict()), digest(waiting.state_dict())], file)
"""


@pytest.mark.slow
def test_ranks_agree_on_the_device_and_one_alone_may_read_the_result(lab):
    script = lab.write("train.py", TWO_RANKS)
    lab.onward("run", "--nproc", "2", "--device", "sim", "--dir", "run", script).finish()

    (seen, *first), (_, *second) = (
        json.loads((lab.folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)
    )
    assert len({*first, *second}) == 1
    assert seen == [[n // 2 != 3, {"rank": 0.5, "odd": 1}] for n in range(10)]
    assert [(e["step"], e["work"]) for e in events(lab.folder / "run", NONFINITE)] == [
        (3, 0),
        (3, 1),
    ]


def test_the_trainer_keeps_its_statistics_without_waiting(start):
    run, waits = start(), []

    class Actor(onward.Actor):
        def __call__(self, batch):
            loss = self.net(batch).sum() * 0 + (torch.nan if run.step == 4 else run.step)
            waits.append(torch.sim._call("waits"))
            return loss, {}

    net = run.prepare(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(net.parameters(), fused=True)
    trainer = onward.Trainer(Actor(net, None), [run.loader(torch.ones(12, 1), 2)], optimizer)
    trainer.train(1)
    assert trainer.stats["train"]["loss"].history == [(0 + 1 + 2 + 3 + 5) / 5]
    assert 0 in {after - before for before, after in itertools.pairwise(waits)}
