"""Bridges Open3D-ML's `ObjectDetection`."""

import inspect
import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

import numpy
import torch
from torch import nn

from onward.compat.open3d.bridge import library
from onward.compat.open3d.bridge.pipeline import Bridge, ScoringActor, shuffled
from onward.compat.open3d.bridge.samples import Cloud, Samples
from onward.config.tree import Config
from onward.errors import announce
from onward.loop.loader import Loader
from onward.runs import durable
from onward.tensors.modules import unwrap
from onward.worker.run import Run


class DetectionBridge(Bridge):
    """Trains a detector, scores it by Open3D-ML's mAP, and saves the boxes that it finds."""

    def __init__(self, run: Run, pipeline: Any) -> None:
        super().__init__(run, pipeline, num_workers=0, pin_memory=False)
        kind = library.module("torch.dataloaders").ConcatBatcher
        self._collate = _SceneBatcher(kind(torch.device("cpu"), self.model.cfg.name))

    def actor(self) -> "_Detector":
        return _Detector(self.run.prepare(self.model), self.cfg)

    def optimizers(self) -> tuple[Any, Any]:
        optimizer, scheduler = self.model.get_optimizer(self.pipeline.cfg.get("optimizer", {}))
        return optimizer, scheduler

    def split_loader(self, source: Any, name: str, samples: int | None) -> Loader:
        split, order = self.split(source), None
        if name == "train":
            order, samples = shuffled(split, samples), None
        scenes = Samples(split, self.model, None, samples)
        return self.loader(scenes, name, self._collate, sampler=order)

    def run_test(self) -> dict[str, float]:
        """Save the test split's boxes. It has no labels, so the scores are the validation's."""
        loader = self.split_loader(self.source("test"), "test", None)
        scores = self.run_valid() if self.cfg.get("test_compute_metric", True) else {}
        actor, folder = self.actor(), self.run.dir / "predictions"
        by_dataset = _can_save(self.dataset)

        def save(scenes: _Scenes) -> float:
            found = actor.boxes(actor.net(scenes.data), scenes)
            if by_dataset:
                self.dataset.save_test_result(found, scenes.attributes)
                return math.nan
            folder.mkdir(exist_ok=True)
            for boxes, attributes in zip(found, scenes.attributes, strict=False):
                content, name = io.BytesIO(), quote(str(attributes["name"]), safe=" ")
                numpy.savez(content, **_as_arrays(boxes))
                durable.replace_file(folder / f"{name}.npz", content.getvalue())
            return math.nan

        self.run.evaluate(save, loader)
        if self.run.rank == 0:
            announce(f"predictions saved {'by the data set' if by_dataset else f'in {folder}'}")
        return scores


def _can_save(dataset: Any) -> bool:
    """Tell whether `save_test_result` is more than the stub that most data sets of boxes have."""
    try:
        inspect.signature(dataset.save_test_result).bind([], [])
    except (TypeError, ValueError):
        return False
    return True


def _as_arrays(boxes: Sequence[Any]) -> dict[str, Any]:
    return dict(library.module("datasets.utils").BEVBox3D.to_dicts(boxes))


@dataclass(frozen=True)
class _Scenes:
    """Holds Open3D-ML's batch, together with the names of its scenes, which that leaves out."""

    data: Any
    attributes: list[dict[str, Any]]

    def to(self, device: torch.device) -> Self:
        self.data.to(device)
        return self

    def pin_memory(self) -> Self:
        self.data.pin_memory()
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return what the batch is measured and recognised by. Its boxes compute theirs anew."""
        return {"point": self.data.point}


@dataclass(frozen=True)
class _SceneBatcher:
    batcher: Any

    def __call__(self, samples: Sequence[Cloud]) -> _Scenes:
        return _Scenes(self.batcher.collate_fn(samples), [sample["attr"] for sample in samples])


class _Detector(ScoringActor):
    """Computes the sum of the model's own losses, and Open3D-ML's mAP."""

    def __init__(self, net: nn.Module, cfg: Config) -> None:
        super().__init__(net)
        self._cfg = cfg

    def __call__(self, scenes: _Scenes, /) -> tuple[Any, dict[str, Any]]:
        return self._losses(self.net(scenes.data), scenes)

    def _losses(self, results: Any, scenes: _Scenes) -> tuple[Any, dict[str, Any]]:
        model: Any = unwrap(self.net)
        losses = model.get_loss(results, scenes.data)
        return sum(losses.values()), losses

    def count(self, scenes: _Scenes) -> int:
        return len(scenes.attributes)

    def boxes(self, results: Any, scenes: _Scenes) -> list[Any]:
        """Return the boxes that the model has found in each scene."""
        model: Any = unwrap(self.net)
        found = list(model.inference_end(results, scenes.data))
        for box in itertools.chain(*found):  # PointRCNN's is an array, which NumPy now refuses.
            box.confidence = numpy.asarray(box.confidence).item()
        return found

    def validate(self, run: Run, loader: Loader) -> dict[str, float]:
        result = run.evaluate(self._judge, loader)
        if not result.count:
            return {}
        return {"loss": result.loss, **result.metrics, **self._precisions(*result.outputs)}

    def _judge(self, scenes: _Scenes) -> tuple[Any, dict[str, Any], tuple[list[Any], list[Any]]]:
        results = self.net(scenes.data)
        loss, losses = self._losses(results, scenes)
        found, true = self.boxes(results, scenes), scenes.data.bbox_objs
        return loss, losses, ([*map(_as_arrays, found)], [*map(_as_arrays, true)])

    def _precisions(self, found: list[Any], true: list[Any]) -> dict[str, float]:
        """Return the mean average precisions at the last difficulty, overall and by class."""
        cfg, scores = self._cfg, {}
        model: Any = unwrap(self.net)
        for view, is_from_above in ("BEV", True), ("3D", False):
            by_class = library.module("metrics").mAP(
                *(found, true, model.classes),
                *(cfg.get("difficulties", [0]), cfg.get("overlaps", [0.5])),
                bev=is_from_above,
                similar_classes=cfg.get("similar_classes", {}),
            )[:, -1, 0]
            scores[f"mAP {view}"] = float(by_class.mean())
            for name, precision in zip(model.classes, by_class, strict=True):
                scores[f"AP {view}/{name}"] = float(precision)
        return scores
