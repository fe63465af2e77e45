"""`onward.load` and `onward.load_model`: a checkpoint, for use outside the run that wrote it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.runs.remote import is_url, read_once, with_urls
from onward.store.select import Choice, Source, locate, split_source
from onward.weights.constructors import rebuild, registered_for
from onward.weights.fit import Weights, in_layout_of, misfit, put_weights
from onward.weights.sources import Loaded as Loaded
from onward.weights.sources import Select, main_field, only_modules, origin, read_source, weights_of
from onward.worker.start import flush_current_run


def load(
    source: Source,
    *,
    name: str | None = None,
    epoch: int | None = None,
    step: int | None = None,
    fields: str | Iterable[str] | None = None,
    ignore_fields: str | Iterable[str] | None = None,
) -> Loaded:
    """Load the newest checkpoint of a run, or one with a name (such as "best"), epoch or step.

    `source` is a run as on the command line, a checkpoint's own folder, or another tool's file or
    folder. `fields` selects keys and `ignore_fields` leaves some out. Tensors are on the CPU.
    Nothing that a file names is imported or called.
    """
    wanted = None if fields is None else _names("fields", fields)
    ignored = _names("ignore_fields", ignore_fields or ())

    def select(present: list[str], modules: list[str]) -> list[str]:
        for field in wanted or ():
            if field not in present:
                names = [str(key) for key in present]
                raise UsageError(
                    f"The checkpoint has no field {field!r}.{suggestion(field, names)} "
                    f"It holds {', '.join(names) or 'nothing'}."
                )
        return [f for f in present if (wanted is None or f in wanted) and f not in ignored]

    return read(source, Choice(name, epoch, step), select)


def read(source: Source, choice: Choice, select: Select) -> Loaded:
    flush_current_run()
    spec, choice = split_source(source, choice)
    place = locate(spec, choice=choice)
    with read_once(place):
        loaded = read_source(place, choice, select)
    if is_url(spec):
        loaded.path = with_urls(loaded.path)
    return loaded


def _names(label: str, given: str | Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{label} is {given!r}; expected a name or a list of names.")
    return names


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
    weights = in_layout_of(model, weights)
    _widen(model, weights)
    # A network that is built from its record has no reason to lack anything.
    fit = put_weights(model, weights, where, allow_extra=record is None)
    if fit.of_other_layers and not fit.is_of_transformers:
        raise misfit(fit, where, type(model).__name__)
    # Files from before PyTorch 0.4.1 lack this counter, which no output depends on.
    if any(not key.endswith("num_batches_tracked") for key in fit.missing):
        raise CheckpointError(
            f"The weights of {where} do not fill {type(model).__name__}: {fit}\n"
            "Give the arguments that it was trained with. To start a larger model, use --weights."
        )
    if fit.extra:
        announce(f"{type(model).__name__} has no use for some weights of {where}: {fit}")
    return model.eval()


def _widen(model: nn.Module, weights: Weights) -> None:
    """Keep float64 weights so, where the script had turned a float32 network to that."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        is_double = getattr(weights.get(key), "dtype", None) == torch.float64
        if is_double and tensor.is_floating_point():
            tensor.data = tensor.data.double()
