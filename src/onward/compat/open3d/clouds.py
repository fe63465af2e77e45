"""Serves one split of a point cloud data set as samples and batches."""

import io
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset, default_collate, get_worker_info

from onward.compat.open3d.cache import store, unpickled
from onward.compat.open3d.reading import CheckedReader
from onward.errors import UsageError

Cloud = dict[str, Any]

_RENAMED = {"labels": "label", "point_inds": "index"}  # as Open3D-ML's RandLANet has them
_LISTED = {"p_list": "point", "l_list": "label", "f_list": "feat"}  # KPFCNN's, crop by crop


class Clouds(Dataset[Cloud]):
    """Reads a split, and passes it through the model's `preprocess` and `transform`.

    A sample is a dict with one row per point under `point`, and perhaps `label` and others.
    """

    def __init__(
        self, split: Any, name: str, model: Any, *, stacks: bool, cache: Path | None
    ) -> None:
        self._split, self._name, self._stacks, self._cache = split, name, stacks, cache
        self._preprocess = getattr(model, "preprocess", None)
        self._transform = getattr(model, "transform", None)
        self._reader = CheckedReader(name, len(split))

    def __len__(self) -> int:
        return len(self._split)

    def attributes(self, number: int) -> dict[str, Any]:
        own = self._split.get_attr(number) if hasattr(self._split, "get_attr") else {}
        return {"idx": number, "name": f"{number:06d}", "split": self._name, **own}

    def __getitem__(self, number: int) -> Cloud:
        return self._reader.read(self._sample, number)

    def _sample(self, number: int) -> Cloud:
        if worker := get_worker_info():
            # Open3D-ML's models seed themselves with seed + id, which must follow from the batch.
            seed = torch.initial_seed() + ((number + 1) << 32)
            object.__setattr__(worker, "seed", seed - worker.id)
        return self.transformed(self.preprocessed(number), number)

    def read(self, number: int) -> Any:
        return (getattr(self._split, "get_data", None) or self._split.__getitem__)(number)

    def transformed(self, cloud: Any, number: int) -> Cloud:
        """Apply the model's `transform`, and check the sample that comes of it."""
        if self._transform:
            cloud = self._transform(cloud, self.attributes(number))
        if not isinstance(cloud, Mapping):
            raise self._misshapen("is no dict")
        given = {key: value for key, value in cloud.items() if value is not None}
        for theirs, ours in _RENAMED.items():
            if theirs in given and ours not in given:
                given[ours] = given.pop(theirs)
        if not given.keys() & {"point", "label", "index"}:
            for theirs in given.keys() & _LISTED.keys():
                given[_LISTED[theirs]] = numpy.concatenate(given.pop(theirs))
        if not given.keys() & {"point", "label", "index"}:
            raise self._misshapen(f"has {', '.join(given) or 'nothing'}")
        for key in given.keys() & {"label", "index"}:
            points = given.get("point", given[key])
            # Stacked clouds may have a column for each point, as convolutions take them.
            if len(given[key]) not in (numpy.shape(points) if self._stacks else [len(points)]):
                raise UsageError(
                    f"A {self._name} sample has {len(points)} points and "
                    f"{len(given[key])} values of {key}; expected one for each point."
                )
        return {**given, "number": number}

    def _misshapen(self, found: str) -> UsageError:
        return UsageError(f"A {self._name} sample {found}; expected the keys point and label.")

    def preprocessed(self, number: int) -> Any:
        """Return a cloud after the model's `preprocess`, from the cache if there is one."""
        path = self._cache and self._cache / f"{self._name}-{number:06d}.npz"
        if path and path.exists():
            with numpy.load(path) as arrays:
                return dict(arrays)
        if path and path.with_suffix(".pkl").exists():
            return unpickled(path.with_suffix(".pkl"))
        if not self._preprocess:
            return self.read(number)
        cloud = self._preprocess(self.read(number), self.attributes(number))
        if not path:
            return cloud
        if (arrays := _as_arrays(cloud)) is None:
            store(path.with_suffix(".pkl"), pickle.dumps(cloud))
            return unpickled(path.with_suffix(".pkl"))
        content = io.BytesIO()
        numpy.savez(content, **arrays)
        store(path, content.getvalue())
        return arrays

    def collate(self, clouds: Sequence[Cloud]) -> dict[str, Any]:
        """Make a batch of the model's `inputs` and, beside them, what only the pipeline sees."""
        lengths = torch.tensor([point_count(cloud) for cloud in clouds])
        keys = [key for key in clouds[0] if key not in ("label", "index", "number")]
        join = _stacked if self._stacks else _end_to_end
        inputs = {key: _single(join([cloud[key] for cloud in clouds])) for key in keys}
        inputs |= {"lengths": lengths, "batch": torch.repeat_interleave(lengths)}
        batch = {"inputs": inputs, "numbers": [cloud["number"] for cloud in clouds]}
        for key in ("label", "index"):
            if all(key in cloud for cloud in clouds):
                batch[key] = _end_to_end([cloud[key] for cloud in clouds]).reshape(-1).long()
        return batch


def _as_arrays(cloud: Cloud) -> dict[str, Any] | None:
    """Return the cloud as plain arrays, or None if it holds more, such as a search tree."""
    try:
        arrays = {key: numpy.asarray(value) for key, value in cloud.items() if value is not None}
    except ValueError:  # a list of arrays of several sizes
        return None
    return None if any(array.dtype.hasobject for array in arrays.values()) else arrays


def point_count(cloud: Cloud) -> int:
    return len(next(cloud[key] for key in ("label", "index", "point") if key in cloud))


def _end_to_end(values: list[Any]) -> Any:
    if getattr(values[0], "ndim", 0):
        return torch.cat([torch.as_tensor(value) for value in values])
    return values


def _stacked(values: list[Any]) -> Any:
    if len({getattr(value, "shape", None) for value in values}) > 1:
        raise UsageError(
            "DefaultBatcher stacks clouds of one size, but these differ. Use ConcatBatcher."
        )
    return default_collate(values)


def _single(value: Any) -> Any:
    """Convert to single precision: NumPy computes in double, and networks do not."""
    return value.float() if getattr(value, "dtype", None) is torch.float64 else value
