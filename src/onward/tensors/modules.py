"""Torch modules: their state beyond `state_dict`, and guarding their buffers and modes."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError
from onward.format import Hidden
from onward.tensors import torch_private
from onward.tensors.torch_private import non_persistent_buffers, own_buffers, own_parameters
from onward.tensors.trees import map_tensors

_MOST_LISTED = 10


def is_lazy(value: object) -> bool:
    """Tell whether this is a weight of a lazy layer that has not run, and so has no values."""
    return isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer)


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


def load_module(module: nn.Module, state: Mapping[str, Any], path: str) -> None:
    """Load a `state_dict`, or raise an error that lists what does not fit."""
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
        present = module.state_dict(keep_vars=True)
        if not unexpected and all(is_lazy(present.get(key)) for key in missing):
            return
        problem = ""
    except RuntimeError as error:
        problem = f"\n  {error}"
    found = differences(state, module.state_dict(keep_vars=True))
    listed = "".join(f"\n  {line}" for line in found[:_MOST_LISTED]) or problem
    if len(found) > _MOST_LISTED:
        listed += f"\n  and {len(found) - _MOST_LISTED} more"
    raise CheckpointError(
        f"{path} does not fit the checkpoint:{listed}\n"
        "Undo the change to the model or its config, or begin a new run."
    )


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
    for name, part in module.named_modules():
        if not part.training:
            evaluating.append(name)
        frozen += [f"{name}.{k}" for k, p in own_parameters(part).items() if _is_frozen(p)]
        for key in sorted(non_persistent_buffers(part)):
            buffers[f"{name}.{key}"] = own_buffers(part).get(key)
    return {Hidden.EVALUATING: evaluating, Hidden.FROZEN: frozen, Hidden.BUFFERS: buffers}


def _is_frozen(parameter: nn.Parameter | None) -> bool:
    return parameter is not None and not parameter.requires_grad


def load_hidden_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    evaluating, frozen = set(state[Hidden.EVALUATING]), set(state[Hidden.FROZEN])
    for name, part in module.named_modules():
        part.training = name not in evaluating
        for key, parameter in own_parameters(part).items():
            if parameter is not None and not is_lazy(parameter):
                parameter.requires_grad_(f"{name}.{key}" not in frozen)
        for key in non_persistent_buffers(part):
            present = own_buffers(part).get(key)
            saved = state[Hidden.BUFFERS].get(f"{name}.{key}", present)
            if present is None or saved is None:
                own_buffers(part)[key] = saved
            elif present.shape == saved.shape:
                present.detach().copy_(saved)
            else:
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
