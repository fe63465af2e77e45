"""Torch modules: their state beyond `state_dict`, and guarding their buffers and modes."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError
from onward.format import Hidden
from onward.tensors import torch_private
from onward.tensors.torch_private import (
    COMPILED_CHILD,
    STATE_DICT_METADATA,
    non_persistent_buffers,
    own_buffers,
    own_parameters,
)
from onward.tensors.trees import map_tensors
from onward.tensors.writing import write_into

_MOST_LISTED = 10
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


def is_lazy(value: object) -> bool:
    """Tell whether this is a weight of a lazy layer that has not run, and so has no values."""
    return issubclass(type(value), _LAZY)  # `isinstance` would call their metaclass.


def unwrap(module: Any) -> Any:
    """Return the module inside DDP or `torch.compile`, whose keys have no wrapper's prefix."""
    dynamo = sys.modules.get(torch_private.COMPILED_WRAPPER_MODULE)
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif dynamo and isinstance(module, dynamo.OptimizedModule):
            module = torch_private.uncompiled(module)
        else:
            return module


def plain_key(key: Any) -> Any:
    """Return a weight's or a layer's name as it would be if no child were compiled."""
    if not (isinstance(key, str) and COMPILED_CHILD in key):
        return key
    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD)


def with_plain_keys(state: Any) -> Any:
    """Return a module's `state_dict` with the keys that it would have if no child were compiled."""
    if not isinstance(state, Mapping) or all(plain_key(key) is key for key in state):
        return state
    return _renamed(state, plain_key)


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = collections.OrderedDict((rename(key), value) for key, value in state.items())
    if versions := getattr(state, STATE_DICT_METADATA, None):
        vars(renamed)[STATE_DICT_METADATA] = {rename(k): item for k, item in versions.items()}
    return renamed


def _with_keys_of(module: nn.Module, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Spell the keys as this module does, whichever children are compiled here or were there."""
    state: Mapping[str, Any] = with_plain_keys(saved)
    # The module inside a wrapper comes after it, and so takes their common name.
    layers = {plain_key(name): name for name, _ in module.named_modules(remove_duplicate=False)}
    if all(plain == name for plain, name in layers.items()):
        return state

    def rename(key: str) -> str:
        layer = key
        while layer not in layers:
            layer = layer.rpartition(".")[0]
        return f"{layers[layer]}{key.removeprefix(layer)}"

    return _renamed(state, rename)


def load_module(module: nn.Module, state: Mapping[str, Any], path: str) -> None:
    """Load a `state_dict`, or raise an error that lists what does not fit."""
    state = _with_keys_of(module, state)
    if not (problems := _load(module, state)):
        return
    present = module.state_dict(keep_vars=True)
    found = differences(with_plain_keys(state), with_plain_keys(present)) or problems
    listed = "".join(f"\n  {line}" for line in found[:_MOST_LISTED])
    if len(found) > _MOST_LISTED:
        listed += f"\n  and {len(found) - _MOST_LISTED} more"
    raise CheckpointError(
        f"{path} does not fit the checkpoint:{listed}\n"
        "Undo the change to the model or its config, or begin a new run."
    )


def _load(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Load all that fits, and describe the rest."""
    present = module.state_dict(keep_vars=True)
    for key, value in state.items():
        # Torch's own copy refuses a compressed tensor with another number of values.
        if getattr(value, "layout", torch.strided) != torch.strided and key in present:
            write_into(present[key], value)
    rest = _renamed(state, lambda key: key)
    try:
        for key in _take_quantization_scales(module, state):
            del rest[key]
        missing, unexpected = module.load_state_dict(rest, strict=False)
    except RuntimeError as error:
        return [str(error)]
    present = module.state_dict(keep_vars=True)
    # A module may save keys that it does not load, and ask for keys that it does not save.
    for key in unexpected:
        if isinstance(present.get(key), torch.Tensor) and isinstance(state.get(key), torch.Tensor):
            write_into(present[key], state[key])
    missing = [key for key in missing if key in present and not is_lazy(present[key])]
    unexpected = [key for key in unexpected if key not in present]
    return [
        *(f"{key} is missing from the checkpoint" for key in missing),
        *(f"{key} is unknown to the model" for key in unexpected),
    ]


def _take_quantization_scales(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Load the scales of bitsandbytes' layers, and list their keys.

    Its 4-bit layers never load theirs, and its 8-bit layers only before their first forward pass.
    """
    library = sys.modules.get("bitsandbytes")
    taken: list[str] = []
    for name, layer in module.named_modules() if library else ():
        prefix, weight = f"{name}.".lstrip("."), own_parameters(layer).get("weight")
        if (scales := getattr(weight, "quant_state", None)) is not None:
            keys = [f"{prefix}weight.{key}" for key in scales.as_dict(packed=True)]
            if all(key in state for key in keys):
                saved = scales.from_dict({key: state[key] for key in keys}, scales.absmax.device)
                if saved.shape != scales.shape:  # The packed weights do not show it.
                    raise RuntimeError(
                        f"{prefix}weight: {tuple(saved.shape)} in the checkpoint, "
                        f"{tuple(scales.shape)} in the model"
                    )
                vars(scales).update(vars(saved))
                taken += keys
        elif hasattr(weight, "SCB") and (key := f"{prefix}SCB") in state:
            scales = layer.state_dict(keep_vars=True).get("SCB")
            if scales is not None and write_into(scales, state[key]):
                taken.append(key)
    return taken


def differences(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """Describe each key that one side lacks, or whose shapes differ."""

    def shape(state: Mapping[str, Any], key: str) -> object:
        return tuple(getattr(state[key], "shape", ())) if key in state else "absent"

    keys = [key for key in {**present, **saved} if not is_lazy(present.get(key))]
    shapes = [(key, shape(saved, key), shape(present, key)) for key in keys]
    return [f"{key}: {a} in the checkpoint, {b} in the model" for key, a, b in shapes if a != b]


def hidden_state(module: nn.Module) -> dict[str, Any]:
    """Return what `state_dict` leaves out: modes, frozen weights and non-persistent buffers."""
    evaluating, frozen, buffers = [], [], {}
    for name, part in _plainly_named(module).items():
        if not part.training:
            evaluating.append(name)
        frozen += [f"{name}.{k}" for k, p in own_parameters(part).items() if _is_frozen(p)]
        for key in sorted(non_persistent_buffers(part)):
            buffers[f"{name}.{key}"] = own_buffers(part).get(key)
    return {Hidden.EVALUATING: evaluating, Hidden.FROZEN: frozen, Hidden.BUFFERS: buffers}


def _plainly_named(module: nn.Module) -> dict[str, nn.Module]:
    """Return the layers by name, each compiled one in place of its wrapper."""
    return {plain_key(name): part for name, part in module.named_modules()}


def _is_frozen(parameter: nn.Parameter | None) -> bool:
    return parameter is not None and not parameter.requires_grad


def load_hidden_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load what `hidden_state` gave."""
    evaluating = set(map(plain_key, state[Hidden.EVALUATING]))
    frozen = set(map(plain_key, state[Hidden.FROZEN]))
    buffers = with_plain_keys(state[Hidden.BUFFERS])
    for name, part in _plainly_named(module).items():
        part.training = name not in evaluating
        for key, parameter in own_parameters(part).items():
            if parameter is not None and not is_lazy(parameter):
                parameter.requires_grad_(f"{name}.{key}" not in frozen)
        for key in non_persistent_buffers(part):
            present = own_buffers(part).get(key)
            saved = buffers.get(f"{name}.{key}", present)
            if present is None or saved is None:
                own_buffers(part)[key] = saved
            elif present.shape == saved.shape and present.layout == saved.layout == torch.strided:
                present.detach().copy_(saved)
            elif not write_into(present, saved):
                own_buffers(part)[key] = saved.to(present.device)


@contextlib.contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Switch to evaluation, then give each submodule its own mode back."""
    modules = list(modules)
    modes = [(part, part.training) for module in modules for part in module.modules()]
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        for module in modules:
            module.train()  # Some modules, such as merged adapters, act on this call.
        for part, training in modes:
            part.training = training


@contextlib.contextmanager
def lone_sample_norms(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Let batch norm use its running statistics where one sample gives it one value a channel."""
    switched = []

    def switch(norm: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if norm.training and inputs[0].dim() > 1 and inputs[0].numel() == inputs[0].shape[1]:
            norm.training = False
            switched.append(norm)

    parts = {part for module in modules for part in module.modules()}
    norms = [part for part in parts if isinstance(part, torch_private.BatchNorm)]
    norms = [norm for norm in norms if not isinstance(norm, nn.SyncBatchNorm)]
    hooks = [norm.register_forward_pre_hook(switch) for norm in norms]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for norm in switched:
            norm.training = True


@contextlib.contextmanager
def silenced(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Make backward passes through the modules run as usual, but add zero to each gradient."""

    def mute(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() + 0 * tensor if tensor.requires_grad else tensor

    hooks = [m.register_forward_hook(lambda _, __, out: map_tensors(mute, out)) for m in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class BufferSlots:
    """Where some modules keep their buffers. A forward pass may put a new tensor into a slot."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        parts = dict.fromkeys(part for module in modules for part in module.modules())
        self.each = [(own_buffers(part), key) for part in parts for key in own_buffers(part)]

    def present(self) -> list[torch.Tensor]:
        """List the buffers that the modules hold now."""
        held = (owner[key] for owner, key in self.each)
        return [buffer for buffer in held if buffer is not None and not is_lazy(buffer)]
