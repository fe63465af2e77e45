"""`--device` takes any accelerator that torch has."""

import pytest
import torch

from onward.config.settings import Settings
from onward.errors import NoDevice, UsageError
from onward.supervisor.ranks import process_count


@pytest.mark.parametrize(("name", "index"), [("sim:1", 1), ("sim", 0), ("auto", 0)])
def test_the_chosen_device_is_current(start, name, index):
    assert start(device=name).device == torch.device("sim", index)
    assert torch.ones(1, device="sim").device.index == index


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("sim:2", NoDevice, "only sim:0 to sim:1"),
        ("xpu", NoDevice, "no XPU device"),
        ("tpu", UsageError, "knows only sim, cuda, xpu"),
    ],
)
def test_a_missing_device_is_named(start, name, error, words):
    with pytest.raises(error, match=words):
        start(device=name)


def test_nproc_auto_counts_the_devices_that_only_torch_knows():
    assert process_count(Settings(nproc="auto", device="sim")) == 2
