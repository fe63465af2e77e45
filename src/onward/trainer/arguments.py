"""From what a `Trainer` is given, pytracking's objects included, to what it works with."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onward.errors import UsageError
from onward.loop.loader import Loader
from onward.trainer.statistics import whole
from onward.worker.run import Run
from onward.worker.start import current_run, start

_started_by_a_trainer: weakref.WeakSet[Run] = weakref.WeakSet()


def option(given: Any, settings: Any, name: str, default: Any = None) -> Any:
    """Return the argument if there is one, or else what pytracking's settings object holds."""
    found = settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)
    return next((value for value in (given, found) if value is not None), default)


def in_order(scheduler: Any, settings: Any, lr_scheduler: Any) -> tuple[Any, Any]:
    """Return the scheduler and the settings, which pytracking gives the other way round."""
    is_pytrackings_order = not _can_step(scheduler) and (
        _can_step(settings) or (settings is None and _can_step(lr_scheduler))
    )
    if is_pytrackings_order or (settings is None and workspace_folder(scheduler)):
        scheduler, settings = settings, scheduler
    if scheduler is not None and lr_scheduler is not None:
        raise UsageError("scheduler and lr_scheduler are the same argument. Give one of them.")
    return lr_scheduler if scheduler is None else scheduler, settings


def _can_step(scheduler: Any) -> bool:
    return callable(getattr(scheduler, "step", None))


def workspace_folder(settings: Any) -> Path | None:
    """Return the folder that pytracking's `load_pretrained` looks in, if the settings name one."""
    workspace = option(None, option(None, settings, "env"), "workspace_dir")
    project = option(None, settings, "project_path")
    if workspace is None or project is None:
        return None
    return Path(os.path.expanduser(workspace), "checkpoints", project)


def run_for(settings: Any) -> Run:
    run = current_run()
    if run is None or run in _started_by_a_trainer:  # as when a notebook's cell runs again
        fallback = None if option(None, settings, "use_gpu", True) else "cpu"
        device = option(None, settings, "device", fallback)
        run = start(**{"device": str(device)} if device else {})
        _started_by_a_trainer.add(run)
    return run


def check_parts(actor: Any, scheduler: Any, freezes_backbone: bool) -> None:
    if not isinstance(getattr(actor, "net", None), torch.nn.Module):
        raise UsageError(
            f"The actor is a {type(actor).__name__} with no module as its `net`. "
            "Pass onward.Actor(net, objective), or a subclass."
        )
    if scheduler is not None and not _can_step(scheduler):
        raise UsageError(
            f"The scheduler is a {type(scheduler).__name__}, which has no step(). "
            "Write Trainer(actor, loaders, optimizer, scheduler, settings=settings)."
        )
    if freezes_backbone and not hasattr(actor.net, "feature_extractor"):
        raise UsageError(
            "freeze_backbone_bn_layers needs net.feature_extractor, which this network lacks. "
            "Override Actor.train to put other layers into evaluation mode."
        )


def take_over(run: Run, given: Any) -> list[Loader]:
    if isinstance(given, Loader | torch.utils.data.DataLoader):
        given = [given]
    named = given.items() if isinstance(given, Mapping) else [(None, each) for each in given]
    loaders: list[Loader] = []
    for key, loader in named:
        name = key or getattr(loader, "name", None)
        if not isinstance(loader, Loader):
            by_default = name.startswith("train") if name else not loaders
            loader = run.loader(loader, name=name, training=getattr(loader, "training", by_default))
        if loader.name != (name or loader.name) or loader.name in [x.name for x in loaders]:
            raise UsageError(f"The loader {name!r} needs one name, and one of its own. Rename it.")
        whole(f"{loader.name}'s epoch_interval", getattr(loader, "epoch_interval", 1), 1)
        loaders.append(loader)
    if loaders and not any(loader.training for loader in loaders):
        raise UsageError("None of the loaders is for training. Set `training = True` on one.")
    return loaders
