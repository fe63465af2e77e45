"""Turns labels into classes, and a confusion matrix into accuracy and IoU."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from onward.errors import UsageError

IGNORED = -1
# Keeps the weight of a rare class below 50, as in Open3D-ML.
_SMOOTHING = 0.02


class Classes:
    """Numbers the classes: the labels from 0 up that are not ignored, in order."""

    def __init__(
        self,
        count: int,
        ignored: Sequence[int],
        point_counts: Sequence[float] | None,
        names: Mapping[int, str],
    ) -> None:
        kept = (label for label in itertools.count() if label not in ignored)
        self.labels = torch.tensor(list(itertools.islice(kept, count)))
        self.names = [str(names.get(label, label)) for label in self.labels.tolist()]
        self.weights = _weights(point_counts, count) if point_counts else torch.ones(count)
        self._ignored = torch.tensor(list(ignored), dtype=torch.long)

    def targets(self, labels: Tensor) -> Tensor:
        """Return each label's class, or IGNORED."""
        known, ignored = self.labels.to(labels.device), self._ignored.to(labels.device)
        is_class = torch.isin(labels, known)
        if len(strays := labels[~is_class & ~torch.isin(labels, ignored)]):
            raise UsageError(
                f"A point has the label {int(strays[0])}; expected one of {known.tolist()}. "
                "Raise num_classes, or add the label to ignored_label_inds."
            )
        return torch.where(is_class, torch.searchsorted(known, labels), IGNORED)

    def weight(self, targets: Tensor) -> Tensor:
        """Return how much these points count in the loss."""
        return self.weights.to(targets.device)[targets[targets != IGNORED]].sum()

    def confusion(self, targets: Tensor, predicted: Tensor) -> Tensor:
        """Count the points by true class (rows) and predicted class (columns)."""
        count, scored = len(self.names), targets != IGNORED
        cells = torch.bincount(targets[scored] * count + predicted[scored], minlength=count**2)
        return cells.view(count, count)

    def scores(self, confusion: Tensor) -> dict[str, float]:
        """Return accuracies and IoUs.

        A class that is neither present nor predicted has no IoU, and is left out of the mean.
        """
        confusion = torch.as_tensor(confusion)  # In a TensorFlow run it is an array.
        hits, present = confusion.diagonal(), confusion.sum(1)
        iou = hits / (present + confusion.sum(0) - hits)
        return {
            "accuracy": float(hits.sum() / present.sum()),
            "mean_accuracy": float((hits / present).nanmean()),
            "mean_iou": float(iou.nanmean()),
            **{f"iou/{name}": float(value) for name, value in zip(self.names, iou, strict=True)},
        }


def _weights(point_counts: Sequence[float], count: int) -> Tensor:
    are_counts = isinstance(point_counts, list | tuple) and all(
        isinstance(value, int | float) and value >= 0 for value in point_counts
    )
    if not are_counts or len(point_counts) != count or not sum(point_counts):
        raise UsageError(
            f"class_weights is {point_counts!r}; expected the number of points "
            f"in each of the {count} classes."
        )
    return 1 / (torch.tensor(point_counts) / sum(point_counts) + _SMOOTHING)
