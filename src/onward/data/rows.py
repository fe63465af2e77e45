"""A data set that is only tensors in memory: its batch is one gather, not a loop and a stack."""

from typing import Any

import numpy
import torch
from torch.utils import data

from onward.data.collation import Collation


def can_gather(dataset: Any, collation: Collation) -> bool:
    is_usual = collation.collate is data.default_collate and collation.batched
    return type(_inner(dataset)) is data.TensorDataset and is_usual and not collation.cost


def _inner(dataset: Any) -> Any:
    return dataset.dataset if type(dataset) is data.Subset else dataset


def gather(dataset: Any, keys: list[Any]) -> list[torch.Tensor] | None:
    """Just what the usual way would collate, or None where that has to be taken."""
    inner = _inner(dataset)
    if not all(type(t) is torch.Tensor and t.is_cpu and t.is_contiguous() for t in inner.tensors):
        return None
    try:
        indices = numpy.array(keys if inner is dataset else [dataset.indices[key] for key in keys])
        rows = torch.from_numpy(indices)
        return [t.index_select(0, rows) for t in inner.tensors] if rows.dim() == 1 else None
    except (IndexError, RuntimeError, TypeError, ValueError):  # The usual way names the fault.
        return None
