"""Every private name of torch that Onward uses, so that a new release can break only this file.

`tests/tensors/test_torch_private.py` checks what each one does, and that no other module uses one.
Whatever runs in every step is a direct alias or an `attrgetter`, which adds no Python call.

Onward also patches torch, in these ways only:

- `replace_worker_info` changes what `get_worker_info` returns, in a worker that reads a stream
  or runs the hooks of an Open3D-ML model.
- `patch_worker_info` writes `dataset` and `seed` into a loader worker's frozen `WorkerInfo`.
- `mark_stepped` and `set_last_rates` write an optimizer's and a scheduler's own bookkeeping.
- `ITERATOR_FACTORY` is replaced on the loaders of another library's trainer, for one fit.
- `FirstUse` wraps the `device_entry_points` and the `default_group_property` until one is used.
- `Replica`, a subclass of DDP, replaces its `MODULE_CONTENTS` with those of the module inside.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, _utils, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.optim.lr_scheduler import SequentialLR
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import collate, pin_memory, signal_handling, worker

# The process.

EXTENSION_FILE: str = torch._C.__file__  # the shared library, which has loaded OpenMP
COMPILER_MODULE = "torch._dynamo"  # Building the first optimizer imports it, which takes long.


def device_modules() -> list[tuple[str, Any]]:
    """Return each type of accelerator with its module, in `torch.accelerator`'s order of choice.

    That itself knows only the first that is built in, and in torch 2.6 starts a driver to find it.
    """
    kinds = torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "hpu", "mtia", "mps"
    return [(kind, getattr(torch, kind)) for kind in kinds if hasattr(torch, kind)]


def is_in_bad_fork() -> bool:
    """Tell whether this process was forked after its accelerator had started, and so lacks it."""
    return any(getattr(module, "_is_in_bad_fork", bool)() for _, module in device_modules())


def device_entry_points(module: ModuleType) -> list[tuple[ModuleType, str]]:
    """List the functions of which any use of a device calls one, such as those of `torch.cuda`.

    Those for its memory's statistics do not start the device, but fail unless it has been. And a
    generator's state that is set before then would lose to any earlier seed.
    """
    names = {
        module: ["_lazy_init"],
        getattr(module, "random", None): ["_lazy_init", "is_initialized"],
        getattr(module, "memory", None): ["_lazy_init", "_get_device_index", "is_initialized"],
    }
    return [(part, name) for part in names if part for name in names[part] if name in vars(part)]


def make_current_on_start(device: torch.device) -> None:
    """Have a device made current as it starts, before the seeds that torch has held back for it."""
    module = torch.get_device_module(device)
    if hasattr(module, "_lazy_call"):
        module._lazy_call(lambda: module.set_device(device.index))


def default_group_property() -> tuple[type, str]:
    """Return the class and the name of the property that all uses of the default group read."""
    return torch.distributed.distributed_c10d._World, "default_pg"


# Tensors.

version_of: Callable[[Tensor], int] = attrgetter("_version")  # Each write in place raises it.
is_view: Callable[[Tensor], bool] = Tensor._is_view
local_tensor: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")  # of a `DTensor`
# Unlike their public namesakes, these also take a sparse tensor that is not coalesced.
sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
sparse_values: Callable[[Tensor], Tensor] = Tensor._values
sparse_count: Callable[[Tensor], int] = Tensor._nnz

# Each of these changes a list of tensors in place, with one call.
foreach_copy = torch._foreach_copy_
foreach_div = torch._foreach_div_
foreach_mul = torch._foreach_mul_
# The kernel of `GradScaler`: (tensors, a flag that it sets if any is not finite, a factor).
foreach_check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
foreach_norm = torch._foreach_norm  # Returns a norm for each tensor.


def is_like_cuda(device: torch.device) -> bool:
    """Tell whether a device has kernels for lists, and with them streams and pinned memory."""
    return device.type in _get_foreach_kernels_supported_devices()


DispatchMode = TorchDispatchMode  # While one is entered, it is handed every operation to carry out.


def written_by(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """List the arguments that an operation handed to a `DispatchMode` will write to."""
    found: list[Any] = []
    for number, argument in enumerate(operation._schema.arguments):
        is_declared = argument.alias_info and argument.alias_info.is_write
        if is_declared or argument.name in ("running_mean", "running_var"):  # as in batch norm
            value = args[number] if number < len(args) else kwargs.get(argument.name)
            found += value if isinstance(value, list | tuple) else [value]
    return found


# Modules.

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of all batch norm layers
# A module's own tables, without its children's. They can be written, and include each None.
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
# The attributes through which torch finds a module's children and weights, and loads them.
MODULE_CONTENTS = (
    "_modules",
    "_parameters",
    "_buffers",
    "_load_from_state_dict",
    "_load_state_dict_post_hooks",
)
# The attribute of a `state_dict` that holds the version of each layer's format.
STATE_DICT_METADATA = "_metadata"
# The Python module that defines `OptimizedModule`, which `torch.compile` returns.
COMPILED_WRAPPER_MODULE = "torch._dynamo.eval_frame"
COMPILED_CHILD = "_orig_mod"  # its name for the module inside, and so a part of every key
uncompiled: Callable[[nn.Module], nn.Module] = attrgetter(COMPILED_CHILD)


def attach_parametrizations(module: object) -> None:
    """Give a module the class and the properties that go with the parametrizations it holds."""
    if not isinstance(module, nn.Module) or "parametrizations" not in vars(module).get(
        "_modules", ()
    ):
        return
    if not type(module).__name__.startswith("Parametrized"):
        parametrize._inject_new_class(module)
    for name in module.get_submodule("parametrizations")._modules:
        if name not in vars(type(module)):
            parametrize._inject_property(module, name)


# DDP's reducer.

reset_reducer: Callable[[Any], None] = methodcaller("_reset_state")
# Regroups the buckets once, after the first backward pass, with a collective.
rebuild_buckets: Callable[[Any], bool] = methodcaller("_rebuild_buckets")
# Raises a `RuntimeError` while a backward pass has given only some of the gradients.
check_reducer_finalized: Callable[[Any], None] = methodcaller("_check_reducer_finalized")


# Optimizers and schedulers.

STEPPED_FLAG = "_opt_called"  # on an optimizer, for its scheduler


def mark_stepped(optimizer: Optimizer) -> None:
    """Make a skipped update count as a step, or a scheduler would warn that one is missing."""
    vars(optimizer)[STEPPED_FLAG] = True


def takes_step_hooks(optimizer: object) -> bool:
    """Tell whether it has hooks of its own. Some wrappers never call `Optimizer.__init__`."""
    return "_optimizer_step_post_hooks" in getattr(optimizer, "__dict__", ())


def additions_to_step(optimizer: Optimizer) -> list[object]:
    """List the hooks that a step calls, and whatever but a scheduler has replaced the method."""
    found: list[object] = [
        *_global_optimizer_pre_hooks.values(),
        *_global_optimizer_post_hooks.values(),
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
    ]
    if step := vars(optimizer).get("step"):
        # `functools.wraps` passes the scheduler's mark on to a wrapper around its own.
        is_schedulers = hasattr(step, "_wrapped_by_lr_sched") and (
            getattr(step, "__wrapped__", None) is type(optimizer).step
        )
        found += [] if is_schedulers else [step]
    return found


def active_scheduler(scheduler: Any) -> Any:
    """Return the member of a `SequentialLR` whose turn it is, or any other scheduler itself."""
    while isinstance(scheduler, SequentialLR):
        turn = bisect.bisect_right(scheduler._milestones, scheduler.last_epoch)
        scheduler = scheduler._schedulers[turn]
    return scheduler


def closed_form_rates(scheduler: Any) -> list[Any] | None:
    """Compute the rates from the step number alone, if the scheduler has a formula for that."""
    if hasattr(scheduler, "_get_closed_form_lr"):
        return list(scheduler._get_closed_form_lr())
    return None


def set_last_rates(scheduler: Any, rates: list[Any]) -> None:
    """Set what `get_last_lr` returns."""
    scheduler._last_lr = rates


# Loading data.

ExceptionWrapper = _utils.ExceptionWrapper  # carries an error and its traceback between processes
pin_batch: Callable[[Any], Any] = pin_memory.pin_memory
# By type, how `default_collate` joins values. A script may replace the entry for tensors.
COLLATE_FUNCTIONS = collate.default_collate_fn_map
collate_tensors = collate.collate_tensor_fn
# The `num_samples` that a `RandomSampler` was given, or None.
requested_samples: Callable[[Any], int | None] = attrgetter("_num_samples")
# The iterator that a `DataLoader` keeps for its persistent workers, or None.
persistent_iterator: Callable[[DataLoader[Any]], object] = attrgetter("_iterator")
# Installs, once, the SIGCHLD handler that raises for a dead worker, as a `DataLoader` would.
watch_for_dead_workers: Callable[[], None] = signal_handling._set_SIGCHLD_handler
KEPT_ITERATOR = "_iterator"
ITERATOR_FACTORY = "_get_iterator"  # the method with which a `DataLoader` makes an iterator


class LoaderIterator:
    """The base of what that method returns. With persistent workers it serves every pass."""

    def restart(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: object) -> None:
        self.restart()


def worker_processes(iterator: object) -> Sequence[BaseProcess]:
    """Return the workers behind a `DataLoader`'s iterator, if it has any."""
    return getattr(iterator, "_workers", ())


def shut_down_workers(iterator: object) -> None:
    """End the workers behind a `DataLoader`'s iterator now, and not when it is collected."""
    if shut_down := getattr(iterator, "_shutdown_workers", None):
        shut_down()


def replace_worker_info(info: object) -> None:
    """Make `get_worker_info` return this object in this process."""
    vars(worker)["_worker_info"] = info


def patch_worker_info(name: str, value: object) -> None:
    """Change a field of what `get_worker_info` returns. Call it only in a loader worker."""
    object.__setattr__(get_worker_info(), name, value)
