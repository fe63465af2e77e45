"""Tests a model of Open3D-ML's kind, which thins out each scan and sees only a crop at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset

from onward.compat.open3d.clouds import Cloud, Clouds
from onward.errors import UsageError
from onward.tensors.trees import to_device


class Sweeps(Dataset[Cloud]):
    """Serves whole scans as samples, and scores each crop by crop until it is covered."""

    def __init__(self, clouds: Clouds, model: Any, device: torch.device) -> None:
        self._clouds, self._model, self._device = clouds, model, device

    def __len__(self) -> int:
        return len(self._clouds)

    def __getitem__(self, number: int) -> Cloud:
        scan = self._clouds.preprocessed(number)
        # `proj_inds` has, for each point of the original scan, the kept point that stands for it.
        original = self._clouds.read(number) if "proj_inds" in scan else scan
        sample = {key: original[key] for key in ("point", "label") if original.get(key) is not None}
        return {**sample, "number": number, "scan": scan}

    def collate(self, samples: Sequence[Cloud]) -> dict[str, Any]:
        (sample,) = samples
        rest = {key: value for key, value in sample.items() if key != "scan"}
        return {**self._clouds.collate([rest]), "scan": sample["scan"]}

    def logits(
        self, logits_of: Callable[[Mapping[str, Any]], Tensor], batch: Mapping[str, Any]
    ) -> Tensor:
        """Return a row for each point of the original scan, averaged where crops overlap."""
        scan, (number,) = batch["scan"], batch["numbers"]
        votes = torch.zeros(len(scan["point"]), dtype=torch.long, device=self._device)
        total = None
        while len(unseen := (votes == 0).nonzero()):
            centre = int(unseen[torch.randint(len(unseen), ())])
            self._model.trans_point_sampler = functools.partial(_around, centre)
            crop = self._clouds.collate([self._clouds.transformed(dict(scan), number)])
            crop = to_device(crop, self._device)
            logits = logits_of(crop)
            if "index" not in crop:  # The model takes the scan whole.
                return _projected(logits, scan)
            at, chances = crop["index"], logits.softmax(1)
            total = chances.new_zeros(len(votes), chances.shape[1]) if total is None else total
            total.index_add_(0, at, chances)
            votes += torch.bincount(at, minlength=len(votes))
            if not votes[centre]:
                raise UsageError(
                    "The model's transform leaves out the point that trans_point_sampler was "
                    "set to, so the scan cannot be covered. Return the sampler's points."
                )
        assert total is not None
        return _projected((total / votes[:, None]).clamp(min=1e-30).log(), scan)


def _around(centre: int, pc: Any, num_points: int, **_: Any) -> tuple[Any, Any, Any]:
    """Return a crop, its indices in the scan and its centre, as Open3D-ML's samplers do."""
    distances = numpy.square(pc - pc[centre]).sum(axis=1)
    distances[centre] = -1  # It may share its place with more points than a crop holds.
    nearest = numpy.argpartition(distances, min(num_points, len(pc)) - 1)[:num_points]
    # A small scan is filled up with repeats. The order is random, as models thin crops by it.
    places = numpy.random.permutation(numpy.resize(nearest, num_points))
    return pc[places], places, pc[centre][None]


def _projected(logits: Tensor, scan: Cloud) -> Tensor:
    if "proj_inds" not in scan:
        return logits
    return logits[torch.as_tensor(scan["proj_inds"]).long().reshape(-1)]
