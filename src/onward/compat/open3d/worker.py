"""Builds data set, model and pipeline by name. This is the script that `onward pipeline` runs."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch

from onward.compat.open3d.sections import DEFAULT_PIPELINE, arguments_of
from onward.compat.open3d.segmentation import SemanticSegmentation
from onward.config.components import build
from onward.config.registry import find_registered, register
from onward.config.settings import TENSORFLOW, TORCH
from onward.config.tree import Config
from onward.errors import OnwardError, UsageError, announce
from onward.trainer.checkpoints import load_net
from onward.worker.load import load
from onward.worker.run import Run, core_of
from onward.worker.start import start

# Keys that Open3D-ML's configs keep in these sections, though they steer the loop. The pipeline
# is offered them too, and no constructor has to take them.
_LOOP_KEYS = {
    "dataset": (
        *("class_weights", "ignored_label_inds", "test_result_folder", "use_cache", "cache_dir"),
        *("steps_per_epoch_train", "steps_per_epoch_valid"),
    ),
    "model": ("ckpt_path", "is_resume", "grad_clip_norm", "batcher", "ignored_label_inds"),
    "pipeline": ("main_log_dir", "device"),
}


def main(framework: str, split: str, *imports: str) -> None:
    """Import the user's code, start the run, and run one split."""
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()  # Import paths start from the user's project, not from ours.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # Warnings and errors only.
    # Before `start`, so that a restart need not import them again.
    modules = [import_code(name) for name in imports]
    run_pipeline(start(framework=framework), framework, split, modules)


def import_code(name: str) -> ModuleType:
    """Import a module, or a file under its stem, so that spawned loader workers find it."""
    path = Path(name) if name.endswith(".py") else None
    if path:
        sys.path.insert(0, str(path.parent))
        name = path.stem
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"Cannot import {name}: {error}. Name an installed module, or a file ending in .py."
        ) from None
    if path and not (module.__file__ and path.samefile(module.__file__)):
        raise UsageError(f"{path} has the name of the module {module!r}. Rename the file.")
    return module


def run_pipeline(run: Run, framework: str, split: str, modules: Sequence[ModuleType] = ()) -> None:
    """Build the config's three sections, and call the pipeline's `run_<split>`.

    A name that is not registered is looked for in `modules`.
    """
    if not find_registered(DEFAULT_PIPELINE, "pipeline", framework):  # The user's own wins.
        register("pipeline", name=DEFAULT_PIPELINE, framework=framework)(_default(framework))
    generator = numpy.random.default_rng(core_of(run).attempt.settings.seed)
    run.track(generator=generator)
    common = {"seed": generator, **({"rank": run.rank} if run.world_size > 1 else {})}

    make = functools.partial(_build, run.config, framework, modules)
    dataset, of_dataset = make("dataset", common)
    model, of_model = make("model", common)
    source = of_model.get("ckpt_path")
    if goes_on := split == "train" and core_of(run).attempt.resume_point.saved is not None:
        of_model.pop("ckpt_path", None)
    if source and framework == TORCH:
        _load(model, str(source), goes_on)
    classes = arguments_of(run.config.model).get("num_classes")
    defaults = _defaults_of(dataset, "dataset") | _defaults_of(model, "model")
    offered = {**common, **defaults, **of_dataset, **of_model, "device": run.device}
    offered |= {"num_classes": classes} if classes else {}
    offered |= {"split": split} if framework == TENSORFLOW else {}
    pipeline, _ = make("pipeline", offered, model, dataset)
    if source and framework == TENSORFLOW:  # Only now, since the pipeline may build the model.
        from onward.adapters.tensorflow.state import Model

        _load(Model(model), str(source), goes_on)
    if not callable(method := getattr(pipeline, f"run_{split}", None)):
        raise UsageError(
            f"--split {split} calls run_{split}(), which the pipeline "
            f"{type(pipeline).__name__} lacks. Add that method, or choose another split."
        )
    method()


def _default(framework: str) -> type[SemanticSegmentation]:
    if framework == TORCH:
        return SemanticSegmentation
    from onward.compat.open3d.keras_segmentation import KerasSegmentation

    return KerasSegmentation


def _load(model: object, source: str, goes_on: bool) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"ckpt_path needs a torch module, not a {type(model).__name__}.")
    try:
        load_net(model, load(source))
    except OnwardError as error:
        if not goes_on:
            raise
        announce(f"ckpt_path cannot be used again: {error} Going on from the saved state alone.")


def _build(
    config: Config,
    framework: str,
    modules: Sequence[ModuleType],
    kind: str,
    offered: Mapping[str, Any],
    *args: Any,
) -> tuple[Any, dict[str, Any]]:
    """Return the section's object, and those of its keys that steer the loop."""
    section = Config(config[kind].to_dict())
    arguments = arguments_of(section)
    steering = {key: arguments.pop(key) for key in _LOOP_KEYS[kind] if key in arguments}
    # What the section says beats what is offered, but the device is the run's.
    offered = {key: value for key, value in offered.items() if key not in arguments}
    made = build(section, kind, framework, args=args, offered=steering | offered, modules=modules)
    return made, {key: value for key, value in steering.items() if value is not None}


def _defaults_of(made: object, kind: str) -> dict[str, Any]:
    """Return the constructor's defaults for the keys that steer the loop."""
    keys = {*_LOOP_KEYS[kind], "num_classes"} - {"ckpt_path"}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(type(made).__init__).parameters.items()
        if name in keys and parameter.default is not parameter.empty
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
