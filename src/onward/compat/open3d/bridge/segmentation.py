"""Bridges Open3D-ML's `SemanticSegmentation`."""

import inspect
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from onward.compat.open3d.bridge import library
from onward.compat.open3d.bridge.pipeline import Bridge, ScoringActor, shuffled
from onward.compat.open3d.bridge.samples import (
    Cloud,
    CoveringSamples,
    Samples,
    Split,
    cropping_with,
    torch_dataloader,
)
from onward.compat.open3d.reading import CheckedReader
from onward.compat.open3d.scores import Classes
from onward.compat.open3d.training import report_scores
from onward.errors import UsageError, announce
from onward.loop.loader import Loader
from onward.tensors.modules import unwrap
from onward.tensors.trees import to_device
from onward.trainer.statistics import Average
from onward.worker.run import Run, core_of


class SegmentationBridge(Bridge):
    """Trains and validates on crops, and tests on whole scans, with Open3D-ML's samplers."""

    def __init__(self, run: Run, pipeline: Any) -> None:
        super().__init__(run, pipeline, num_workers=2, pin_memory=True)
        cfg = self.cfg
        # On the CPU, where loader workers can collate. Onward moves the batches.
        if (batcher := pipeline.get_batcher(torch.device("cpu"))) is None:
            raise UsageError(
                f"model.batcher is {self.model.cfg.batcher!r}; expected ConcatBatcher or "
                "DefaultBatcher. A model for detection needs the pipeline ObjectDetection."
            )
        self._collate = batcher.collate_fn
        if not cfg.num_classes:
            raise UsageError("SemanticSegmentation needs model.num_classes. Add it to the config.")
        ignored, names = cfg.ignored_label_inds or [], self.dataset.get_label_to_names()
        self._classes = Classes(cfg.num_classes, ignored, cfg.class_weights, names)

    def actor(self) -> "_Segmenter":
        losses = library.module("torch.modules.losses")
        criteria = losses.SemSegLoss(self.pipeline, self.model, self.dataset, self.run.device)
        return _Segmenter(self.run.prepare(self.model), criteria, self._classes)

    def optimizers(self) -> tuple[Any, Any]:
        optimizer, scheduler = self.model.get_optimizer(self.pipeline.cfg)
        return optimizer, scheduler

    def split_loader(self, source: Any, name: str, samples: int | None) -> Loader:
        sampler, samplers = source.sampler, library.module("datasets.samplers")
        if isinstance(sampler, samplers.SemSegSpatiallyRegularSampler):
            return self._covering_loader(source, name, samples)
        # The user's own sampler counts the clouds in the data set's order.
        is_random = type(sampler) is samplers.SemSegRandomSampler
        split, order = self.split(source, sort=is_random), None
        if not is_random:
            sampler.initialize_with_dataloader(torch_dataloader(split, self.model, samples))
            order = library.module("torch.dataloaders").get_sampler(sampler)
        elif name == "train":
            order, samples = shuffled(split, samples), None
        return self.loader(
            Samples(split, self.model, sampler, samples), name, self._collate, sampler=order
        )

    def _covering_loader(self, source: Any, name: str, samples: int | None) -> Loader:
        if self.run.world_size > 1:
            raise UsageError(
                "SemSegSpatiallyRegularSampler draws each crop by those before it, so it works in "
                "one process only. Give one id, or --dataset.sampler.name SemSegRandomSampler."
            )
        core, split, training = core_of(self.run), self.split(source), name == "train"
        crops = CoveringSamples(core, split, self.model, source.sampler, samples, training)
        if training:
            self.run.track(sampler=crops)
        return self.loader(crops, name, self._collate, num_workers=0)

    def run_test(self) -> dict[str, float]:
        actor, scans = self.actor(), _Scans(self.split(self.source("test")))
        loader = self.loader(
            scans, "test", operator.itemgetter(0), batch_size=1, num_workers=0, pin_memory=False
        )
        result = self.run.evaluate(lambda scan: self._test(actor, scan), loader)
        scores = actor.scores(torch.stack(result.outputs).sum(0)) if result.outputs else {}
        report_scores(self.run, loader.name, scores)
        if self.run.rank == 0:
            announce("predictions saved by the data set")
        return scores

    def _test(self, actor: "_Segmenter", scan: "_Scan") -> tuple[float, None, list[Tensor]]:
        """Save a scan's predictions. The outputs are its confusion matrix, if it has labels."""
        chances, labels = self._sweep(actor.net, scan), scan.labels
        if (nearest := scan.cloud.get("proj_inds")) is not None:
            chances = chances[nearest]
        elif labels is not None and len(labels) != len(chances):  # The model has drawn a subset.
            labels = scan.cloud["label"]
        found = []
        if labels is not None and (labels > 0).any():  # Data sets give zeros if they have none.
            found.append(actor.confusion_of_scan(chances, labels))
        predicted = {"predict_labels": chances.argmax(1), "predict_scores": chances}
        self.dataset.save_test_result(predicted, scan.attributes)
        return math.nan, None, found

    def _sweep(self, net: nn.Module, scan: "_Scan") -> Any:
        """Blend the chances of one crop after another, until the sampler finds the scan covered.

        Not in batches: KPFCNN's drop the crops beyond `batch_limit`, which count as covered.
        """
        model, loader = self.model, torch_dataloader(scan, self.model)
        sampler = library.module("datasets.samplers").SemSegSpatiallyRegularSampler(scan)
        sampler.initialize_with_dataloader(loader)
        chances = numpy.zeros((len(scan.cloud["point"]), self.cfg.num_classes), numpy.float16)
        # SparseConvUnet's still takes and returns the labels too.
        takes_labels = "test_labels" in inspect.signature(model.update_probs).parameters
        with cropping_with(model, sampler.get_point_sampler()):
            for number in sampler.get_cloud_sampler():
                batch = to_device(self._collate([loader[number]]), self.run.device)
                results = net(batch["data"]).float()
                if takes_labels:
                    chances, _ = model.update_probs(batch, results, chances, None)
                else:
                    chances = model.update_probs(batch, results, chances)
                core_of(self.run).show()  # A large scan takes long, and is no hang.
        return chances


@dataclass(frozen=True)
class _Scan:
    """Holds a preprocessed test scan. To Open3D-ML's sampler it is a split of this one cloud."""

    cloud: Cloud
    labels: Any  # of the original points, if it has any
    attributes: dict[str, Any]
    split: str = "test"

    def __len__(self) -> int:
        return 1

    def get_attr(self, number: int) -> dict[str, Any]:
        return self.attributes

    def get_data(self, number: int) -> Cloud:
        """Return a copy, since a `transform` writes into what it is given."""
        return {
            key: value.copy() if isinstance(value, numpy.ndarray) else value
            for key, value in self.cloud.items()
        }


class _Scans(Dataset[_Scan]):
    def __init__(self, split: Split) -> None:
        self._split, self._reader = split, CheckedReader(split.split, len(split))

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, number: int) -> _Scan:
        return self._reader.read(self._read, number)

    def _read(self, number: int) -> _Scan:
        split = self._split
        labels = split.original(number).get("label")
        return _Scan(split.get_data(number), labels, split.get_attr(number))


class _Segmenter(ScoringActor):
    """Computes the model's own loss, and scores with Open3D-ML's `SemSegMetric`."""

    def __init__(self, net: nn.Module, criteria: Any, classes: Classes) -> None:
        super().__init__(net, criteria)
        self._classes = classes
        self._metric = library.module("torch.modules.metrics").SemSegMetric

    def __call__(self, batch: Mapping[str, Any], /) -> tuple[Tensor, dict[str, Tensor]]:
        model: Any = unwrap(self.net)
        results = self.net(batch["data"])
        loss, labels, scores = model.get_loss(self.objective, results, batch, model.device)
        # Metrics are averaged with the weights of `count`. This undoes them.
        return loss, {"confusion": self._confusion(scores, labels) / (self.count(batch) or 1)}

    def count(self, batch: Mapping[str, Any]) -> float:
        data = batch["data"]
        fields = data if isinstance(data, Mapping) else vars(data)
        if (labels := fields.get("labels", fields.get("label"))) is None:
            return 1.0
        labels = torch.cat(labels) if isinstance(labels, list) else labels
        return float(self._classes.weight(self._classes.targets(labels.reshape(-1).long())))

    def take_training_scores(self, averages: dict[str, Average]) -> dict[str, float]:
        confusion = averages.pop("confusion", None)
        return self.scores(confusion.sum) if confusion else {}

    def validate(self, run: Run, loader: Loader) -> dict[str, float]:
        result = run.evaluate(self, loader, count=self.count)
        if not result.count:
            return {}
        return {"loss": result.loss, **self.scores(result.metrics["confusion"] * result.count)}

    def confusion_of_scan(self, chances: Any, labels: Any) -> Tensor:
        model: Any = unwrap(self.net)
        scored = library.module("torch.modules.losses").filter_valid_label(
            *(torch.tensor(chances), torch.tensor(labels)),
            *(model.cfg.num_classes, model.cfg.ignored_label_inds, "cpu"),
        )
        return self._confusion(*scored)

    def _confusion(self, scores: Tensor, labels: Tensor) -> Tensor:
        counts = self._metric.get_confusion_matrix(scores.float(), labels)
        return torch.from_numpy(counts).double()

    def scores(self, confusion: Tensor) -> dict[str, float]:
        """Return the accuracies and IoUs of a confusion matrix, under Onward's names."""
        metric = self._metric()
        metric.confusion_matrix, metric.num_classes = confusion.round().numpy(), len(confusion)
        *ious, mean_iou = map(float, metric.iou())
        return {
            "accuracy": float(confusion.trace() / confusion.sum()),
            "mean_accuracy": float(metric.acc()[-1]),
            "mean_iou": mean_iou,
            **{f"iou/{name}": iou for name, iou in zip(self._classes.names, ious, strict=False)},
        }
