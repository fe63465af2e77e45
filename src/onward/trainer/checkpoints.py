"""Loads a checkpoint, Onward's or another tool's, into the parts of a trainer."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.errors import CheckpointError, UsageError, suggestion
from onward.format import ConstructorKey
from onward.state.objects import load_into
from onward.tensors.modules import unwrap
from onward.trainer.statistics import LEARNING_RATE
from onward.weights.fit import compare, misfit, put_weights
from onward.weights.pytracking_files import live_constructor
from onward.weights.sources import Loaded, finished_epochs, main_field, origin, weights_of

EPOCH = "epoch"
_SPELLINGS = {
    "optimizer": ("optimizer", "optimizer_state_dict"),
    "scheduler": ("scheduler", "lr_scheduler", "scheduler_state_dict"),
}
# pytracking's recipes leave these out by name. They are never loaded as fields.
_NEVER_LOADED = ("settings", "constructor", "net_type", "actor_type", "net_info")


def reload(
    parts: Mapping[str, Any],
    loaded: Loaded,
    fields: Collection[str] | None,
    ignore_fields: Collection[str] | None,
    intervals: Mapping[str, int],
) -> int | None:
    """Load the chosen parts. Returns the finished epochs, if they are among the fields.

    `intervals` has each loader's `epoch_interval`.
    """
    epoch = finished_epochs(loaded)
    present = [*parts, EPOCH]
    ignored = _fields(ignore_fields, [*present, "scheduler", *_NEVER_LOADED])
    wanted = present if fields is None else _fields(fields, [*present, *_NEVER_LOADED])
    wanted = [field for field in wanted if field in present and field not in ignored]
    keys = {f: next((k for k in _SPELLINGS.get(f, [f]) if loaded.get(k)), None) for f in wanted}
    found = {field: loaded[key] for field, key in keys.items() if key and field != EPOCH}
    if fields is not None and (lacking := set(wanted) - {*found, "net", EPOCH}):
        raise CheckpointError(
            f"{loaded.path} has no {', '.join(sorted(lacking))}. Leave that out of the fields."
        )
    if "net" in wanted:
        load_net(parts["net"], loaded)
    for field, state in found.items():
        if field != "net":
            state = _histories(state, epoch, intervals) if field == "stats" else state
            load_into(parts[field], state, field, ())
    if EPOCH not in wanted:
        return None
    if "scheduler" in parts and "scheduler" not in found:
        _advance(parts["scheduler"], epoch, rates_are_loaded="optimizer" in found)
    return epoch


def load_net(net: nn.Module, loaded: Loaded) -> None:
    """Load the network strictly, since a tensor that kept its random values would go unnoticed."""
    field, name = main_field(loaded, None), type(unwrap(net)).__name__
    if loaded.get("net_type", name) != name:
        raise CheckpointError(
            f"{loaded.path} holds a {loaded['net_type']}, and the network is a {name}. "
            "To begin with the weights of another class, use --weights."
        )
    weights = weights_of(loaded)[field]
    if (fit := compare(net, weights)).missing:
        raise misfit(fit, origin(loaded.path, field), name)
    put_weights(net, weights, origin(loaded.path, field))


def load_attributes(net: nn.Module, loaded: Loaded, with_constructor: bool) -> None:
    """Give the network the `info`, and if asked the `constructor`, that pytracking's have."""
    attributes = vars(unwrap(net))
    record = loaded._constructors.get("net") or {}
    if with_constructor and ConstructorKey.FUNCTION in record:
        attributes["constructor"] = live_constructor(record)
    if (info := record.get(ConstructorKey.INFO, loaded.get("net_info"))) is not None:
        attributes["info"] = info


def _fields(given: Collection[str] | None, known: list[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    names = ["scheduler" if name == "lr_scheduler" else name for name in names]
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known) or f" There are: {', '.join(known)}."
            raise UsageError(f"The trainer has no field {name!r}.{hint}")
    return names


def _histories(
    stats: Mapping[str, Any], epoch: int, intervals: Mapping[str, int]
) -> dict[str, Any]:
    """Keep only the histories, since the epoch that a checkpoint interrupts is begun anew."""
    return {
        loader: _with_epochs(averages or {}, epoch, intervals.get(loader, 1))
        for loader, averages in stats.items()
    }


def _with_epochs(averages: Mapping[str, Any], epoch: int, interval: int) -> dict[str, Any]:
    """Say which epochs each of a loader's histories holds, which pytracking's files do not.

    A history ends with the loader's latest pass. It is short if its name first appeared later.
    """
    lengths = [len(each["history"]) for n, each in averages.items() if LEARNING_RATE not in n]
    passes = max(lengths, default=0)
    if passes and passes != epoch // interval:  # The loader had another interval then.
        interval = max(epoch // passes, 1)
    found = {}
    for name, average in averages.items():
        history, epochs = list(average["history"]), list(average.get("epochs", ()))
        every = 1 if LEARNING_RATE in name else interval
        last = epochs[0] - every if epochs else epoch - epoch % every
        earlier = [last - every * back for back in reversed(range(len(history) - len(epochs)))]
        found[name] = {"history": history, "epochs": earlier + epochs}
    return found


def _advance(scheduler: Any, epoch: int, rates_are_loaded: bool) -> None:
    """Bring a scheduler whose own state was not loaded to the epoch."""
    if rates_are_loaded or isinstance(scheduler, ReduceLROnPlateau):
        scheduler.last_epoch = epoch
        return
    with warnings.catch_warnings(action="ignore"):  # of steps before the optimizer's first
        for _ in range(epoch - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()
