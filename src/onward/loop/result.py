"""What a loss function returns, and how the results of a batch's pieces add up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from onward.errors import UsageError
from onward.frameworks.batches import concatenate, is_number, map_tensors
from onward.loop.logbook import LONGEST_LIST


@dataclass(frozen=True)
class Result:
    """The outcome of `run.update` or `run.evaluate`."""

    loss: float  # NaN if there was nothing to average
    metrics: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None
    applied: bool = False  # whether the optimizer stepped
    count: float = 0.0  # how many terms the means are over


def unpack(returned: Any) -> tuple[Any, Mapping[str, Any], Any]:
    """Loss, metrics and outputs from `loss`, `(loss, metrics)` or `(loss, metrics, outputs)`."""
    parts = returned if isinstance(returned, tuple) else (returned,)
    loss, metrics, outputs = (*parts, None, None, None)[:3]
    if len(parts) > 3 or not is_number(loss) or not isinstance(metrics, Mapping | None):
        found = ", ".join(f"{type(p).__name__}{list(getattr(p, 'shape', '')) or ''}" for p in parts)
        raise UsageError(
            f"The loss function returned ({found}); expected a loss of one number, "
            "(loss, metrics) or (loss, metrics, outputs), where metrics is a dict."
        )
    return loss, metrics or {}, outputs


class Totals:
    """Weighted means. Tensors stay on their device until the end, so that nothing waits for it."""

    def __init__(self) -> None:
        self._losses: list[tuple[Any, float]] = []
        self._metrics: dict[str, list[tuple[Any, float]]] = {}
        self._outputs: list[Any] = []

    def add(self, weight: float, loss: Any, metrics: Mapping[str, Any], outputs: Any) -> None:
        if outputs is not None:
            self._outputs.append(map_tensors(torch.Tensor.detach, outputs))
        if weight:  # A mean over no terms is NaN, and counts for nothing.
            self._losses.append((_detached(loss), weight))
            for name, value in metrics.items():
                self._metrics.setdefault(name, []).append((_detached(value), weight))

    def absorb(self, other: "Totals") -> None:
        """Take in one batch of a long pass, moving it off the device."""
        if other._losses:
            self._losses.append(_mean(other._losses))
        for name, terms in other._metrics.items():
            self._metrics.setdefault(name, []).append(_mean(terms))
        self._outputs += [map_tensors(torch.Tensor.cpu, outputs) for outputs in other._outputs]

    @property
    def is_empty(self) -> bool:
        return not self._losses

    def loss(self) -> float:
        return _mean(self._losses)[0] if self._losses else float("nan")

    def count(self) -> float:
        return sum(weight for _, weight in self._losses)

    def metrics(self) -> dict[str, Any]:
        return {name: _mean(terms)[0] for name, terms in self._metrics.items()}

    def outputs(self, whole: bool) -> Any:
        """With `whole`, the only piece's outputs are returned as they are."""
        if not self._outputs:
            return None
        return self._outputs[0] if whole and len(self._outputs) == 1 else concatenate(self._outputs)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _mean(terms: list[tuple[Any, float]]) -> tuple[Any, float]:
    if len(terms) == 1:
        return _number(terms[0][0]), terms[0][1]
    total = sum(weight for _, weight in terms)
    return sum(_number(value) * weight for value, weight in terms) / total, total


def _number(value: Any) -> Any:
    """A float, or for a metric of several numbers a tensor on the CPU."""
    if is_number(value):
        return float(value.item() if hasattr(value, "item") else value)
    try:
        return torch.as_tensor(value).cpu().double()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"A metric is a {type(value).__name__}; expected numbers, which can be averaged. "
            "Return anything else third, as outputs."
        ) from None


def as_logged(prefix: str, loss: float, metrics: Mapping[str, Any]) -> dict[str, Any]:
    logged = {f"{prefix}/loss": loss}
    for name, value in metrics.items():
        if type(value) is float or (value.dim() == 1 and len(value) <= LONGEST_LIST):
            logged[f"{prefix}/{name}"] = value
    return logged
