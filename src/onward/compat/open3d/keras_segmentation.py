"""Adapts `SemanticSegmentation` to a Keras model. Only network, step and optimizer differ."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy
import tensorflow as tf
import torch
from torch import Tensor

from onward.adapters.tensorflow.backend import for_script, to_torch
from onward.adapters.tensorflow.state import Model
from onward.compat.open3d.scores import IGNORED
from onward.compat.open3d.segmentation import ScoringTrainer, Segmenter, SemanticSegmentation
from onward.config.components import build, lookup
from onward.config.tree import Config
from onward.errors import UsageError
from onward.loop.loader import Loader
from onward.step.result import Result
from onward.trainer.trainer import Trainer
from onward.worker.run import core_of

# One config serves both frameworks.
_KERAS_NAMES = {"lr": "learning_rate", "eps": "epsilon"}


class KerasSegmentation(SemanticSegmentation):
    """Trains and scores a Keras model, with the data and the scores of the torch pipeline."""

    _MODEL = keras.Layer, "a Keras model"

    def __init__(self, model: Any, dataset: Any, split: str = "train", **keys: Any) -> None:
        super().__init__(model, dataset, **keys)
        if not model.built:  # Until its first call it has no weights to load a checkpoint into.
            clouds = self._clouds("validation" if split == "valid" else split)
            model(for_script(clouds.collate([clouds[0]])["inputs"]), training=False)

    def _actor(self) -> Segmenter:
        return _KerasSegmenter(Model(self.model), self.classes)

    def _trainer(self, actor: Segmenter, loaders: list[Loader], **options: Any) -> Trainer:
        rate: Any = _Rate(_make_optimizer(self.model, self.cfg), self.cfg.scheduler_gamma)
        return _KerasTrainer(actor, loaders, rate, rate, **options)


class _KerasSegmenter(Segmenter):
    net: Model

    def take(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        def as_tensor(value: Any) -> Any:
            return torch.from_numpy(value) if isinstance(value, numpy.ndarray) else value

        return tf.nest.map_structure(as_tensor, batch)  # type: ignore[no-any-return]

    def logits(self, batch: Mapping[str, Any]) -> Tensor:
        return self._call(batch, training=False)[1]

    def _call(self, batch: Mapping[str, Any], training: bool) -> tuple[Any, Tensor]:
        """Return the model's scores, and the same as rows of a torch tensor."""
        logits = self.net.original(for_script(batch["inputs"]), training=training)
        return logits, self.rows(batch, to_torch(logits) if tf.is_tensor(logits) else logits)

    def step(self, batch: Mapping[str, Any], optimizer: Any, clip: float | None) -> Result:
        model, batch = self.net.original, self.take(batch)
        targets = self.targets(batch)
        if not (count := float(self.classes.weight(targets))):
            return Result(numpy.nan)
        classes = targets.clamp(min=0)
        shares = self.classes.weights[classes] * (targets != IGNORED) / count
        with tf.GradientTape() as tape:
            logits, rows = self._call(batch, training=True)
            logits = tf.reshape(tf.cast(logits, tf.float32), list(rows.shape))
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(classes.numpy(), logits)
            loss = tf.reduce_sum(losses * shares.numpy()) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_variables)
        if clip:
            gradients, _ = tf.clip_by_global_norm(gradients, clip)
        optimizer.apply(gradients, model.trainable_variables)
        confusion = self.classes.confusion(targets, rows.argmax(1)).double() / count
        return Result(float(loss), {"confusion": confusion}, applied=True, count=count)


class _Rate:
    """Lets a trainer read and schedule a Keras optimizer's learning rate as it does torch's."""

    def __init__(self, optimizer: Any, gamma: float | None) -> None:
        self.optimizer = optimizer
        self._gamma = gamma if isinstance(optimizer.learning_rate, keras.Variable) else None

    @property
    def param_groups(self) -> list[dict[str, float]]:
        return [{"lr": float(self.optimizer.learning_rate.numpy())}]

    def step(self) -> None:
        if self._gamma:
            self.optimizer.learning_rate = self.optimizer.learning_rate * self._gamma


class _KerasTrainer(ScoringTrainer):
    def _track(self) -> None:
        parts = {"net": self.actor.net, "optimizer": self.scheduler.optimizer, "stats": self.stats}
        self.run.track(**parts, trainer=self._progress)
        self._parts = {name: core_of(self.run).tracked.objects[name] for name in parts}

    def cycle_dataset(self, loader: Loader) -> None:
        if not loader.training:
            return super().cycle_dataset(loader)
        for batch in loader:
            result = self.actor.step(batch, self.scheduler.optimizer, self._clip)
            self._record(loader, result)
            if result.count:
                rate = self.optimizer.param_groups[0]["lr"]
                self.run.log(**{f"{loader.name}/loss": result.loss, f"{loader.name}/lr": rate})
        return self._add_scores(loader)


def _make_optimizer(model: Any, cfg: Config) -> Any:
    if callable(own := getattr(model, "get_optimizer", None)):
        return own(cfg)
    if not isinstance(given := cfg.optimizer or {}, dict):
        raise UsageError(f"pipeline.optimizer is {given!r}; expected keys, such as {{lr: 0.01}}.")
    try:
        arguments = dict(given.get("args") or {}) if "type" in given else dict(given)
        name = given.get("type") or arguments.pop("name", "SGD" if "momentum" in given else "Adam")
        arguments = {_KERAS_NAMES.get(key, key): value for key, value in arguments.items()}
        if "betas" in arguments:
            arguments["beta_1"], arguments["beta_2"] = arguments.pop("betas")
        if (rate := arguments.get("learning_rate", cfg.learning_rate)) is not None:
            arguments["learning_rate"] = float(rate)
        if cfg.scheduler:
            schedules = [keras.optimizers.schedules]
            arguments["learning_rate"] = build(cfg.scheduler, "scheduler", "tf", modules=schedules)
        return lookup(name, "optimizer", "tf", modules=[keras.optimizers])(**arguments)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The optimizer or its scheduler cannot be built: {error}. Mend the pipeline's section."
        ) from None
