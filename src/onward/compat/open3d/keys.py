"""Lists the keys that steer a pipeline, with their defaults and checks."""

import difflib
from collections.abc import Mapping
from typing import Any

from onward.config.tree import Config
from onward.errors import UsageError, announce
from onward.trainer.statistics import whole

_DEFAULTS = {
    **dict.fromkeys(("optimizer", "learning_rate", "scheduler", "scheduler_gamma")),
    **dict.fromkeys(("num_classes", "class_weights", "ignored_label_inds", "grad_clip_norm")),
    **dict.fromkeys(("steps_per_epoch_train", "steps_per_epoch_valid", "use_cache", "cache_dir")),
    **dict.fromkeys(("save_ckpt_freq", "monitor", "early_stop", "ckpt_path", "test_result_folder")),
    "max_epoch": 100,
    "batch_size": 4,
    "val_batch_size": 4,
    "test_batch_size": 1,
    "validation_freq": 1,
    "batcher": "ConcatBatcher",
    "num_workers": 0,
    "pin_memory": False,
    "is_resume": True,
}
_WHOLE = {"max_epoch": 0, "num_workers": 0, "validation_freq": 1, "num_classes": 1}
_WHOLE |= dict.fromkeys(("batch_size", "val_batch_size", "test_batch_size", "save_ckpt_freq"), 1)
_WHOLE |= dict.fromkeys(("steps_per_epoch_train", "steps_per_epoch_valid"), 1)
_THE_LAUNCHER_S = ("name", "seed", "rank", "device", "main_log_dir", "distributed", "device_ids")

BATCH_SIZES = {"train": "batch_size", "val": "val_batch_size", "test": "test_batch_size"}


def checked_keys(keys: Mapping[str, Any], has_reader: bool) -> Config:
    """Check the keys, and fill in the defaults.

    Unknown keys are accepted, since the model's `get_optimizer` may read them (`has_reader`).
    """
    unknown = [key for key in keys if key not in _DEFAULTS and key not in _THE_LAUNCHER_S]
    for key in unknown:
        if near := difflib.get_close_matches(key, _DEFAULTS, n=1, cutoff=0.9):
            raise UsageError(f"The pipeline has no key {key!r}. Did you mean {near[0]!r}?")
    if unknown and not has_reader:
        announce(f"these keys of the pipeline have no effect: {', '.join(unknown)}")
    cfg = Config({**_DEFAULTS, **keys})
    cfg.update({key: default for key, default in _DEFAULTS.items() if cfg[key] is None})
    for key, least in _WHOLE.items():
        if cfg[key] is not None:
            whole(key, cfg[key], least)
    for key in ("learning_rate", "scheduler_gamma", "grad_clip_norm"):
        if not isinstance(cfg[key], int | float | None):
            raise UsageError(f"{key} is {cfg[key]!r}; expected a number.")
    ignored = cfg.ignored_label_inds or []
    if not isinstance(ignored, list | tuple) or not all(type(label) is int for label in ignored):
        raise UsageError(f"ignored_label_inds is {ignored!r}; expected a list, such as [-1, 0].")
    if cfg.batcher not in ("ConcatBatcher", "DefaultBatcher"):
        raise UsageError(f"batcher is {cfg.batcher!r}; expected ConcatBatcher or DefaultBatcher.")
    return cfg
