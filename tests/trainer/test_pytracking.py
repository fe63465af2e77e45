"""What pytracking's recipes and trackers expect of the trainer and of its files."""

import importlib
import sys
import types

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.optim.lr_scheduler import StepLR

import onward
from onward.cli.export import command
from tests.cli.test_export import export
from tests.trainer.test_trainer import Regression, make, named, outcome

# Only the names of the module, the class and its attributes are pytracking's.
CONSTRUCTOR = """
import importlib

class NetConstructor:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get(self):
        module = importlib.import_module(self.fun_module)
        return getattr(module, self.fun_name)(*self.args, **self.kwds)
"""
MODELS = """
import onward
from torch import nn
from ltr.admin.model_constructor import NetConstructor

def plain(width, activation=nn.ReLU, **unused):
    return nn.Sequential(nn.Linear(2, width), activation(), nn.Linear(width, 1))

def noted(*args, **kwds):
    net = plain(*args, **kwds)
    net.constructor = NetConstructor(fun_name="noted", fun_module=__name__, args=args, kwds=kwds)
    return net

@onward.register("model", name="for pytracking")
def registered(*args, **kwds):
    return plain(*args, **kwds)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytracking")
    (folder / "ltr/admin").mkdir(parents=True)
    (folder / "ltr/admin/model_constructor.py").write_text(CONSTRUCTOR)
    (folder / "ltr/models.py").write_text(MODELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("ltr.models")
    for name in [name for name in sys.modules if name.partition(".")[0] == "ltr"]:
        del sys.modules[name]


def trainer_of(net, settings=None):
    actor = Regression()
    actor.net, optimizer = net, torch.optim.SGD(net.parameters(), lr=0.1)
    return onward.Trainer(actor, [named("train", 4)], optimizer, settings, StepLR(optimizer, 1))


def rebuilt(path):
    """Read a file as `load_network` does."""
    content = torch.load(path, weights_only=False)
    net = content["constructor"].get()
    net.load_state_dict(content["net"])
    return net, content


@pytest.mark.parametrize("factory", ["noted", "registered"])
def test_an_export_builds_the_network_again(start, models, monkeypatch, factory):
    start()
    net = getattr(models, factory)(3, activation=nn.Tanh, sizes=(1, [2]))
    net.info = {"backbone": "none"}
    trainer_of(net).train(2)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ltr.admin.model_constructor", None)
        onward.load("run")  # It waits for the save.
        export("run", "a.pth.tar")
        export("a.pth.tar", "b.pth.tar")
    for path in ("a.pth.tar", "b.pth.tar"):
        fresh, content = rebuilt(path)
        assert torch.equal(fresh(torch.ones(2)), net(torch.ones(2)))
        assert content["constructor"].kwds == {"activation": nn.Tanh, "sizes": (1, [2])}
        facts = [content[key] for key in ("epoch", "net_type", "net_info")]
        assert facts == [2, "Sequential", net.info]


@pytest.mark.parametrize(
    ("factory", "reason"), [("plain", "nothing records"), ("noted", "an instance of torch.nn")]
)
def test_an_export_says_if_only_its_weights_can_be_read(start, models, factory, reason):
    start()
    trainer_of(net := getattr(models, factory)(3, backbone=nn.Identity())).train(1)
    onward.load("run")
    assert reason in CliRunner().invoke(command, ["run", "a.pth.tar"]).stderr
    net.load_state_dict(torch.load("a.pth.tar")["net"])


def test_a_later_stage_finds_the_first_in_the_workspace(start, models, tmp_path, capsys):
    env = types.SimpleNamespace(workspace_dir=str(tmp_path))
    settings = types.SimpleNamespace(env=env, project_path="ltr/a/stage1")
    folder = tmp_path / "checkpoints/ltr/a/stage1"
    start(dir=tmp_path / "first")
    first = trainer_of(models.noted(3, mark=1), settings)
    first.actor.net.info = "first"
    first.train(2, load_latest=True)
    first.save_checkpoint()
    assert "new run" not in capsys.readouterr().err
    net, _ = rebuilt(folder / "Sequential_ep0002.pth.tar")
    assert torch.equal(net[0].weight, first.actor.net[0].weight)
    assert onward.load(first.run.dir, name="epoch-0002").epoch == 2

    start(dir=tmp_path / "second")
    second = trainer_of(net := models.noted(3, mark=2), settings)
    second.train(0, load_latest=True)
    assert f"load_checkpoint('{folder}')" in capsys.readouterr().err
    second.load_checkpoint(folder)
    assert (net.constructor.kwds, net.info) == ({"mark": 2}, "first")
    second.load_checkpoint(folder, None, None, True)
    assert net.constructor.get().constructor.kwds == {"mark": 1}
    second.train(3)
    onward.load(second.run.dir)
    export(str(second.run.dir), "second.pth.tar")
    _, content = rebuilt("second.pth.tar")
    assert (content["epoch"], content["constructor"].kwds) == (3, {"mark": 1})


def test_loaded_histories_line_up_with_their_epochs(start):
    def meters(**lengths):
        return {name: {"history": [0.0] * n} for name, n in lengths.items()}

    start()
    loaders = [named("train", 4), named("val", 4, epoch_interval=5), named("test", 4)]
    trainer = make(loaders=loaders)
    stats = {"train": meters(y=11, late=2), "val": meters(y=2, late=1), "test": meters(y=3)}
    torch.save({"epoch": 11, "net": trainer.actor.net.state_dict(), "stats": stats}, "a.pth.tar")
    trainer.load_checkpoint("a.pth.tar")
    trainer.train(12)
    found = {
        (loader, n): trainer.stats[loader][n].epochs for loader in stats for n in stats[loader]
    }
    assert found == {
        ("train", "y"): list(range(1, 13)),
        ("train", "late"): [10, 11],
        ("val", "y"): [5, 10],
        ("val", "late"): [10],
        ("test", "y"): [3, 6, 9, 12],  # It ran every third epoch then.
    }


def test_a_scheduler_that_is_assigned_is_stepped_and_saved(start, tmp_path):
    def train(folder, epochs):
        start(dir=tmp_path / folder, variables="off")
        trainer = make()
        trainer.lr_scheduler = StepLR(trainer.optimizer, 3, 0.25)
        trainer.train(epochs)
        return trainer

    whole = train("whole", 4)
    train("parts", 2)
    assert outcome(train("parts", 4)) == outcome(whole)
    assert whole.lr_scheduler.get_last_lr() == [0.01]


def test_settings_are_read_again_when_asked(start, capsys):
    start()
    actor, settings = Regression(), types.SimpleNamespace(print_interval=0)
    optimizer = torch.optim.SGD(actor.net.parameters(), lr=0.1)
    scheduler = StepLR(optimizer, 1)
    trainer = onward.Trainer(
        actor, [named("train", 4)], optimizer, settings, lr_scheduler=scheduler, print_stats=["y"]
    )
    assert (trainer.settings, trainer.lr_scheduler) == (settings, scheduler)
    trainer.train(1)
    assert not capsys.readouterr().out
    trainer.update_settings({"print_interval": 1, "print_stats": [], "grad_clip_max_norm": 1e-30})
    before = actor.net[0].weight.clone()
    trainer.train(2)
    assert "y: " in capsys.readouterr().out
    assert torch.equal(actor.net[0].weight, before)
