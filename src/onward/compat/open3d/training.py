"""Holds what every pipeline does alike: train up to `max_epoch`, and report a split's scores."""

import json
import math
from collections.abc import Mapping
from typing import Any

from onward.config.tree import Config
from onward.errors import UsageError
from onward.runs import durable
from onward.trainer.trainer import Trainer
from onward.worker.run import Run


def trainer_options(cfg: Config) -> dict[str, Any]:
    """Return the trainer's keywords for the keys of the pipeline's section."""
    return {
        "monitor": cfg.monitor,
        "early_stop": cfg.early_stop,
        "checkpoint_interval": cfg.save_ckpt_freq,
        "print_interval": 0,
    }


def train(trainer: Trainer, cfg: Config) -> None:
    """Train up to `max_epoch`, from the epoch of `ckpt_path` if there is one."""
    if cfg.ckpt_path and cfg.is_resume:
        trainer.load_checkpoint(str(cfg.ckpt_path))
        if trainer.epoch >= cfg.max_epoch:
            raise UsageError(
                f"{cfg.ckpt_path} has {trainer.epoch} epochs done, and max_epoch is "
                f"{cfg.max_epoch}. Raise that, or begin anew with --model.is_resume false."
            )
    trainer.train(cfg.max_epoch)


def print_epoch(trainer: Trainer, loader: str) -> None:
    if trainer.run.rank == 0:
        print(f"epoch {trainer.epoch} {loader}: {_in_words(trainer.stats.means(loader))}")


def report_scores(run: Run, loader: str, scores: Mapping[str, float]) -> None:
    """Log and print the scores of a split, and write them to `scores.json`."""
    run.log(**{f"{loader}/{key}": value for key, value in scores.items()})
    if run.rank == 0:
        print(f"{loader}: {_in_words(scores) or 'no point has a label to score'}")
        finite = {key: value if math.isfinite(value) else None for key, value in scores.items()}
        durable.replace_file(run.dir / "scores.json", json.dumps(finite).encode())


def _in_words(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
