"""Counting and choosing GPUs, which the supervisor does without torch."""

import pytest

from onward.config.settings import Settings
from onward.errors import UsageError
from onward.supervisor.ranks import _nvidia_gpus, gpu_environment, process_count

WHOLE = "GPU 0: NVIDIA A100 (UUID: GPU-5d5b-a0d6)\nGPU 1: NVIDIA A100 (UUID: GPU-77aa-0c12)\n"
CUT = WHOLE + "  MIG 1g.5gb     Device  0: (UUID: MIG-c6d4-f1ef)\n"
CUDA, HIP, INTEL = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(listing="", **variables):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\nprintf '{listing}'\n")
        program.chmod(0o755)
        for name in (CUDA, HIP, INTEL):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)

    return set_up


def test_whole_nvidia_gpus_are_counted_without_torch(machine):
    machine(WHOLE)
    assert process_count(Settings(nproc="auto")) == 2
    machine(CUT, **{CUDA: "4,5,6"})
    assert process_count(Settings(nproc="auto")) == 3


@pytest.mark.parametrize(
    ("listing", "variables", "device"),
    [
        (CUT, {}, "auto"),
        (WHOLE, {CUDA: "MIG-c6d4,MIG-0b1e"}, "cuda"),
        ("", {CUDA: "0,1", HIP: "1"}, "auto"),
        (WHOLE, {}, "xpu"),
    ],
)
def test_other_devices_are_left_for_torch_to_count(machine, listing, variables, device):
    machine(listing, **variables)
    assert _nvidia_gpus(device) == 0


def test_gpus_count_within_each_makers_assignment(machine):
    machine(**{HIP: "4,5,6"})
    assert gpu_environment(Settings(gpus=(0, 2))) == {CUDA: "0,2", HIP: "4,6", INTEL: "0,2"}
    with pytest.raises(UsageError, match=f"{HIP} assigns only 3"):
        gpu_environment(Settings(gpus=(3,)))
