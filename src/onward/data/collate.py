"""Joining a lane's samples into the data that the script sees, and measuring its size.

Two common cases are done more quickly than by torch, with the same result: samples that are tuples
of tensors, and the rows of a `TensorDataset`.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils import data

from onward.data.batch import Lane, TooLarge
from onward.data.generators import HeldGenerators
from onward.tensors.memory import is_out_of_memory
from onward.tensors.torch_private import COLLATE_FUNCTIONS, collate_tensors
from onward.tensors.trees import byte_size, is_stacked


@dataclass(frozen=True)
class Collation:
    """A loader's collate function, and its cost function, which says how large a sample is."""

    collate: Callable[[Any], Any]
    cost: Callable[[Any], float] | None
    batched: bool  # False where each sample passes through alone, as with `batch_size=None`
    generators: HeldGenerators | None = None  # those of the script's own collate function
    # False in a run that was begun under format 1, which seeded only the numbered generators.
    seeds_named: bool = True

    @property
    def is_default(self) -> bool:
        """Whether it is torch's own, which copies every sample and never gives None."""
        return self.collate is data.default_collate and self.batched

    def begin_pass(self) -> None:
        if self.generators:
            self.generators.forget()

    def join(self, samples: Sequence[Any], seed: int = 0) -> Any:
        """Collate the samples, or return `TooLarge` if that runs out of memory.

        `seed` is for the generators that the collate function holds.
        """
        try:
            if self.is_default:
                return _default_collate(samples)
            held, argument = self.generators, samples if self.batched else samples[0]
            if held and held.searched_in != os.getpid():
                held.search()
            if held and held.found:
                with held.seeded(seed):
                    return self.collate(argument)
            return self.collate(argument)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return TooLarge

    def fill(self, lane: Lane, samples: Sequence[Any]) -> None:
        """Set the lane's data and size from its samples."""
        # Costs are taken first, because a collate function may take the samples apart.
        costs = self.costs(samples) if self.cost else None
        loose_bytes = byte_size(samples) if costs else 0
        lane.data = self.join(samples, lane.seed)
        if costs:
            stacked = is_stacked(lane.data, len(costs))
            padded = stacked and byte_size(lane.data) > loose_bytes
            lane.size = len(costs) * max(costs) if padded else sum(costs)
        else:  # The collated bytes include any padding, and take no work per sample.
            lane.size = max(byte_size(samples if lane.data is TooLarge else lane.data), 1)

    def costs(self, samples: Sequence[Any]) -> list[float]:
        """Return each sample's cost: by the loader's function, or else in bytes."""
        return [float((self.cost or byte_size)(sample)) for sample in samples]

    def is_padded(self, lane: Lane, costs: Sequence[float]) -> bool:
        """Tell whether the lane's size follows from its largest sample, and not from the sum."""
        return lane.size > sum(costs) and (bool(self.cost) or is_stacked(lane.data, len(costs)))


def _default_collate(samples: Any) -> Any:
    """Collate as torch does, but more quickly for the usual sample: a tuple with tensors."""
    is_usual = type(samples[0]) is tuple and len(set(map(len, samples))) == 1
    is_unchanged = COLLATE_FUNCTIONS.get(torch.Tensor) is collate_tensors
    # In a loader worker, torch's stacks straight into shared memory.
    if not (is_usual and is_unchanged) or data.get_worker_info():
        return data.default_collate(samples)
    return list(map(_collate_column, zip(*samples, strict=True)))


def _collate_column(column: Any) -> Any:
    return torch.stack(column) if type(column[0]) is torch.Tensor else data.default_collate(column)


def can_gather(dataset: Any, collation: Collation) -> bool:
    """Tell whether the data set is only tensors in memory, whose rows `gather` can take."""
    return (
        type(_inner(dataset)) is data.TensorDataset and collation.is_default and not collation.cost
    )


def _inner(dataset: Any) -> Any:
    return dataset.dataset if type(dataset) is data.Subset else dataset


def gather(dataset: Any, keys: list[Any]) -> list[torch.Tensor] | None:
    """Take the rows with one call a tensor. None means that they must be read one by one."""
    inner = _inner(dataset)
    for tensor in inner.tensors:
        if not (type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()):
            return None
    try:
        indices = numpy.array(keys if inner is dataset else [dataset.indices[key] for key in keys])
        rows = torch.from_numpy(indices)
        return [t.index_select(0, rows) for t in inner.tensors] if rows.dim() == 1 else None
    except (IndexError, RuntimeError, TypeError, ValueError):  # The usual way names the fault.
        return None
