"""Brings learning rates in line with a schedule that the script has changed."""

import bisect
import warnings
from typing import Any

import torch
from torch.optim import lr_scheduler

# These work their rate out afresh at each step. Most others go on from the rate before, so that a
# cosine which has reached zero would stay there, however much longer it is made.
_ABSOLUTE = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


def recompute_rates(scheduler: Any) -> None:
    """Set the rates to what this schedule gives at its present step, where it can tell."""
    active = scheduler
    while isinstance(active, lr_scheduler.SequentialLR):
        active = active._schedulers[bisect.bisect_right(active._milestones, active.last_epoch)]
    if hasattr(active, "_get_closed_form_lr"):
        rates = active._get_closed_form_lr()
    elif isinstance(active, _ABSOLUTE):
        with warnings.catch_warnings(action="ignore"):  # It expects to be asked by `step`.
            rates = active.get_lr()
    else:
        return
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
    scheduler._last_lr = active._last_lr = list(rates)
