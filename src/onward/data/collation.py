"""Samples into collated data, and how large that is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from onward.data.batch import Lane, TooLarge
from onward.frameworks.batches import byte_size, is_stacked
from onward.frameworks.memory import is_out_of_memory


@dataclass(frozen=True)
class Collation:
    collate: Callable[[Any], Any]
    cost: Callable[[Any], float] | None
    batched: bool  # False where each sample passes through alone, as with `batch_size=None`

    def join(self, samples: Sequence[Any]) -> Any:
        try:
            if self.collate is data.default_collate and self.batched:
                return _default_collate(samples)
            return self.collate(samples if self.batched else samples[0])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return TooLarge

    def fill(self, lane: Lane, samples: Sequence[Any]) -> None:
        # Costs are taken first, because a collate function may take the samples apart.
        costs = self.costs(samples) if self.cost else None
        loose_bytes = byte_size(samples) if costs else 0
        lane.data = self.join(samples)
        if costs:
            stacked = is_stacked(lane.data, len(costs))
            padded = stacked and byte_size(lane.data) > loose_bytes
            lane.size = len(costs) * max(costs) if padded else sum(costs)
        else:  # The collated bytes include any padding, and take no work per sample.
            lane.size = max(byte_size(samples if lane.data is TooLarge else lane.data), 1)

    def costs(self, samples: Sequence[Any]) -> list[float]:
        return [float((self.cost or byte_size)(sample)) for sample in samples]

    def is_padded(self, lane: Lane, costs: Sequence[float]) -> bool:
        """Whether the lane's size is set by its largest sample, and not by the sum of all."""
        return lane.size > sum(costs) and (bool(self.cost) or is_stacked(lane.data, len(costs)))


def _default_collate(samples: Any) -> Any:
    """The result of torch's, but quicker for the usual sample: a tuple with tensors in it."""
    is_usual = type(samples[0]) is tuple and len(set(map(len, samples))) == 1
    is_unchanged = default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn
    # In a loader worker, torch's stacks straight into shared memory.
    if not (is_usual and is_unchanged) or data.get_worker_info():
        return data.default_collate(samples)
    return list(map(_collate_column, zip(*samples, strict=True)))


def _collate_column(column: Any) -> Any:
    return torch.stack(column) if type(column[0]) is torch.Tensor else data.default_collate(column)
