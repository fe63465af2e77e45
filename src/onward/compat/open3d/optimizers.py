"""Builds the optimizer and the scheduler that a pipeline's section describes."""

from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from onward.config.components import build
from onward.config.tree import Config
from onward.errors import UsageError


def make_optimizer(model: torch.nn.Module, cfg: Config) -> tuple[Optimizer, Any]:
    """Return the optimizer and the scheduler. A model with `get_optimizer` chooses its own."""
    if callable(own := getattr(model, "get_optimizer", None)):
        made = own(cfg)
        return (made, None) if isinstance(made, Optimizer) else (made[0], made[1])
    try:
        return _from_config(model, cfg)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The optimizer or its scheduler cannot be built: {error}. Mend the pipeline's section."
        ) from None


def _from_config(model: torch.nn.Module, cfg: Config) -> tuple[Optimizer, Any]:
    section = cfg.optimizer or {}
    if not isinstance(section, dict):
        raise UsageError(f"pipeline.optimizer is {section!r}; expected keys, such as {{lr: 0.01}}.")
    if not section.keys() & {"name", "type"}:
        rate = {"lr": cfg.learning_rate} if cfg.learning_rate else {}
        section = {"name": "SGD" if "momentum" in section else "Adam", **rate, **section}
    optimizer = build(section, "optimizer", args=[model.parameters()], modules=[torch.optim])
    if cfg.scheduler:
        return optimizer, build(
            cfg.scheduler, "scheduler", args=[optimizer], modules=[lr_scheduler]
        )
    gamma = cfg.scheduler_gamma
    return optimizer, lr_scheduler.ExponentialLR(optimizer, gamma) if gamma else None
