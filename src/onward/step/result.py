"""What a loss function returns, and how the results of a batch's pieces add up."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from onward.errors import UsageError
from onward.loop.metrics import LONGEST_LIST
from onward.protocol.status import WorkerStatus
from onward.tensors.readout import Readout, from_bytes, read_out, to_bytes
from onward.tensors.trees import concatenate, is_number, map_tensors

_LATE, _ARRIVING = ("loss", "metrics", "applied"), "_arriving"


class _Fields:
    """Has the instance's dictionary itself, which `Result` shows only once it is complete."""


@dataclass(frozen=True)
class Result(_Fields):
    """The outcome of `run.update` or `run.evaluate`.

    On a GPU, `loss`, `metrics` and `applied` may be on their way still. Reading one then waits.
    """

    loss: float  # NaN if there was nothing to average
    metrics: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None
    applied: bool = False  # whether the optimizer stepped
    count: float = 0.0  # how many terms the means are over

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        fields = super().__dict__
        if _ARRIVING in fields:
            values = dict(zip(_LATE, fields[_ARRIVING].get(), strict=True)) | fields
            fields.clear()
            fields.update({name: values[name] for name in self.__dataclass_fields__})
        return fields

    def __getattr__(self, name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"A Result has no attribute {name!r}")
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.loss, self.metrics, self.outputs, self.applied, self.count)


del Result.applied  # The default on the class would hide that the field is missing.


def late_result(
    values: Readout[tuple[float, dict[str, Any], bool]], outputs: Any, count: float
) -> Result:
    """Make a result that gets its loss, metrics and verdict when it is first asked for one."""
    result = object.__new__(Result)
    vars(result).update({_ARRIVING: values}, outputs=outputs, count=count)
    return result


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
        self.raw_terms: list[Term] = []
        self.pieces_outputs: list[Any] = []
        self.count = 0.0

    @classmethod
    def of(cls, by_rank: Iterable[list[Term]]) -> "Totals":
        totals = cls()
        totals.raw_terms = sorted(itertools.chain(*by_rank), key=lambda term: term.order)
        totals.count = sum(term.weight for term in totals.raw_terms)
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
            self.raw_terms.append(Term(order, weight, _detached(loss), metrics))
            self.count += weight

    def terms(self, status: WorkerStatus) -> list[Term]:
        """Return the terms as plain numbers, which can go to another rank. It waits once."""
        terms, tensors = take_out(self.raw_terms)
        if not tensors:
            return terms
        data, layout = to_bytes(tensors, tensors[0].device)
        return fill_in(terms, from_bytes(read_out(data, status).get(), layout))

    def loss(self) -> float:
        if len(self.raw_terms) == 1 and type(loss := self.raw_terms[0].loss) is float:
            return loss
        mean: float = _mean([(term.loss, term.weight) for term in self.raw_terms])
        return mean

    def metrics(self) -> dict[str, Any]:
        by_name: dict[str, list[tuple[Any, float]]] = {}
        for term in self.raw_terms:
            for name, value in term.metrics.items():
                by_name.setdefault(name, []).append((value, term.weight))
        return by_name and {name: _mean(values) for name, values in by_name.items()}

    def outputs(self) -> Any:
        """Join the pieces' outputs. A single piece's stay as they are."""
        parts = self.pieces_outputs
        return concatenate(parts) if len(parts) > 1 else parts[0] if parts else None


class _Gap(NamedTuple):
    """Stands in a term for a value that is on a device."""

    number: int


def take_out(terms: list[Term]) -> tuple[list[Term], list[torch.Tensor]]:
    """Return the terms in plain numbers, with a gap for each tensor on a device, and those."""
    tensors: list[torch.Tensor] = []

    def plain(value: Any) -> Any:
        if type(value) is not torch.Tensor or value.is_cpu or value.layout != torch.strided:
            return _number(value)
        tensors.append(value)
        return _Gap(len(tensors) - 1)

    return _mapped(plain, terms), tensors


def fill_in(terms: list[Term], tensors: list[torch.Tensor]) -> list[Term]:
    """Fill the gaps that `take_out` has left, from copies of its tensors on the host."""
    return _mapped(lambda v: _number(tensors[v.number]) if type(v) is _Gap else v, terms)


def _mapped(change: Callable[[Any], Any], terms: list[Term]) -> list[Term]:
    return [
        Term(order, weight, change(loss), {name: change(v) for name, v in metrics.items()})
        for order, weight, loss, metrics in terms
    ]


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
