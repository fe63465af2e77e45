import importlib.util
import sys
import types

import pytest

from onward.adapters.tensorflow.detect import check_for_tensorflow, judge
from onward.config.settings import Settings
from onward.errors import UsageError


@pytest.mark.parametrize(
    ("imports", "framework"),
    [
        (["numpy", "tensorflow"], "tf"),
        (["keras.src.layers.core.dense", "torch.utils.data.dataset"], "tf"),
        (["torch.nn", "tensorflow"], "torch"),
        (["tensorflow_datasets", "numpy"], "torch"),
    ],
)
def test_the_script_s_own_imports_decide(imports, framework):
    assert judge(imports) == framework


def test_a_library_s_import_of_tensorflow_leaves_a_torch_run_as_it_is(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", types.ModuleType("tensorflow"))
    assert start().device.type == "cpu"


def test_without_tensorflow_the_install_command_is_given(start, monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install 'onward\[tf\]'"):
        start(framework="TensorFlow")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gpus": "0,1"}, "one GPU or on the CPU, but 2"),
        ({"nproc": 3}, "but 3 were asked for"),
        ({"device": "mps"}, "cpu, cuda or cuda:N"),
        ({"lanes": 2}, "gradient_accumulation_steps"),
        ({"precision": "bf16"}, "set_global_policy"),
    ],
)
def test_settings_that_are_for_torch_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        check_for_tensorflow(Settings.of(given))
