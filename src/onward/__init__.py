"""Onward runs a training job to its end."""

from typing import TYPE_CHECKING, Any

from onward.importing import import_quickly

if TYPE_CHECKING:
    from onward.config.registry import register as register
    from onward.data.shards import Shards as Shards
    from onward.errors import CheckpointError as CheckpointError
    from onward.errors import OnwardError as OnwardError
    from onward.errors import UsageError as UsageError
    from onward.step.result import Result as Result
    from onward.trainer.actor import Actor as Actor
    from onward.trainer.trainer import Trainer as Trainer
    from onward.worker.load import load as load
    from onward.worker.load import load_model as load_model
    from onward.worker.run import Run as Run
    from onward.worker.start import start as start

# Imported on first use, so that the supervisor and `import onward` stay free of torch.
_HOMES = {
    "Actor": "onward.trainer.actor",
    "CheckpointError": "onward.errors",
    "OnwardError": "onward.errors",
    "Result": "onward.step.result",
    "Run": "onward.worker.run",
    "Shards": "onward.data.shards",
    "Trainer": "onward.trainer.trainer",
    "UsageError": "onward.errors",
    "load": "onward.worker.load",
    "load_model": "onward.worker.load",
    "register": "onward.config.registry",
    "start": "onward.worker.start",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    return getattr(import_quickly(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
