"""Choosing the device, and setting torch up to compute the same thing every time."""

import os

import torch

from onward.errors import NoDevice, UsageError


def choose_device(name: str, local_rank: int, ranks: int) -> torch.device:
    """Make the device current. This starts CUDA, so no fork may follow."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UsageError("--device is mps, but torch finds no such device. Use --device cpu.")
    if device.type != "cuda":
        return device
    if ranks > 1 and ":" in name:
        raise UsageError(
            f"--device is {name}, but there are {ranks} processes. Use --gpus instead."
        )
    index, count = device.index or local_rank, torch.cuda.device_count()
    if index >= count:
        found = f"only cuda:0 to cuda:{count - 1}" if count else "no CUDA device"
        raise NoDevice(
            f"This process needs cuda:{index}, but torch {torch.__version__} finds {found}. "
            "Choose another device or fewer processes, or use --device cpu."
        )
    torch.cuda.set_device(index)
    torch.cuda.init()
    return torch.device("cuda", index)


def make_deterministic() -> None:
    # cuBLAS reads this when it starts, and is not repeatable without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
