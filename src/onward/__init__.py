"""Onward runs a training job to its end."""

from typing import TYPE_CHECKING, Any

from onward.importing import import_quickly

if TYPE_CHECKING:
    from onward.config.registry import register as register
    from onward.data.shards import Shards as Shards
    from onward.errors import CheckpointError as CheckpointError
    from onward.errors import OnwardError as OnwardError
    from onward.errors import UsageError as UsageError
    from onward.loop.compute.result import Result as Result
    from onward.loop.reuse.load import load as load
    from onward.loop.reuse.load_model import load_model as load_model
    from onward.loop.run import Run as Run
    from onward.loop.start import start as start
    from onward.loop.trainer.actor import Actor as Actor
    from onward.loop.trainer.trainer import Trainer as Trainer

# Imported on first use, so that the supervisor and `import onward` stay free of torch.
_HOMES = {
    "Actor": "onward.loop.trainer.actor",
    "CheckpointError": "onward.errors",
    "OnwardError": "onward.errors",
    "Result": "onward.loop.compute.result",
    "Run": "onward.loop.run",
    "Shards": "onward.data.shards",
    "Trainer": "onward.loop.trainer.trainer",
    "UsageError": "onward.errors",
    "load": "onward.loop.reuse.load",
    "load_model": "onward.loop.reuse.load_model",
    "register": "onward.config.registry",
    "start": "onward.loop.start",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    return getattr(import_quickly(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
