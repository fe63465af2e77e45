import contextlib
import gc
import json
import os
import sys
import types
from pathlib import Path

import hypothesis
import pytest

from tests import device
from tests.faults.harness import Lab

# TensorBoard's readers would import TensorFlow, which takes seconds. This is their switch.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")

# A cloud's client with no keys would ask the metadata service, so none is ever left without.
_NOWHERE = "http://127.0.0.1:9"
_NO_ACCOUNT = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
os.environ |= {
    "AWS_ENDPOINT_URL": _NOWHERE,
    "AWS_ACCESS_KEY_ID": "made-up-key",
    "AWS_SECRET_ACCESS_KEY": "made-up-secret",
    "AZURE_STORAGE_ENDPOINT": _NOWHERE,
    "AZURE_STORAGE_ACCOUNT_NAME": "nobody",
    "AZURE_STORAGE_ACCOUNT_KEY": "bWFkZS11cA==",
    "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
        {"gcs_base_url": _NOWHERE, "disable_oauth": True, **_NO_ACCOUNT}
    ),
}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sim", action="store_true", help="train on the simulated accelerator")


def pytest_configure(config):
    paths = [Path(argument.split("::")[0]).resolve() for argument in config.args]
    if config.option.sim or all(path.is_relative_to(device.FOLDER) for path in paths):
        device.install()


def pytest_ignore_collect(collection_path):
    return (collection_path == device.FOLDER and device.default_device() == "cpu") or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def lab(tmp_path):
    """For launching real commands. Each that imports torch takes seconds, so use few."""
    with contextlib.closing(Lab(tmp_path)) as lab:
        yield lab


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`onward.start` in this process, on the CPU, in `tmp_path / "run"` unless told otherwise.

    Calling it again closes the run before, as the end of a script would.
    """
    import torch

    from onward.tensors.seeds import HOST
    from onward.worker.start import end_current_run, start

    torch.set_num_threads(1)
    HOST.seed(1 << 62)  # What an earlier test has seeded would count as this script's own seed.
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # Or each split would collect among all that other tests have imported.
    defaults = {"dir": tmp_path / "run", "device": device.default_device()}
    yield lambda **settings: start(**{**defaults, **settings})
    end_current_run()
    gc.unfreeze()
