"""Defines what the bridges to Open3D-ML's two pipelines have in common."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.utils.data import Dataset, RandomSampler

from onward.compat.open3d.bridge import library
from onward.compat.open3d.bridge.samples import Split
from onward.compat.open3d.cache import cache_folder
from onward.compat.open3d.keys import BATCH_SIZES, checked_keys
from onward.compat.open3d.training import print_epoch, report_scores, train, trainer_options
from onward.errors import UsageError, announce
from onward.loop.loader import Loader
from onward.trainer.actor import Actor
from onward.trainer.statistics import Average
from onward.trainer.trainer import Trainer
from onward.worker.run import Run, core_of

# Where Open3D-ML's loops look for the keys that are not in the pipeline's own section.
_MODEL_KEYS = ("grad_clip_norm", "is_resume", "num_classes", "ignored_label_inds")
_DATASET_KEYS = (
    *("use_cache", "cache_dir", "class_weights"),
    *("steps_per_epoch_train", "steps_per_epoch_valid"),
)


class ScoringActor(Actor, abc.ABC):
    """Computes a batch's loss as an actor does, and the scores that only a whole pass has."""

    @abc.abstractmethod
    def count(self, batch: Any) -> Any:
        """Return a batch's weight in the mean of the loss."""

    def take_training_scores(self, averages: dict[str, Average]) -> dict[str, float]:
        """Take the raw counts out of a training pass's statistics, and return their scores."""
        return {}

    @abc.abstractmethod
    def validate(self, run: Run, loader: Loader) -> dict[str, float]:
        """Make a pass, and return its loss and its scores."""


class Bridge(abc.ABC):
    """Stands in for the loops of one of Open3D-ML's pipelines.

    The pipeline itself has been built, and so supplies the defaults of its section and whatever a
    subclass overrides. A subclass of this one says how samples are read, batched and scored.
    """

    def __init__(self, run: Run, pipeline: Any, num_workers: int, pin_memory: bool) -> None:
        """The last two are the defaults of that pipeline's loaders."""
        self.run, self.pipeline = run, pipeline
        self.model, self.dataset = pipeline.model, pipeline.dataset
        keys = {"num_workers": num_workers, "pin_memory": pin_memory, **pipeline.cfg.cfg_dict}
        keys |= {key: self.model.cfg.get(key) for key in _MODEL_KEYS}
        keys |= {key: self.dataset.cfg.get(key) for key in _DATASET_KEYS}
        self.cfg = checked_keys(keys | {"batcher": None}, has_reader=True)
        self.model.device = run.device
        if (self.cfg.get("summary") or {}).get("record_for"):
            core_of(run).attempt.say("pipeline.summary has no effect: no point clouds are recorded")
        if augmenter := getattr(self.model, "augmenter", None):
            # It loads a database of boxes on first use, which is too large for every snapshot.
            core_of(run).state.script.ignored["augmenter"] = [augmenter, augmenter.cfg or None]

    @abc.abstractmethod
    def actor(self) -> ScoringActor:
        """Return the actor, with the model prepared."""

    @abc.abstractmethod
    def optimizers(self) -> tuple[Any, Any]:
        """Return the model's own optimizer and scheduler."""

    @abc.abstractmethod
    def split_loader(self, source: Any, name: str, samples: int | None) -> Loader:
        """Return the loader `train` or `val` for a split, with so many samples in a pass."""

    @abc.abstractmethod
    def run_test(self) -> dict[str, float]:
        """Save the test split's predictions, and return the scores that there are."""

    def run_train(self) -> None:
        """Train up to `max_epoch`, and validate if the data set has such a split."""
        self._make_repeatable()
        cfg, actor = self.cfg, self.actor()
        loaders = [self.split_loader(self.source("train"), "train", cfg.steps_per_epoch_train)]
        if len(validation := self.dataset.get_split("validation")):
            loaders.append(self.split_loader(validation, "val", cfg.steps_per_epoch_valid))
            vars(loaders[1])["epoch_interval"] = cfg.validation_freq
        else:
            announce("the data set's validation split is empty, so nothing is validated")
        optimizer, scheduler = self.optimizers()
        if scheduler is not None and not hasattr(scheduler, "state_dict"):
            scheduler = _CountedScheduler(scheduler)
        clip = None
        if (cfg.grad_clip_norm or 0) > 0:  # Despite its name, Open3D-ML clips each value.
            clip = functools.partial(nn.utils.clip_grad_value_, clip_value=cfg.grad_clip_norm)
        options = {"clip": clip, "count": actor.count, **trainer_options(cfg)}
        train(_Trainer(actor, loaders, optimizer, scheduler, **options), cfg)

    def _make_repeatable(self) -> None:
        """Give up Open3D's threads, wherever the same bits are promised.

        With several, its radius search lists the neighbours in another order each time, and its
        sparse convolution adds the gradients up in one.
        """
        attempt = core_of(self.run).attempt
        is_promised = self.run.device.type == "cpu" or attempt.settings.deterministic
        if is_promised and not library.use_one_thread():
            attempt.say(
                "a resume of KPFCNN or SparseConvUnet will not be exact, as this version of Open3D "
                "cannot be kept to one thread. Version 0.20 can."
            )

    def run_valid(self) -> dict[str, float]:
        """Score the validation split, as training does."""
        loader = self.split_loader(self.source("validation"), "val", self.cfg.steps_per_epoch_valid)
        scores = self.actor().validate(self.run, loader)
        report_scores(self.run, loader.name, scores)
        return scores

    def source(self, name: str) -> Any:
        """Return one of the data set's splits, which must have clouds."""
        if not len(source := self.dataset.get_split(name)):
            raise UsageError(f"The data set's {name} split is empty. Check dataset_path.")
        return source

    def split(self, source: Any, sort: bool = True) -> Split:
        """Return the split's preprocessed clouds, with the cache filled if there is one."""
        split = Split(source, self.model, cache_folder(self.run, self.cfg), sort)
        split.fill_cache(core_of(self.run))
        return split

    def loader(
        self, samples: Dataset[Any], name: str, collate: Callable[[Any], Any], **options: Any
    ) -> Loader:
        """Make a loader. As in Open3D-ML, the config's batch size is that of each process."""
        cfg, lanes = self.cfg, core_of(self.run).attempt.settings.lanes
        defaults = {
            "batch_size": cfg[BATCH_SIZES[name]] * lanes,
            "num_workers": cfg.num_workers,
            "pin_memory": cfg.pin_memory and self.run.device.type not in ("cpu", "mps"),
        }
        options = {"training": name == "train", "name": name, **defaults, **options}
        return self.run.loader(samples, collate_fn=collate, **options)


def shuffled(split: Split, samples: int | None) -> RandomSampler:
    """Return the order of a training pass: all clouds in turn, for so many samples."""
    return RandomSampler(range(len(split)), num_samples=samples)


class _Trainer(Trainer):
    """Adds the scores of whole passes, as neither an IoU nor an mAP is a mean over batches."""

    actor: ScoringActor

    def cycle_dataset(self, loader: Loader) -> None:
        if loader.training:
            super().cycle_dataset(loader)
            scores = self.actor.take_training_scores(self.stats[loader.name])
        else:
            scores = self.actor.validate(self.run, loader)
        self.stats.add(loader.name, scores)
        print_epoch(self, loader.name)


class _CountedScheduler:
    """Makes a scheduler with no `state_dict` resumable, such as PointRCNN's, by stepping again."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._steps = scheduler, 0
        self.last_epoch = 0  # The trainer sets this for a checkpoint that has no scheduler.

    def step(self) -> None:
        self.load_state_dict({"last_epoch": self.last_epoch + 1})

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last_epoch = state["last_epoch"]
        while self._steps < self.last_epoch:
            self._scheduler.step()
            self._steps += 1
