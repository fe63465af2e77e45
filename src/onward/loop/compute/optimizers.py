"""The optimizers of one `run.update`: their name, their weights and their learning rates."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from onward.errors import UsageError
from onward.frameworks.gradients import parameters_of
from onward.frameworks.state.tracked import Tracked


@dataclass(frozen=True)
class Optimizers:
    members: Sequence[Optimizer]
    names: Sequence[str | None]  # as they are tracked
    name: str
    others: Sequence[Optimizer]  # those that the script has besides

    @classmethod
    def of(cls, members: Sequence[Optimizer], tracked: Tracked) -> "Optimizers":
        for member in members:
            _check(member)
        followed = tracked.hand_written.optimizers
        known = {**followed, **tracked.objects}.items()
        names = [next((name for name, value in known if value is m), None) for m in members]
        others = [other for other in followed.values() if other not in members]
        return cls(members, names, "+".join(name or "optimizer" for name in names), others)

    def parameters(self) -> list[torch.Tensor]:
        found = []
        for member in self.members:
            found += parameters_of(member)
        return found

    def bystanders(self) -> list[torch.Tensor]:
        """Other optimizers' weights with no gradient yet. This loss may give them one too."""
        return [p for other in self.others for p in parameters_of(other) if p.grad is None]

    def prefix(self, loader: str) -> str:
        """For the names of metrics."""
        return f"{loader}/{self.names[0] or 'optimizer'}" if self.others else loader

    def rates(self, prefix: str) -> dict[str, Any]:
        rates, number = {}, 0
        for member in self.members:
            for group in member.param_groups:
                if "lr" in group:
                    rates[f"{prefix}/lr_{number}" if number else f"{prefix}/lr"] = group["lr"]
                number += 1
        return rates


def _check(optimizer: Any) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(
            f"run.update was given a {type(optimizer).__name__} first; expected "
            "run.update(optimizer, loss_fn, batch), or a list of optimizers in that place."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{type(optimizer).__name__} evaluates the loss by itself, which run.update cannot "
            "guard. Write optimizer.step(closure) by hand: that resumes exactly too."
        )
