"""Defines the `SemanticSegmentation` pipeline, which gives every point of a cloud a class."""

import math
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import RandomSampler

from onward.compat.open3d.cache import cache_folder
from onward.compat.open3d.clouds import Clouds, point_count
from onward.compat.open3d.crops import Sweeps
from onward.compat.open3d.keys import BATCH_SIZES, checked_keys
from onward.compat.open3d.optimizers import make_optimizer
from onward.compat.open3d.predictions import Predictions
from onward.compat.open3d.scores import IGNORED, Classes
from onward.compat.open3d.training import print_epoch, report_scores, train, trainer_options
from onward.config.tree import Config
from onward.errors import UsageError, announce
from onward.loop.loader import Loader
from onward.tensors.modules import unwrap
from onward.trainer.actor import Actor
from onward.trainer.trainer import Trainer
from onward.worker.start import current_run, start


class SemanticSegmentation:
    """Trains, validates and tests a model on the splits of a point cloud data set.

    `model(inputs)` gives a row of scores for each point of `dataset.get_split(...)`. The keywords
    are listed in `keys.py`.
    """

    _MODEL: tuple[type, str] = nn.Module, "a torch module"

    def __init__(self, model: Any, dataset: Any, **keys: Any) -> None:
        if not isinstance(model, self._MODEL[0]) or not hasattr(dataset, "get_split"):
            raise UsageError(
                f"SemanticSegmentation needs {self._MODEL[1]} and a data set with get_split(name); "
                f"found a {type(model).__name__} and a {type(dataset).__name__}."
            )
        self.run, self.dataset = current_run() or start(), dataset
        self.model: Any = model
        if isinstance(model, nn.Module):
            vars(model)["device"] = self.run.device  # Open3D-ML's models move their inputs there.
        self.cfg = cfg = checked_keys(keys, has_reader=hasattr(model, "get_optimizer"))
        count = cfg.num_classes or getattr(model, "num_classes", None)
        if not count:
            raise UsageError("SemanticSegmentation needs model.num_classes. Add it to the config.")
        names = getattr(dataset, "label_to_names", {})
        self.classes = Classes(count, cfg.ignored_label_inds or [], cfg.class_weights, names)

    def run_train(self) -> None:
        """Train up to `max_epoch`, and validate if the data set has such a split."""
        cfg, actor = self.cfg, self._actor()
        loaders = [self._loader(self._clouds("train"), "train", cfg.steps_per_epoch_train)]
        if validation := self._clouds("validation", may_be_empty=True):
            loaders.append(self._loader(validation, "val", cfg.steps_per_epoch_valid))
            vars(loaders[1])["epoch_interval"] = cfg.validation_freq
        trainer = self._trainer(
            actor,
            loaders,
            clip=cfg.grad_clip_norm if (cfg.grad_clip_norm or 0) > 0 else None,
            count=actor.count,
            **trainer_options(cfg),
        )
        train(trainer, cfg)

    def run_valid(self) -> dict[str, float]:
        """Score the validation split."""
        return self._score(self._loader(self._clouds("validation"), "val"))

    def run_test(self) -> dict[str, float]:
        """Save the test split's predictions, and score them where there are labels."""
        clouds = self._clouds("test")
        folder = Path(self.cfg.test_result_folder or self.run.dir / "predictions").expanduser()
        predictions = Predictions(self.dataset, clouds, self.classes, folder)
        if not (isinstance(self.model, nn.Module) and hasattr(self.model, "trans_point_sampler")):
            return self._score(self._loader(clouds, "test"), predictions)
        sweeps = Sweeps(clouds, self.model, self.run.device)
        return self._score(self._loader(sweeps, "test"), predictions, sweeps)

    def _actor(self) -> "Segmenter":
        return Segmenter(self.run.prepare(self.model), self.classes)

    def _trainer(self, actor: "Segmenter", loaders: list[Loader], **options: Any) -> Trainer:
        return ScoringTrainer(actor, loaders, *make_optimizer(self.model, self.cfg), **options)

    def _score(
        self, loader: Loader, predictions: Predictions | None = None, sweeps: Sweeps | None = None
    ) -> dict[str, float]:
        actor = self._actor()

        def score(batch: Mapping[str, Any]) -> Any:
            batch = actor.take(batch)
            if not predictions:
                return actor(batch)
            logits = sweeps.logits(actor.logits, batch) if sweeps else actor.logits(batch)
            crops = predictions.take(batch, logits)
            return *(actor.judge(batch, logits) if "label" in batch else (math.nan, {})), crops

        result = self.run.evaluate(score, loader, count=actor.count)
        found = {}
        if "confusion" in result.metrics:
            found = {"loss": result.loss, **self.classes.scores(result.metrics["confusion"])}
        report_scores(self.run, loader.name, found)
        if predictions and self.run.rank == 0:
            predictions.join(result.outputs or [])
            announce(f"predictions saved {predictions.place}")
        return found

    def _clouds(self, split: str, may_be_empty: bool = False) -> Clouds:
        source = self.dataset.get_split(split) or ()
        if not source and not may_be_empty:
            raise UsageError(f"The data set's {split} split is empty. Check dataset_path.")
        stacks = self.cfg.batcher == "DefaultBatcher"
        cache = cache_folder(self.run, self.cfg)
        return Clouds(source, split, self.model, stacks=stacks, cache=cache)

    def _loader(self, clouds: Clouds | Sweeps, name: str, samples: int | None = None) -> Loader:
        cfg, training, sampler = self.cfg, name == "train", None
        if samples:
            in_turn = [number % len(clouds) for number in range(samples)]
            sampler = RandomSampler(clouds, num_samples=samples) if training else in_turn
        return self.run.loader(
            clouds,
            1 if isinstance(clouds, Sweeps) else cfg[BATCH_SIZES[name]],
            shuffle=training and not sampler,
            training=training,
            name=name,
            cost=point_count,
            sampler=sampler,
            collate_fn=clouds.collate,
            num_workers=cfg.num_workers,
            pin_memory=cfg.pin_memory and self.run.device.type not in ("cpu", "mps"),
        )


class Segmenter(Actor):
    """Computes a batch's loss and confusion matrix, for the trainer and for scoring."""

    def __init__(self, net: nn.Module, classes: Classes) -> None:
        super().__init__(net)
        self.classes = classes

    def __call__(self, batch: Mapping[str, Any], /) -> tuple[Tensor, dict[str, Tensor]]:
        batch = self.take(batch)
        if not (get_loss := getattr(unwrap(self.net), "get_loss", None)):
            return self.judge(batch, self.logits(batch))
        results = self.net(batch["inputs"])
        _, metrics = self.judge(batch, self.rows(batch, results))
        # The arguments are those that Open3D-ML's models expect.
        criterion = nn.CrossEntropyLoss(self.classes.weights.to(results.device))
        labels = batch["label"].view(results.shape[:-1])
        inputs = {"data": Config(batch["inputs"], label=labels, labels=labels)}
        losses = types.SimpleNamespace(weighted_CrossEntropyLoss=criterion)
        return get_loss(losses, results, inputs, results.device)[0], metrics

    def take(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the batch with torch's tensors, in which all scores are computed."""
        return batch

    def logits(self, batch: Mapping[str, Any]) -> Tensor:
        return self.rows(batch, self.net(batch["inputs"]))

    def rows(self, batch: Mapping[str, Any], logits: Any) -> Tensor:
        """Check the model's output, and reshape it to a row for each point."""
        shape = (len(batch["inputs"]["batch"]), len(self.classes.names))
        found = tuple(logits.shape) if isinstance(logits, Tensor) else ()
        if (math.prod(found[:-1]), *found[-1:]) != shape:
            raise UsageError(
                f"The model returned {found or type(logits).__name__}; expected a tensor of "
                f"{shape}: a row for each point and a column for each class."
            )
        rows: Tensor = logits.reshape(shape).float()
        return rows

    def targets(self, batch: Mapping[str, Any]) -> Tensor:
        if "label" not in batch:
            raise UsageError("A sample has no label. Only those of the test split may lack one.")
        return self.classes.targets(batch["label"])

    def judge(self, batch: Mapping[str, Any], logits: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the weighted cross entropy, and the confusion matrix as a metric."""
        targets, weights = self.targets(batch), self.classes.weights
        loss = cross_entropy(logits, targets, weights.to(logits.device), ignore_index=IGNORED)
        # Metrics are averaged with the weights of `count`. This undoes them, so that every point
        # counts once, however the batches are cut.
        confusion = self.classes.confusion(targets, logits.argmax(1))
        return loss, {"confusion": confusion / self.classes.weight(targets)}

    def count(self, batch: Mapping[str, Any]) -> Tensor | int:
        """Return the batch's weight in the loss."""
        if "label" not in batch:
            return 0
        return self.classes.weight(self.classes.targets(torch.as_tensor(batch["label"])))


class ScoringTrainer(Trainer):
    """Takes the scores from a whole pass's confusion matrix, as an IoU is no mean of batches."""

    def cycle_dataset(self, loader: Loader) -> None:
        super().cycle_dataset(loader)
        self._add_scores(loader)

    def _add_scores(self, loader: Loader) -> None:
        if confusion := self.stats[loader.name].pop("confusion", None):
            self.stats.add(loader.name, self.actor.classes.scores(confusion.avg))
            print_epoch(self, loader.name)
