import argparse
import collections
import datetime
import enum
import io
import os
import pickle
import random
import sys
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import onward
from onward.weights.torch_files import read_file

formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(value, path, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def same(a, b):
    return list(a) == list(b) and all(torch.equal(a[key], b[key]) for key in a)


class Meter:
    def __init__(self):
        self.history = [numpy.float32(0.5), 0.25]


class Slotted:
    __slots__ = ("size",)


class Options(dict):
    pass


class Tensors(list):
    pass


class Colour(enum.Enum):
    RED = 1


@formats
@pytest.mark.parametrize(
    "keys",
    [
        {"state_dict": "dcm-net", "logger": Meter(), "monitor_best": numpy.inf, "epoch": 7},
        {"model": "XLM", "params": argparse.Namespace(dim=8), "n_total_iter": 9, "epoch": 7},
        {"model_state_dict": "Open3D-ML", "epoch": 7},
        {
            "net": "pytracking",
            "stats": {"train": {"loss": Meter()}},
            "settings": Meter(),
            "epoch": 7,
        },
        {"state_dict": "RITM", "config": {"class": "isegm.Net", "params": {}}},
    ],
)
def test_the_five_tools(tmp_path, keys, zipped):
    model, field = network(), next(iter(keys))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    content = {**keys, field: nn.DataParallel(model).state_dict(), "opt": optimizer.state_dict()}
    loaded = onward.load(save(content, tmp_path / "007.pth.tar", zipped))
    assert list(loaded) == list(content)
    assert (loaded.epoch, loaded.step) == (7, keys.get("n_total_iter", 0))
    (fresh := network()).load_state_dict(loaded[field])
    assert same(loaded["opt"]["state"][0], content["opt"]["state"][0])
    assert same(fresh.state_dict(), model.state_dict())


@formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_values_come_back(tmp_path, zipped, protocol):
    base = torch.arange(12.0).view(3, 4)
    tensors = [base, base.t(), base[1:, 2], base.bfloat16(), base > 3, torch.empty(0, 2)]
    tensors += [base.to_sparse(), nn.Parameter(base), torch.tensor([1j]).conj(), base.sum().long()]
    tensors += [base.to(torch.uint16)] * zipped
    arrays = [numpy.arange(6.0).reshape(2, 3).T, numpy.array([1], ">i2"), numpy.array(["ab", "é"])]
    arrays += [numpy.array([None, {"a": 1}]), numpy.zeros(2, "i4,(2,)f8"), numpy.zeros((0, 3))]
    arrays += [numpy.array(["2020-01-02"], "M8[D]"), numpy.float64(1.5), numpy.bool_(True)]
    plain = [{1}, b"\xff", 1j, Path("a/b"), collections.Counter("aab"), collections.deque([1], 3)]
    plain += [argparse.Namespace(a=1), torch.float16, torch.Size([2]), torch.device("cuda:1")]
    plain += [collections.defaultdict(list, a=[1]), datetime.datetime(2020, 1, 2), bytearray(b"a")]
    path = save([tensors, arrays, plain], tmp_path / "a.pt", zipped, pickle_protocol=protocol)
    got_tensors, got_arrays, got_plain = read_file(path)
    torch.testing.assert_close(got_tensors, tensors, rtol=0, atol=0)
    assert got_tensors[0].data_ptr() == got_tensors[1].data_ptr()
    for got, array in zip(got_arrays, arrays, strict=True):
        assert type(got) is type(array) and got.dtype == array.dtype
        assert numpy.array_equal(got, array)
    assert [(type(value), value) for value in got_plain] == [(type(v), v) for v in plain]


@formats
def test_project_classes_become_stand_ins(tmp_path, zipped):
    (slotted := Slotted()).size = 3
    content = [Meter(), slotted, Options(a=1), Tensors([1, 2]), {Colour.RED: 1}, nn.ReLU]
    meter, slotted, options, items, keyed, kind = read_file(save(content, tmp_path / "a", zipped))
    assert meter.pickled_class.endswith(".Meter") and not isinstance(meter, Meter)
    assert meter.history == meter["history"] == [0.5, 0.25]
    assert (slotted.size, options, items.pickled_items) == (3, {"a": 1}, [1, 2])
    assert next(iter(keyed)).pickled_args == (1,)
    assert kind == "torch.nn.modules.activation.ReLU"


@formats
def test_nothing_is_imported_or_called(tmp_path, zipped, monkeypatch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "their_project.py").write_text("class Settings: pass")
    monkeypatch.syspath_prepend(tmp_path)
    settings = __import__("their_project").Settings()
    path = save({"a": MakesFolder(), "settings": settings}, tmp_path / "a.pth", zipped)
    del sys.modules["their_project"]
    assert onward.load(path)["settings"].pickled_class == "their_project.Settings"
    assert "their_project" not in sys.modules and not (tmp_path / "made").exists()


@formats
def test_cuda_tensors_arrive_on_the_cpu(tmp_path, zipped, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = save({"w": torch.ones(2)}, tmp_path / "a.pth", zipped)
    assert b"cuda:3" in path.read_bytes()
    assert torch.equal(onward.load(path)["w"], torch.ones(2))


@formats
def test_a_module_that_was_pickled_whole(tmp_path, zipped):
    model = network()
    path = save(nn.DataParallel(model), tmp_path / "a.pt", zipped)
    assert same(onward.load(path), model.state_dict())


def test_a_zip_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = save({"w": torch.ones(2)}, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_file(path)["w"].tolist() == [1, 1]


def test_other_kinds_of_file_are_named(tmp_path):
    torch.save(torch.ones(1), tensor := io.BytesIO())
    for content, message in [
        (b"", "empty"),
        (b"<html>404</html>", "neither"),
        (pickle.dumps({}), "neither"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (tensor.getvalue(), "holds a Tensor"),
    ]:
        (tmp_path / "a.pth").write_bytes(content)
        with pytest.raises(onward.CheckpointError, match=message):
            onward.load(tmp_path / "a.pth")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_cut_and_mutated_files(tmp_path, kind):
    """A cut is always an error. So is a change to a zip's contents; the others have no checksum."""
    path, weights = tmp_path / "a.pth", network().state_dict()
    if kind == "safetensors":
        safetensors.torch.save_file(weights, path)
    else:
        others = [Meter(), numpy.arange(3), argparse.Namespace(a={1})]
        save({"net": weights, "whole": network(), "others": others}, path, kind == "zip")
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for size in rng.sample(range(len(whole)), 100):
        path.write_bytes(whole[:size])
        with pytest.raises(onward.CheckpointError, match=r"a\.pth"):
            onward.load(path)
    for _ in range(400):
        mutated = bytearray(whole)
        for _ in range(rng.choice([1, 1, 4])):
            mutated[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(mutated)
        try:
            loaded = onward.load(path)
        except onward.CheckpointError as error:
            refused += 1
            assert "a.pth" in str(error)
        else:
            assert kind != "zip" or same(loaded["net"], weights)
    assert refused > 100
