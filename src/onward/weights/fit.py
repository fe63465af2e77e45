"""Compares weights from elsewhere with a module's, and copies them in."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError
from onward.store.foreign.pickles import StandIn
from onward.tensors.modules import is_lazy, unwrap, with_plain_keys
from onward.tensors.torch_private import STATE_DICT_METADATA
from onward.weights import pretrained

Weights = Mapping[str, Any]

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_MOST_LISTED = 10


@dataclass(frozen=True)
class Fit:
    """Lists how weights fit a module. All but the extra ones go by their names in the module."""

    loaded: Mapping[str, str]  # to the name in the source
    missing: Sequence[str]
    extra: Sequence[str]
    misshapen: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # in the source, in the module
    # Those of the extra ones whose whole layer the module lacks, unlike an old layer's mask.
    of_other_layers: Sequence[str]
    is_of_transformers: bool  # whose models are made to load from a part of a file

    @property
    def usable(self) -> bool:
        """Accept missing and extra tensors, but no misshapen ones, and no other network's.

        The source is taken for another network if the module lacks the layers for half of it.
        """
        is_other = len(self.of_other_layers) >= len(self.loaded) and not self.is_of_transformers
        return bool(self.loaded) and not self.misshapen and not is_other

    def __str__(self) -> str:
        shapes = [
            f"{key}: {there} in the source, {here} in the model"
            for key, (there, here) in self.misshapen.items()
        ]
        groups = {"missing": self.missing, "extra": self.extra, "misshapen": shapes}
        counts = ", ".join(f"{len(items)} {kind}" for kind, items in groups.items())
        lines = [f"{len(self.loaded)} tensors fit, {counts}"]
        for kind, items in groups.items():
            lines += [f"  {kind} {item}" for item in items[:_MOST_LISTED]]
            if len(items) > _MOST_LISTED:
                lines.append(f"  and {len(items) - _MOST_LISTED} more {kind}")
        return "\n".join(lines)


def is_weights(value: object) -> bool:
    """Tell whether a value of another tool's file looks like a module's `state_dict`."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    entries = [item for key, item in value.items() if not key.endswith("_extra_state")]
    return bool(entries) and all(isinstance(item, torch.Tensor) for item in entries)


def plain_weights(value: Any) -> Any:
    """Return a `state_dict` without its wrappers' prefixes, also of a module pickled whole.

    Any other value is returned as it is.
    """
    if isinstance(value, StandIn) and "_parameters" in value and "_modules" in value:
        value = collections.OrderedDict(_pickled_tensors(value, ""))
    while is_weights(value) and (prefix := _common_wrapper(value)):
        versions = getattr(value, STATE_DICT_METADATA, None) or {}
        value = collections.OrderedDict((k.removeprefix(prefix), v) for k, v in value.items())
        vars(value)[STATE_DICT_METADATA] = {
            key[len(prefix) :]: item
            for key, item in versions.items()
            if f"{key}.".startswith(prefix)
        }
    return with_plain_keys(value) if is_weights(value) else value


def _common_wrapper(weights: Weights) -> str | None:
    prefixes = (f"{name}." for name in _WRAPPERS)
    return next((p for p in prefixes if all(key.startswith(p) for key in weights)), None)


def _pickled_tensors(module: StandIn, prefix: str) -> list[tuple[str, Any]]:
    own = {**module["_parameters"], **module["_buffers"]}
    private = module.get("_non_persistent_buffers_set", ())
    found = [(prefix + k, v.detach()) for k, v in own.items() if v is not None and k not in private]
    for name, child in module["_modules"].items():
        found += [] if child is None else _pickled_tensors(child, f"{prefix}{name}.")
    return found


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def compare(module: nn.Module, weights: Weights) -> Fit:
    """Match the names as they are, else without wrappers, else as Transformers and PEFT would."""
    module = unwrap(module)
    live = module.state_dict(keep_vars=True)
    names = {key: key for key in live if key in weights}
    spare = {_bare(key): key for key in weights if key not in live}
    for key in live:
        if key not in names and _bare(key) in spare:
            names[key] = spare.pop(_bare(key))
    for key, spellings in pretrained.names_in_files(module, live).items() if spare else ():
        if key not in names and (found := [name for name in spellings if name in spare]):
            names[key] = spare[found[0]]
    shapes = {
        key: (tuple(getattr(weights[name], "shape", ())), tuple(live[key].shape))
        for key, name in names.items()
        if isinstance(live[key], torch.Tensor)
        and not is_lazy(live[key])
        and not key.endswith("_extra_state")
    }
    misshapen = {key: pair for key, pair in shapes.items() if pair[0] != pair[1]}
    # A file may hold a tied weight under only one of its names.
    filled, used = {id(live[key]) for key in names}, set(names.values())
    extra = [key for key in weights if key not in used]
    layers = {_bare(name) for name, _ in module.named_modules(remove_duplicate=False)}
    return Fit(
        loaded={key: name for key, name in names.items() if key not in misshapen},
        missing=[key for key in live if id(live[key]) not in filled],
        extra=extra,
        misshapen=misshapen,
        of_other_layers=[key for key in extra if _bare(key).rpartition(".")[0] not in layers],
        is_of_transformers=bool(pretrained.models_in(module)),
    )


def in_layout_of(module: nn.Module, weights: Weights) -> Weights:
    """Return the weights as Transformers converts them for its model, if more of them then fit."""
    models = list(pretrained.models_in(unwrap(module)).values())
    if len(models) != 1 or not ((fit := compare(module, weights)).missing and fit.extra):
        return weights
    converted = pretrained.converted(models[0], weights)
    return converted if len(compare(module, converted).missing) < len(fit.missing) else weights


def put_weights(
    module: nn.Module, weights: Weights, origin: str, *, allow_extra: bool = False
) -> Fit:
    """Copy the weights in. If they do not fit, raise and change nothing."""
    fit = compare(module, weights)
    module = unwrap(module)
    if not fit.usable or (fit.extra and not allow_extra):
        raise misfit(fit, origin, type(module).__name__)
    state = collections.OrderedDict((key, weights[name]) for key, name in fit.loaded.items())
    # The names are the module's present ones, so no layer should convert from an older version.
    vars(state)[STATE_DICT_METADATA] = getattr(module.state_dict(), STATE_DICT_METADATA, None)
    try:
        module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise CheckpointError(f"The weights of {origin} cannot be loaded: {error}") from None
    return fit


def misfit(fit: Fit, origin: str, target: str) -> CheckpointError:
    advice = (
        "Build the model as the source's was built, or pick the tensors that you want from "
        "onward.load and pass them to load_state_dict."
    )
    if not fit.loaded and any(key.startswith(pretrained.ADAPTER_PREFIX) for key in fit.extra):
        advice = "They are a PEFT adapter's. Give the model that adapter with peft.get_peft_model."
    return CheckpointError(f"The weights of {origin} do not fit {target}: {fit}\n{advice}")
