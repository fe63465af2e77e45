"""Builds data set, model and pipeline by name. This is the script that `onward pipeline` runs."""

import contextlib
import functools
import importlib
import os
import pprint
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy
import torch

from onward.compat.open3d.bridge import library
from onward.compat.open3d.building import (
    build_open3d_model,
    build_open3d_pipeline,
    build_section,
    constructor_of,
    defaults_of,
    places_of,
)
from onward.compat.open3d.sections import DEFAULT_PIPELINE, SECTIONS, arguments_of
from onward.compat.open3d.segmentation import SemanticSegmentation
from onward.config.registry import find_registered, register
from onward.config.settings import TENSORFLOW, TORCH
from onward.errors import OnwardError, UsageError, announce
from onward.format import Event
from onward.runs.journal import read_journal
from onward.runs.paths import RunPaths
from onward.trainer.checkpoints import load_net
from onward.worker.load import load
from onward.worker.run import Run, core_of
from onward.worker.start import start


def main(
    framework: str, split: str, dataset: str, model: str, pipeline: str, *imports: str
) -> None:
    """Import the code that the three names need, start the run, and run one split."""
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()  # Import paths start from the user's project, not from ours.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # Warnings and errors only.
    # Before `start`, so that a restart need not import them again.
    modules = [import_code(name) for name in imports]
    for kind, name in zip(SECTIONS, (dataset, model, pipeline), strict=True):
        places_of(kind, name, framework, modules)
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

    A name that is not registered is looked for in `modules`, and last in Open3D-ML.
    """
    if not find_registered(DEFAULT_PIPELINE, "pipeline", framework):  # The user's own wins.
        register("pipeline", name=DEFAULT_PIPELINE, framework=framework)(_default(framework))
    generator = numpy.random.default_rng(core_of(run).attempt.settings.seed)
    run.track(generator=generator)
    common = {"seed": generator, **({"rank": run.rank} if run.world_size > 1 else {})}

    make = functools.partial(build_section, run.config, framework, modules)
    dataset, of_dataset = make("dataset", common)
    # A run that an earlier release has begun goes on with the pipeline that it had.
    may_bridge = framework == TORCH and core_of(run).attempt.first_format > 1
    is_open3d = may_bridge and library.is_derived(constructor_of(run.config, "model", modules))
    if is_open3d:
        model, of_model = build_open3d_model(run, modules, common)
    else:
        model, of_model = make("model", common)
    source = of_model.get("ckpt_path")
    if goes_on := split == "train" and core_of(run).attempt.resume_point.saved is not None:
        of_model.pop("ckpt_path", None)
    if source and framework == TORCH:
        _load(model, str(source), goes_on)
    classes = arguments_of(run.config.model).get("num_classes")
    defaults = defaults_of(dataset, "dataset") | defaults_of(model, "model")
    offered = {**common, **defaults, **of_dataset, **of_model, "device": run.device}
    offered |= {"num_classes": classes} if classes else {}
    offered |= {"split": split} if framework == TENSORFLOW else {}
    offered |= {"distributed": run.world_size > 1, "device_ids": _device_ids(run)}
    if is_open3d and library.is_derived(type(dataset)):
        pipeline = build_open3d_pipeline(run, split, modules, offered, model, dataset)
    else:
        pipeline, _ = make("pipeline", offered, model, dataset)
    with contextlib.suppress(AttributeError):  # Its class may take no further attributes.
        pipeline.cfg_tb = _descriptions(run)
    if source and framework == TENSORFLOW:  # Only now, since the pipeline may build the model.
        from onward.adapters.tensorflow.state import Model

        _load(Model(model), str(source), goes_on)
    if not callable(method := getattr(pipeline, f"run_{split}", None)):
        raise UsageError(
            f"--split {split} calls run_{split}(), which the pipeline "
            f"{type(pipeline).__name__} lacks. Add that method, or choose another split."
        )
    method()


def _device_ids(run: Run) -> list[int]:
    """Return the devices of this machine's processes, numbered as those processes see them."""
    count = run.world_size // core_of(run).attempt.resume_point.rank_info.machines
    return list(range(count)) if count > 1 else [run.device.index or 0]


def _descriptions(run: Run) -> dict[str, str]:
    """Return the texts that Open3D-ML's launcher gives a pipeline for TensorBoard, as `cfg_tb`."""
    launches = [e for e in read_journal(RunPaths(run.dir).journal) if e["event"] == Event.LAUNCH]
    return {
        "readme": f"Run by `onward pipeline`, in {run.dir}.",
        "cmd_line": shlex.join(launches[0]["command"]) if launches else "",
        **{section: pprint.pformat(run.config[section].to_dict()) for section in SECTIONS},
    }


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


if __name__ == "__main__":
    main(*sys.argv[1:])
