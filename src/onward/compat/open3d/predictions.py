"""Saves the test split's predictions, one result for each scan."""

import io
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy
import torch
from torch import Tensor

from onward.compat.open3d.clouds import Clouds
from onward.compat.open3d.scores import IGNORED, Classes
from onward.runs import durable

Crop = tuple[int, Tensor, Tensor]  # a sample's number, its points in the scan, their scores


class Predictions:
    """Saves each scan's result through the data set's `save_test_result`, or as a `.npy`."""

    def __init__(self, dataset: Any, clouds: Clouds, classes: Classes, folder: Path) -> None:
        self._clouds, self._classes, self._folder = clouds, classes, folder
        self._save_test_result = getattr(dataset, "save_test_result", None)
        self.place = "by the data set" if self._save_test_result else f"in {folder}"

    def take(self, batch: Mapping[str, Any], scores: Tensor) -> list[Crop]:
        """Save whole scans at once, so that they do not pile up. Crops are returned."""
        lengths = batch["inputs"]["lengths"].tolist()
        parts = zip(batch["numbers"], scores.softmax(1).cpu().split(lengths), strict=True)
        if "index" not in batch:
            for number, part in parts:
                self._save(number, part)
            return []
        crops = zip(parts, batch["index"].cpu().split(lengths), strict=True)
        return [(number, at[at >= 0], part[at >= 0]) for (number, part), at in crops]

    def join(self, crops: list[Crop]) -> None:
        """Put the crops of each scan together. Where they overlap, their scores are averaged."""
        scans = defaultdict(list)
        for crop in crops:
            scans[self._clouds.attributes(crop[0])["name"]].append(crop)
        for scan in scans.values():
            numbers, points, parts = zip(*scan, strict=True)
            at, scores = (torch.cat(list(map(torch.as_tensor, x))) for x in (points, parts))
            votes = torch.bincount(at)
            total = scores.new_zeros(len(votes), scores.shape[1]).index_add_(0, at, scores)
            self._save(numbers[0], total / votes.clamp(min=1)[:, None])

    def _save(self, number: int, scores: Tensor) -> None:
        attributes = self._clouds.attributes(number)
        predicted, is_covered = scores.argmax(1), scores.any(1)
        if self._save_test_result:
            found = torch.where(is_covered, predicted, IGNORED).numpy()
            result = {"predict_labels": found, "predict_scores": scores.numpy()}
            self._save_test_result(result, attributes)
            return
        labels = torch.where(is_covered, self._classes.labels[predicted], IGNORED)
        content = io.BytesIO()
        numpy.save(content, labels.int().numpy())
        self._folder.mkdir(parents=True, exist_ok=True)
        name = quote(str(attributes["name"]), safe=" ")  # A name with a slash stays in the folder.
        durable.replace_file(self._folder / f"{name}.npy", content.getvalue())
