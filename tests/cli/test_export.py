import json
import os
import resource

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import onward
from onward.cli.export import command


def export(*words):
    return CliRunner().invoke(command, words, catch_exceptions=False).stdout


def tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3), nn.Conv2d(2, 2, 2))
    model[1].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


@pytest.fixture
def modules(start):
    run = start()
    run.track(**(modules := {"student": tied(), "teacher": tied()}))
    list(run.steps(1))
    return modules


@pytest.mark.parametrize(
    ("file", "read"), [("out/a.safetensors", safetensors.torch.load_file), ("a.pt", torch.load)]
)
def test_the_file_loads_strictly_without_onward(modules, file, read):
    facts = json.loads(export("run", file, "--field", "teacher", "--step", "1", "--json"))
    assert (facts["step"], facts["tensors"], facts["bytes"]) == (1, 5, os.path.getsize(file))
    assert os.stat(file).st_mode == os.stat("run/run.json").st_mode
    (fresh := tied()).load_state_dict(read(file))
    torch.testing.assert_close(fresh.state_dict(), modules["teacher"].state_dict(), rtol=0, atol=0)


def test_another_tools_file_is_converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"net": {"module.w": torch.ones(2)}, "epoch": 3}, "a.pth.tar")
    assert "1 tensors" in export("a.pth.tar", "-o", "a.safetensors")
    assert list(safetensors.torch.load_file("a.safetensors")) == ["w"]


def test_wrong_usage_writes_nothing(modules):
    torch.save({"w": torch.ones(2).to_sparse()}, "sparse.pt")
    state = "run/checkpoints/step-000000001/state.safetensors"
    for words, message in [
        (["run", "a.pt"], "several modules: student, teacher"),
        (["run", "a.onnx"], "End the name in"),
        (["run"], "Give one file"),
        (["run", state, "--field", "student"], "would overwrite"),
        (["sparse.pt", "sparse.pt"], "would overwrite"),
        (["sparse.pt", "a.safetensors"], "Use .pt"),
    ]:
        with pytest.raises(onward.UsageError, match=message):
            export(*words)
    assert sorted(os.listdir()) == ["run", "sparse.pt"]


@pytest.mark.parametrize("file", ["a.safetensors", "a.pt"])
def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    torch.save({"w": torch.ones(1 << 20)}, "source.pt")
    (tmp_path / file).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        with pytest.raises(onward.OnwardError, match="Cannot write"):
            export("source.pt", file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / file).read_text() == "old" and sorted(os.listdir()) == [file, "source.pt"]
