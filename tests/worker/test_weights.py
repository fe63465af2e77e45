import contextlib
import copy
import os
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import onward
from onward.worker.start import end_current_run
from tests.faults.harness import events


def net(width=3, value=None):
    model = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))
    for parameter in model.parameters() if value is not None else ():
        nn.init.constant_(parameter, value)
    return model


def value_of(model):
    (value,) = torch.cat([p.flatten() for p in model.parameters()]).unique().tolist()
    return value


def end_refused_run():
    """A script that catches the refusal may meet it again at its end."""
    with contextlib.suppress(onward.OnwardError):
        end_current_run()


def save_run(start, folder, **modules):
    run = start(dir=folder)
    run.track(**modules)
    list(run.steps(1))


def test_missing_tensors_keep_their_values_and_are_reported(start, capsys):
    weights = nn.DataParallel(net(value=2)).state_dict()
    del weights["module.1.bias"]
    torch.save({"state_dict": weights}, "a.pth")
    run = start(weights="a.pth")
    model = run.prepare(net(value=5))
    assert (value_of(model[0]), model[1].bias.item()) == (2, 5)
    assert (
        "3 tensors fit, 1 missing, 0 extra, 0 misshapen\n  missing 1.bias"
        in capsys.readouterr().err
    )
    run.track(model=model)
    list(run.steps(1))
    (entry,) = events(run.dir, "weights")
    assert (entry["path"], entry["modules"][0]["missing"]) == (os.path.abspath("a.pth"), ["1.bias"])


@pytest.mark.parametrize("field", ["model", "net"])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: net(4, 5), r"misshapen 0.bias: \(3,\) in the source, \(4,\) in the model"),
        (lambda: net(3, 5)[:1], "2 extra, 0 misshapen\n  extra 1.weight"),
        (lambda: nn.ModuleDict({"other": net(3, 5)}), "0 tensors fit, 4 missing, 4 extra"),
    ],
)
def test_extra_or_misshapen_tensors_are_errors(start, field, model, message):
    torch.save({field: net(value=2).state_dict()}, "a.pth")
    run = start(weights="a.pth")
    with pytest.raises(onward.CheckpointError, match=message):
        run.track(model=run.prepare(model := model()))
        next(run.steps(1))
    end_refused_run()
    assert value_of(model) == 5 and not list(run.dir.glob("checkpoints/*"))


def test_weights_that_nothing_can_take_are_refused(start):
    with pytest.raises(onward.UsageError, match=r"--weights a\.pth: There is no file"):
        start(weights="a.pth")
    torch.save(net().state_dict(), "a.pth")
    with pytest.raises(onward.UsageError, match="no module to take them"):
        next(start(weights="a.pth").steps(1))
    end_refused_run()


def test_several_modules_go_by_name_and_else_by_fit(start, capsys):
    save_run(start, "old", actor=net(value=1), critic=net(value=2), wide=net(4, 3), idle=nn.PReLU())
    run = start(weights="old")
    critic, actor, renamed, new = map(run.prepare, [net(), net(), net(4), nn.GRU(1, 1)])
    run.track(critic=critic, actor=actor, renamed=renamed, new=new)
    list(run.steps(1))
    assert [value_of(model) for model in (actor, critic, renamed)] == [1, 2, 3]
    said = capsys.readouterr().err
    assert (
        "new keeps its initial weights" in said and "no module takes the weights of 'idle'" in said
    )


def test_a_second_module_that_nearly_fits_is_an_error(start):
    torch.save({"encoder": net().state_dict(), "decoder": net(4).state_dict()}, "xlm.pth")
    run = start(weights="xlm.pth")
    run.track(first=net(), second=net(5))
    with pytest.raises(onward.CheckpointError, match=r"'decoder' in .* do not fit second"):
        next(run.steps(1))
    end_refused_run()


def test_a_moving_average_has_what_its_model_had_unless_the_source_has_one(start):
    save_run(start, "plain", model=net(value=1))
    save_run(start, "averaged", ema=net(value=2), model=net(value=1))
    for source, expected in [("plain", (1, 7)), ("averaged", (2, 2))]:
        run = start(dir=f"from-{source}", weights=source)
        model = run.prepare(net())
        nn.init.constant_(model[1].bias, 7)
        ema = torch.optim.swa_utils.AveragedModel(model)
        run.track(ema=ema, model=model)
        assert (value_of(model[0]), model[1].bias.item()) == (1, 7)
        assert (value_of(ema.module[0]), ema.module[1].bias.item()) == expected


def test_tied_and_lazy_weights(start):
    def tied():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(source := tied(), "tied.safetensors")
    run = start(weights="tied.safetensors")
    assert torch.equal(run.prepare(tied())[1].weight, source[1].weight)
    list(run.steps(1))
    assert events(run.dir, "weights")[0]["modules"][0]["missing"] == []
    torch.save(net(value=2)[0].state_dict(), "a.pt")
    assert value_of(start(dir="lazy", weights="a.pt").prepare(nn.LazyLinear(3))) == 2


def distil(run, steps, prepared=False):
    """The teacher is a copy of the starting weights that no snapshot holds."""
    model = run.prepare(net())
    teacher = run.prepare(net()) if prepared else copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(steps):
        x = torch.randn(4, 2)
        run.update(optimizer, lambda x: (model(x) - 2 * teacher(x).detach()).square().mean(), x)
    return model.state_dict()


@pytest.mark.parametrize("again", [{"weights": "./a.pt"}, {}])
def test_a_resume_is_exact_without_the_source(start, again):
    torch.save(net().state_dict(), "a.pt")
    whole = distil(start(dir="whole", weights="a.pt"), 6)
    distil(start(weights="a.pt"), 3)
    os.remove("a.pt")
    torch.testing.assert_close(distil(start(**again), 6), whole, rtol=0, atol=0)


def test_a_lost_copy_stops_only_a_run_that_needs_it(start, tmp_path, capsys):
    torch.save(net().state_dict(), "a.pt")
    for folder, prepared in [("tracked", False), ("untracked", True)]:
        distil(start(dir=folder, weights="a.pt"), 1, prepared)
        shutil.rmtree(tmp_path / folder / "checkpoints/starting-weights")
    distil(start(dir="tracked", weights="a.pt"), 2)
    assert "from the saved state alone" in capsys.readouterr().err
    for again in ({"weights": "a.pt"}, {}):
        with pytest.raises(onward.CheckpointError, match="not tracked needs"):
            start(dir="untracked", **again)


def test_other_weights_on_a_resume_are_refused_by_name(start):
    for name in ("a.pt", "b.pt"):
        torch.save(net().state_dict(), name)
    distil(start(dir="without"), 1)
    distil(start(dir="with", weights="a.pt"), 1)
    for folder, began in [("without", "none"), ("with", "a.pt")]:
        with pytest.raises(onward.UsageError, match=f"--weights is b.pt, .* begun with {began}"):
            start(dir=folder, weights="b.pt")


def test_a_run_that_saved_nothing_starts_afresh(start, tmp_path):
    def first_value(**settings):
        run = start(**settings)
        run.track(model=(model := net(value=5)))
        with pytest.raises(ZeroDivisionError):
            for _ in run.steps(1):
                raise ZeroDivisionError
        return value_of(model)

    for value in (1, 2):
        torch.save(net(value=value).state_dict(), "a.pt")
        assert first_value(weights="a.pt") == value
    os.remove("a.pt")
    assert first_value(weights="a.pt") == 2
    assert first_value() == 5 and not list(tmp_path.glob("run/checkpoints/*"))


def test_latest_is_never_the_new_run(start):
    with pytest.raises(onward.UsageError, match="No other run"):
        start(dir="runs/net/000", weights="latest")
    save_run(start, "runs/net/001", model=net(value=1))
    save_run(start, "runs/other/000", model=net(value=2))
    for number, source in enumerate(["latest", "net/latest", "net/1:step-1"], 2):
        assert value_of(start(dir=f"runs/net/00{number}", weights=source).prepare(net())) == 1
    with pytest.raises(onward.UsageError, match="this run itself"):
        start(dir="runs/net/009", weights="9")


def test_extra_tensors_are_listed_and_a_resume_is_exact(start, capsys):
    extra = {"0.mask": torch.ones(2), "head.weight": torch.ones(2)}
    torch.save(net(value=2).state_dict() | extra, "a.pt")
    whole = distil(start(dir="whole", weights="a.pt"), 2, prepared=True)
    assert "2 extra, 0 misshapen\n  extra 0.mask\n  extra head.weight" in capsys.readouterr().err
    distil(start(weights="a.pt"), 1, prepared=True)
    torch.testing.assert_close(distil(start(), 2, prepared=True), whole, rtol=0, atol=0)
