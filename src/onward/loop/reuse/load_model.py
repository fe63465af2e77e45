"""`onward.load_model`: a network from a checkpoint alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError, UsageError
from onward.frameworks.reuse.constructors import rebuild, registered_for
from onward.frameworks.reuse.fitting import Weights, put_weights
from onward.loop.reuse.load import read
from onward.loop.reuse.sources import main_field, only_modules, origin, weights_of
from onward.store.choosing import Choice, Source


def load_model(
    source: Source,
    /,
    *,
    name: str | None = None,
    epoch: int | None = None,
    step: int | None = None,
    field: str | None = None,
    constructor: Callable[..., Any] | None = None,
    **arguments: Any,
) -> nn.Module:
    """Build a network as it was built for training, with its weights, on the CPU, in eval mode.

    The checkpoint is chosen as by `onward.load`, and `field` is the tracked name. The network's
    class or factory must be registered already, or be given as `constructor`. Other keywords
    replace recorded arguments.
    """
    if constructor is not None and not callable(constructor):
        raise UsageError(f"constructor is {constructor!r}; expected a class or a function.")
    loaded = read(source, Choice(name, epoch, step), only_modules)
    field = main_field(loaded, field)
    weights, where = weights_of(loaded)[field], origin(loaded.path, field)
    record = loaded._constructors.get(field)
    if constructor is None:
        if record is None:
            raise UsageError(
                f"Nothing records how {where} was built. Pass its class as constructor, with "
                "the arguments as keywords. A class with @onward.register is recorded in training."
            )
        constructor = registered_for(record)
    model = rebuild(record or {"args": [], "kwargs": {}}, constructor, arguments)
    if not isinstance(model, nn.Module):
        raise UsageError(f"The constructor made a {type(model).__name__}, not a torch module.")
    _widen(model, weights)
    fit = put_weights(model, weights, where)
    # Files from before PyTorch 0.4.1 lack this counter, which no output depends on.
    if any(not key.endswith("num_batches_tracked") for key in fit.missing):
        raise CheckpointError(
            f"The weights of {where} do not fill {type(model).__name__}: {fit}\n"
            "Give the arguments that it was trained with. To start a larger model, use --weights."
        )
    return model.eval()


def _widen(model: nn.Module, weights: Weights) -> None:
    """A network that the script turned to float64 must not be rounded to what its class makes."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        is_double = getattr(weights.get(key), "dtype", None) == torch.float64
        if is_double and tensor.is_floating_point():
            tensor.data = tensor.data.double()
