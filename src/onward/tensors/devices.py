"""Choosing the device, and setting torch up to compute the same thing every time.

Any accelerator will do that has a module like `torch.cuda`: XPU, MPS, or another package's backend.
"""

import os

import torch

from onward.config.settings import AUTO
from onward.errors import NoDevice, UsageError
from onward.tensors import torch_private


def default_type() -> str:
    """Return the type of device that `auto` stands for."""
    return next((k for k, module in torch_private.device_modules() if module.is_available()), "cpu")


def count_devices(name: str) -> int:
    """Count the accelerators of the type that `--device` names."""
    kind = default_type() if name == AUTO else name.partition(":")[0]
    module = dict(torch_private.device_modules()).get(kind)
    return module.device_count() if module else 0


def can_pin_memory() -> bool:
    return default_type() not in ("cpu", "mps")  # MPS shares the host's memory.


def find_device(name: str, local_rank: int, ranks: int) -> torch.device:
    """Return the device that `--device` stands for, without starting it."""
    kind, _, number = name.partition(":")
    if kind == AUTO:
        kind = default_type()
    if kind == "cpu":
        return torch.device("cpu")
    modules = dict(torch_private.device_modules())
    if kind not in modules:
        raise UsageError(
            f"--device is {name}, but torch knows only {', '.join(modules)} and cpu. If a package "
            "brings that device, import it before onward.start()."
        )
    if ranks > 1 and number:
        raise UsageError(
            f"--device is {name}, but there are {ranks} processes. Use --gpus instead."
        )
    index, count = int(number or local_rank), modules[kind].device_count()
    if index >= count:
        found = f"only {kind}:0 to {kind}:{count - 1}" if count else f"no {kind.upper()} device"
        raise NoDevice(
            f"This process needs {kind}:{index}, but torch {torch.__version__} finds {found}. "
            "Choose another device or fewer processes, or use --device cpu."
        )
    return torch.device(kind, index)


def make_current(device: torch.device) -> torch.device:
    """Start a device and make it this thread's current one. Return it with its index."""
    if device.type == "cpu":
        return device
    device, module = torch.device(device.type, device.index or 0), torch.get_device_module(device)
    if hasattr(module, "set_device"):  # MPS has one device, and neither of these.
        module.set_device(device.index)
    if hasattr(module, "init"):
        module.init()
    return device


def is_present(name: str) -> bool:
    """Tell whether this machine has a device, such as `cuda:1`."""
    return int(name.partition(":")[2]) < count_devices(name)


def started_accelerator() -> str | None:
    """Name the accelerator that torch has started in this process, if any. This starts none."""
    for kind, module in torch_private.device_modules():
        if hasattr(module, "is_initialized") and module.is_initialized():
            return kind.upper()
    return None


def make_deterministic() -> None:
    # cuBLAS reads this when it starts, and is not repeatable without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
