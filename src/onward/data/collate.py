"""Batches made of samples that cannot be fetched again, and so are kept for splitting."""

import contextlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy
import torch
from torch.utils import data

from onward.data.batch import Batch, Lane, PassSpec, TooLarge, cut_into_lanes
from onward.errors import OnwardError
from onward.tensors.memory import is_out_of_memory
from onward.tensors.seeds import HOST
from onward.tensors.torch_private import COLLATE_FUNCTIONS, collate_tensors
from onward.tensors.trees import byte_size, is_stacked

# Samples into collated data, and how large that is.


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
    is_unchanged = COLLATE_FUNCTIONS.get(torch.Tensor) is collate_tensors
    # In a loader worker, torch's stacks straight into shared memory.
    if not (is_usual and is_unchanged) or data.get_worker_info():
        return data.default_collate(samples)
    return list(map(_collate_column, zip(*samples, strict=True)))


def _collate_column(column: Any) -> Any:
    return torch.stack(column) if type(column[0]) is torch.Tensor else data.default_collate(column)


# A data set that is only tensors in memory: its batch is one gather, not a loop and a stack.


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


# Batches made of samples that cannot be fetched again, and so are kept for splitting.

# Samples that are read before their lanes are known are read this far from a lane's seed.
READ_SEED = 0x1000_0000
KNOWN_UNREADABLE = "unreadable before"


class Kept:
    """A batch's samples by their place, safe from a collate function that takes them apart."""

    def __init__(self, samples: Mapping[int, Any] | bytes | None) -> None:
        self._samples = samples

    def at(self, places: Sequence[int]) -> list[Any]:
        if self._samples is None:
            raise OnwardError(
                "A batch must be split, but its samples cannot be pickled, so they have not left "
                "the loader worker. Use num_workers=0, or a smaller batch_size."
            )
        if isinstance(self._samples, bytes):
            samples = pickle.loads(self._samples)
            return [samples[place] for place in places]
        return [_with_new_containers(self._samples[place]) for place in places]

    def pack(self) -> Self:
        """Turn the samples into bytes where possible, so that no view keeps its shard alive."""
        if isinstance(self._samples, Mapping):
            with contextlib.suppress(Exception), io.BytesIO() as file:
                _ByValue(file, pickle.HIGHEST_PROTOCOL).dump(self._samples)
                self._samples = file.getvalue()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Torch would send each sample's tensors through a shared file of their own.
        packed = self.pack()._samples
        return Kept, (packed if isinstance(packed, bytes) else None,)


@dataclass(slots=True, kw_only=True)
class KeptLane(Lane):
    kept: Kept

    def samples(self) -> list[Any]:
        HOST.seed(self.seed)
        return self.kept.at(self.places)


def assemble(
    number: int,
    keys: Sequence[Any],
    kept: Kept,
    failures: Mapping[int, str],
    pass_spec: PassSpec,
    collation: Collation,
) -> Batch:
    """Collate this process's lanes. `failures` gives the cause for each place with no sample."""
    batch = Batch(number, len(keys))
    for index, span in enumerate(cut_into_lanes(len(keys), len(pass_spec.sample_seeds))):
        if index not in pass_spec.own_lanes:
            continue
        batch.unreadable += [(p, keys[p], failures[p]) for p in sorted(failures) if p in span]
        if places := [place for place in span if place not in failures]:
            seed = pass_spec.sample_seeds[index] + number
            lane = KeptLane(index, seed, [keys[place] for place in places], places, kept=kept)
            collation.fill(lane, lane.samples())
            batch.lanes.append(lane)
    return batch


def _with_new_containers(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _with_new_containers(item) for key, item in value.items()}
    if kind is list and value and type(value[0]) in (int, float) and len(value) > 16:
        return value.copy()  # Tokens, most likely, which are too many to look at one by one.
    return kind(map(_with_new_containers, value)) if kind in (list, tuple) else value


class _ByValue(pickle.Pickler):
    """Pickles a view's own elements. Torch would pickle all the storage behind it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy().copy(),)
        except (TypeError, RuntimeError):  # a type that NumPy lacks
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
