"""What a loss function returns, and how the results of a batch's pieces add up."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from onward.errors import UsageError
from onward.loop.metrics import LONGEST_LIST
from onward.tensors.trees import concatenate, is_number, map_tensors


@dataclass(frozen=True)
class Result:
    """The outcome of `run.update` or `run.evaluate`."""

    loss: float  # NaN if there was nothing to average
    metrics: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None
    applied: bool = False  # whether the optimizer stepped
    count: float = 0.0  # how many terms the means are over


def unpack(returned: Any) -> tuple[Any, Mapping[str, Any], Any]:
    """Fill up `loss` or `(loss, metrics)` to `(loss, metrics, outputs)`, and check it."""
    if type(returned) is torch.Tensor and not returned.ndim:
        return returned, {}, None
    parts = returned if isinstance(returned, tuple) else (returned,)
    loss, metrics, outputs = (*parts, None, None, None)[:3]
    if len(parts) > 3 or not is_number(loss) or not isinstance(metrics, Mapping | None):
        found = ", ".join(f"{type(p).__name__}{list(getattr(p, 'shape', '')) or ''}" for p in parts)
        raise UsageError(
            f"The loss function returned ({found}); expected a loss of one number, "
            "(loss, metrics) or (loss, metrics, outputs), where metrics is a dict."
        )
    return loss, metrics or {}, outputs


class Term(NamedTuple):
    """One piece's share of a result."""

    order: tuple[int, ...]  # Adding up in this order makes the sums the same on any process count.
    weight: float
    loss: Any
    metrics: Mapping[str, Any]


class Totals:
    """Weighted means. Tensors stay on their device until asked for, so that nothing waits."""

    def __init__(self) -> None:
        self._terms: list[Term] = []
        self.pieces_outputs: list[Any] = []
        self.count = 0.0

    @classmethod
    def of(cls, by_rank: Iterable[list[Term]]) -> "Totals":
        totals = cls()
        totals._terms = sorted(itertools.chain(*by_rank), key=lambda term: term.order)
        totals.count = sum(term.weight for term in totals._terms)
        return totals

    def add(
        self,
        order: tuple[int, ...],
        weight: float,
        loss: Any,
        metrics: Mapping[str, Any],
        outputs: Any,
    ) -> None:
        if outputs is not None:
            self.pieces_outputs.append(map_tensors(torch.Tensor.detach, outputs))
        if weight:  # A mean over no terms is NaN, and counts for nothing.
            metrics = metrics and {name: _detached(value) for name, value in metrics.items()}
            self._terms.append(Term(order, weight, _detached(loss), metrics))
            self.count += weight

    def terms(self) -> list[Term]:
        """Return the terms as plain numbers, which can go to another rank."""
        return [
            Term(order, weight, _number(loss), {name: _number(v) for name, v in metrics.items()})
            for order, weight, loss, metrics in self._terms
        ]

    def loss(self) -> float:
        mean: float = _mean([(term.loss, term.weight) for term in self._terms])
        return mean

    def metrics(self) -> dict[str, Any]:
        by_name: dict[str, list[tuple[Any, float]]] = {}
        for term in self._terms:
            for name, value in term.metrics.items():
                by_name.setdefault(name, []).append((value, term.weight))
        return by_name and {name: _mean(values) for name, values in by_name.items()}

    def outputs(self) -> Any:
        """Join the pieces' outputs. A single piece's stay as they are."""
        parts = self.pieces_outputs
        return concatenate(parts) if len(parts) > 1 else parts[0] if parts else None


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _mean(values: list[tuple[Any, float]]) -> Any:
    if len(values) == 1:
        return _number(values[0][0])
    total = sum(weight for _, weight in values)
    try:
        return sum(_number(value) * weight for value, weight in values) / (total or math.nan)
    except RuntimeError:
        raise UsageError(
            "A metric has another shape in each batch, so it cannot be averaged. "
            "Return values for each sample third, as outputs."
        ) from None


def _number(value: Any) -> Any:
    """Return a float, or for a metric of several numbers a tensor on the CPU."""
    if type(value) is torch.Tensor and not value.ndim:
        return float(value.item())
    if is_number(value):
        return float(value.item() if hasattr(value, "item") else value)
    try:
        return torch.as_tensor(value).cpu().double()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"A metric is a {type(value).__name__}; expected numbers, which can be averaged. "
            "Return anything else third, as outputs."
        ) from None


def as_logged(prefix: str, result: Result) -> dict[str, Any]:
    logged = {f"{prefix}/loss": result.loss}
    for name, value in result.metrics.items():
        if type(value) is float or (value.dim() == 1 and len(value) <= LONGEST_LIST):
            logged[f"{prefix}/{name}"] = value
    return logged
