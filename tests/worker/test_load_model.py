import sys

import pytest
import torch
from torch import nn

import onward


@onward.register("model")
class ReusedBlock(nn.Linear):
    pass


@onward.register("model")
class ReusedNet(nn.Module):
    def __init__(self, width, drop=0.5, norm=nn.BatchNorm1d, head=None, options=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), norm(width), nn.Dropout(drop))
        self.head, self.gain = head or nn.Identity(), options.gain if options else 1

    def forward(self, x):
        return self.head(self.body(x)) * self.gain


@onward.register
def reused_net(width, drop=0.1):
    return ReusedNet(width, drop)


class NetConstructor:
    def __init__(self, name, *args, **kwds):
        self.fun_name, self.fun_module, self.args, self.kwds = name, "this", args, kwds


def saved(start, **modules):
    run = start()
    run.track(**modules)
    list(run.steps(1))
    return run.dir


def agree(a, b, dtype=torch.float32):
    x = torch.randn(4, 2, dtype=dtype)
    return torch.equal(a(x), b.eval()(x))


def test_from_the_checkpoint_alone(start):
    options = start().config
    options.gain = 3
    model = ReusedNet(3, norm=nn.BatchNorm1d, head=ReusedBlock(3, 1), options=options).double()
    folder = saved(start, teacher=(teacher := reused_net(4)), model=model)
    assert agree(onward.load_model(folder), model, torch.float64)
    assert agree(onward.load_model(folder, field="teacher"), teacher)
    with pytest.raises(onward.UsageError, match="Did you mean 'teacher'"):
        onward.load_model(folder, field="techer")


def test_the_caller_replaces_arguments_or_the_constructor(start, capsys):
    class Other(ReusedNet):
        pass

    folder = saved(start, model=ReusedNet(3, 0.2))
    assert onward.load_model(folder, drop=0.0, nrom=1).body[2].p == 0
    assert "no argument 'nrom', so it is left out. Did you mean 'norm'" in capsys.readouterr().err
    other = onward.load_model(folder, constructor=Other)
    assert type(other) is Other and other.body[2].p == 0.2
    with pytest.raises(onward.CheckpointError, match="misshapen"):
        onward.load_model(folder, width=4)
    with pytest.raises(onward.CheckpointError, match=r"missing head\.weight"):
        onward.load_model(folder, head=nn.Linear(3, 1))
    with pytest.raises(onward.UsageError, match="too many positional"):
        onward.load_model(folder, constructor=lambda: None)


def test_arguments_that_no_checkpoint_can_hold_are_asked_for(start):
    folder = saved(start, model=(model := ReusedNet(3, norm=nn.LayerNorm, head=nn.Tanh())))
    with pytest.raises(
        onward.UsageError, match=r"LayerNorm, which is not registered.* norm=\.\.\."
    ):
        onward.load_model(folder)
    with pytest.raises(onward.UsageError, match=r"instance of .*Tanh"):
        onward.load_model(folder, norm=nn.LayerNorm)
    assert agree(onward.load_model(folder, norm=nn.LayerNorm, head=nn.Tanh()), model)


def test_plain_weights_need_a_constructor(tmp_path):
    torch.save((model := ReusedNet(3)).state_dict(), path := tmp_path / "a.pt")
    with pytest.raises(onward.UsageError, match="Nothing records"):
        onward.load_model(path)
    assert agree(onward.load_model(path, constructor=ReusedNet, width=3), model)


def test_pytracking(tmp_path):
    model, path = reused_net(3), tmp_path / "Net_ep0001.pth.tar"
    constructor = NetConstructor("reused_net", 3, drop=0.3)
    torch.save({"net": model.state_dict(), "constructor": constructor}, path)
    assert agree(loaded := onward.load_model(tmp_path), model) and loaded.body[2].p == 0.3
    torch.save({"net": model.state_dict(), "constructor": NetConstructor("unheard_of", 3)}, path)
    with pytest.raises(onward.UsageError, match="'unheard_of' is registered"):
        onward.load_model(path)
    assert agree(onward.load_model(path, constructor=reused_net), model)
    assert "this" not in sys.modules


def test_ritm(tmp_path):
    def param(value, specified, kind="builtin"):
        return {"type": kind, "value": value, "specified": specified}

    model, path = ReusedNet(3), tmp_path / "last_checkpoint.pth"
    params = {"width": param(3, True), "drop": param(0.3, False), "retired": param(1, False)}
    params["norm"] = param("torch.nn.modules.batchnorm.BatchNorm1d", False, "class")
    content = {"state_dict": model.state_dict(), "config": {"class": "this.ReusedNet"}}
    content["config"]["params"] = params
    torch.save(content, path)
    assert agree(loaded := onward.load_model(path), model) and loaded.body[2].p == 0.3
    params["norm"] = param("this.Norm", True, "class")
    torch.save(content, path)
    with pytest.raises(onward.UsageError, match=r"this\.Norm, which is not registered"):
        onward.load_model(path)
    assert "this" not in sys.modules
