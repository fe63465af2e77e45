"""Builds the sections of a pipeline's config, from the user's classes or from Open3D-ML's."""

import functools
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.compat.open3d.bridge import library
from onward.compat.open3d.bridge.detection import DetectionBridge
from onward.compat.open3d.bridge.pipeline import Bridge
from onward.compat.open3d.bridge.segmentation import SegmentationBridge
from onward.compat.open3d.sections import DEFAULT_PIPELINE, arguments_of, name_of
from onward.compat.open3d.segmentation import SemanticSegmentation
from onward.config.components import build, lookup
from onward.config.registry import find_registered
from onward.config.settings import TORCH
from onward.config.tree import Config
from onward.data.generators import preserved
from onward.tensors.seeds import HOST
from onward.worker.run import Run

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
_BRIDGES = {DEFAULT_PIPELINE: SegmentationBridge, "ObjectDetection": DetectionBridge}
_KERNELS = Path("kernels", "dispositions")  # where KPFCNN keeps its kernel points


def build_section(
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
    places = places_of(kind, name_of(config, kind), framework, modules)
    made = build(section, kind, framework, args=args, offered=steering | offered, modules=places)
    return made, {key: value for key, value in steering.items() if value is not None}


def defaults_of(made: object, kind: str) -> dict[str, Any]:
    """Return the constructor's defaults for the keys that steer the loop."""
    keys = {*_LOOP_KEYS[kind], "num_classes"} - {"ckpt_path"}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(type(made).__init__).parameters.items()
        if name in keys and parameter.default is not parameter.empty
    }


def places_of(
    kind: str, name: str, framework: str, modules: Sequence[ModuleType]
) -> Sequence[ModuleType]:
    """Return where to look for a name. Open3D-ML is imported only if nothing else has it."""
    is_known = (
        (kind, name) == ("pipeline", DEFAULT_PIPELINE)
        or not name.isidentifier()  # an import path
        or find_registered(name, kind, framework) is not None
        or any(hasattr(module, name) for module in modules)
        or name in metadata.entry_points(group=f"onward.{kind}s").names
    )
    if is_known or framework != TORCH or not library.is_installed():
        return modules
    return [*modules, library.registered(kind)]


def constructor_of(config: Config, kind: str, modules: Sequence[ModuleType]) -> Any:
    """Return the class or function that a section of a torch pipeline names."""
    name = name_of(config, kind)
    return lookup(name, kind, TORCH, modules=places_of(kind, name, TORCH, modules))


def build_open3d_model(
    run: Run, modules: Sequence[ModuleType], common: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Build the model, with the same first weights whether or not its kernel file is new.

    KPFCNN draws random numbers to write that file, which would shift all the draws after them.
    """
    offered = {**common, "device": str(run.device)}
    make = functools.partial(build_section, run.config, TORCH, modules, "model", offered)
    kernels = set(_KERNELS.glob("*"))
    with HOST.preserved(), preserved([common["seed"]]):
        made = make()
    return made if set(_KERNELS.glob("*")) == kernels else make()


def build_open3d_pipeline(
    run: Run, split: str, modules: Sequence[ModuleType], offered: Mapping[str, Any], *args: Any
) -> Any:
    """Build the pipeline for Open3D-ML's model and data set, and replace Open3D-ML's loops.

    A loop that the user's subclass has written is left as it is.
    """
    kind = constructor_of(run.config, "pipeline", modules)
    theirs = library.registered("pipeline")
    kind = getattr(theirs, DEFAULT_PIPELINE) if kind is SemanticSegmentation else kind
    bridge = _bridge_for(kind, split, theirs)
    if not bridge:
        offered = {**offered, "device": str(run.device)} if library.is_derived(kind) else offered
        return build_section(run.config, TORCH, modules, "pipeline", offered, *args)[0]
    section = Config(run.config.pipeline.to_dict())
    # The constructor makes a folder for logs, and would set up several processes in its own way.
    with tempfile.TemporaryDirectory() as unused:
        keywords = {"name": kind.__name__, **arguments_of(section), "main_log_dir": unused}
        keywords |= {key: offered.get(key) for key in ("seed", "device_ids", "ckpt_path")}
        return bridge(run, kind(*args, **keywords | {"device": "cpu"}))


def _bridge_for(kind: Any, split: str, theirs: ModuleType) -> Callable[[Run, Any], Bridge] | None:
    """Return the bridge for a pipeline, if the loop of this split is Open3D-ML's own."""
    if not library.is_derived(kind):
        return None
    if (loop := getattr(kind, f"run_{split}", None)) and not library.is_defined(loop):
        return None
    bases = (b for name, b in _BRIDGES.items() if issubclass(kind, getattr(theirs, name)))
    return next(bases, None)
