"""Reconciles a restored optimizer or scheduler with what the script now sets up.

Loading a state would silently undo a changed learning rate, or the like. So a snapshot also holds
the values that the script *declared* before its loop, and a restore applies whatever the script now
declares differently. It also adds the parameter groups that came during training, as in gradual
unfreezing, and brings the rates in line with a changed schedule.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from onward.format import Inner
from onward.tensors import torch_private
from onward.tensors.modules import plain_key

Change = tuple[str, Any, Any]  # a setting's path, its old value and its new one
Names = list[list[str | None]]  # by parameter group: the name of each parameter

# These work their rate out afresh at each step. Most others go on from the rate before, so that a
# cosine which has reached zero would stay there, however much longer it is made.
_ABSOLUTE = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


def declared_values(value: object) -> Any:
    """Return the plain values that an optimizer or scheduler starts with; None for others."""
    if isinstance(value, Optimizer) and hasattr(value, "param_groups"):
        groups = [{k: v for k, v in group.items() if k != "params"} for group in value.param_groups]
        return _plain({"param_groups": groups})
    return _plain(value.state_dict()) if isinstance(value, LRScheduler) else None


def _plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    if isinstance(value, LRScheduler) and id(value) not in within:  # one that another holds
        return {Inner.STATE: _plain(value.state_dict(), (*within, id(value)))}
    if isinstance(value, dict):
        items = {key: _plain(item, within) for key, item in value.items() if key != "param_names"}
        return items if type(value) is dict else value.copy()
    if type(value) in (list, tuple):
        return type(value)(_plain(item, within) for item in value)
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return value if isinstance(value, bool | int | float | str) else None


def merge_declared(saved: Any, old: Any, new: Any, path: str, changes: list[Change]) -> Any:
    """Apply what differs between two declarations to a saved state, and list it in `changes`."""
    if old == new:
        return saved
    if isinstance(saved, dict) and Inner.STATE in saved:
        if not all(isinstance(value, dict) and Inner.STATE in value for value in (old, new)):
            return saved
        saved, old, new = (value[Inner.STATE] for value in (saved, old, new))
        return {Inner.STATE: merge_declared(saved, old, new, path, changes)}
    if type(saved) is type(old) is type(new) is dict:
        return _merge_dict(saved, old, new, path, changes)
    if (
        type(saved) is type(old) is type(new)
        and type(new) in (list, tuple)
        and len(old) == len(new)
    ):
        shared = enumerate(zip(saved, old, new, strict=False))
        merged = [merge_declared(*values, f"{path}/{index}", changes) for index, values in shared]
        return type(saved)([*merged, *saved[len(merged) :]])
    if isinstance(saved, list) and any(isinstance(item, dict) for item in saved):
        return saved  # Another number of groups is a misfit, which loading reports.
    if "/_" not in path:
        changes.append((path, old, new))
    return _rescaled(saved, old, new)


def merge_frozen(
    saved: list[str], old: list[str], new: list[str], path: str, changes: list[Change]
) -> set[str]:
    """Return the frozen weights: as they were saved, but for those that the script changed."""
    saved, old = list(map(plain_key, saved)), list(map(plain_key, old))
    for key in sorted(set(old) ^ set(new)):
        changes.append((f"{path}/{key.lstrip('.')}/requires_grad", key in new, key in old))
    return (set(saved) - (set(old) - set(new))) | (set(new) - set(old))


def _merge_dict(saved: Any, old: Any, new: Any, path: str, changes: list[Change]) -> Any:
    # Under a scheduler the rate in force follows from the initial one, whatever it was at first.
    scheduled = all("initial_lr" in group for group in (saved, old, new))
    merged = dict(saved)
    for key in saved:
        if scheduled and key == "lr":
            merged[key] = _rescaled(saved[key], old["initial_lr"], new["initial_lr"])
        elif key in old and key in new:
            merged[key] = merge_declared(saved[key], old[key], new[key], f"{path}/{key}", changes)
    return merged


def _rescaled(saved: Any, old: Any, new: Any) -> Any:
    """Return the new value, or change in proportion one that training has moved."""
    if old == new:
        return saved
    are_numbers = all(isinstance(value, int | float) for value in (old, new))
    has_moved = isinstance(saved, torch.Tensor) or (isinstance(saved, float) and saved != old)
    return saved * (new / old) if are_numbers and old and has_moved else new


def _named(modules: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    return {
        f"{name}/{plain_key(key)}": parameter
        for name, module in modules.items()
        for key, parameter in module.named_parameters()
    }


def added_groups(optimizer: Optimizer, declared: int, modules: Mapping[str, nn.Module]) -> Names:
    """Name the parameters of each group beyond the first `declared`, as the modules do."""
    groups = optimizer.param_groups[declared:]
    names = {id(parameter): name for name, parameter in _named(modules).items()} if groups else {}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in groups]


def add_groups(
    optimizer: Optimizer, total: int, added: Names, modules: Mapping[str, nn.Module]
) -> None:
    """Add the saved groups that the script has not added again by itself."""
    missing = total - len(optimizer.param_groups)
    parameters = _named(modules) if 0 < missing <= len(added) else {}
    for names in added[-missing:] if parameters else ():
        names = list(map(plain_key, names))
        if all(name in parameters for name in names):
            optimizer.add_param_group({"params": [parameters[str(name)] for name in names]})


def recompute_rates(scheduler: Any) -> None:
    """Set the rates to what this schedule gives at its present step, where it can tell."""
    active = torch_private.active_scheduler(scheduler)
    rates = torch_private.closed_form_rates(active)
    if rates is None:
        if not isinstance(active, _ABSOLUTE):
            return
        with warnings.catch_warnings(action="ignore"):  # It expects to be asked by `step`.
            rates = list(active.get_lr())
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
    torch_private.set_last_rates(active, rates)
    torch_private.set_last_rates(scheduler, rates)
