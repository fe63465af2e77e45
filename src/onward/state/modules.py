"""Restores a tracked module's weights in place, also those that training has resized.

A tensor whose shape differs from the saved one was either resized by training, or the user has
changed the model. The shapes that the script *declared*, which are those at the loop's beginning,
tell which: training leaves them alone.
"""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from onward.format import NodeKey, NodeKind
from onward.state.decode import Decoder
from onward.state.encode import Node
from onward.state.objects import misfit
from onward.tensors.distributed.sharding import is_sharded
from onward.tensors.modules import is_lazy, load_module, plain_key, with_plain_keys
from onward.tensors.torch_private import STATE_DICT_METADATA, own_buffers
from onward.tensors.writing import write_into_new_pages

Form = tuple[torch.Size, torch.dtype]
# By key: the form that was declared, if any, then the present one and its strides.
Resized = dict[str, tuple[Form | None, Form, tuple[int, ...] | None]]


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers by name."""
    named = (*module.named_parameters(), *module.named_buffers())
    return {plain_key(key): tensor for key, tensor in named}


def forms_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Form]:
    """Return the shape and type of each tensor that could be resized."""
    whole = {key: t for key, t in tensors.items() if not is_lazy(t) and not is_sharded(t)}
    return {key: (tensor.shape, tensor.dtype) for key, tensor in whole.items()}


def find_resized(tensors: Mapping[str, torch.Tensor], declared: Mapping[str, Form]) -> Resized:
    """Describe the tensors that no longer have the declared shape and type."""
    return {
        key: (declared.get(key), form, _strides(tensors[key]))
        for key, form in forms_of(tensors).items()
        if declared.get(key) != form
    }


def _strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    is_writable = tensor.layout == torch.strided and 0 not in tensor.stride()
    return tensor.stride() if is_writable else None


def resize(
    tensors: Mapping[str, torch.Tensor], declared: Mapping[str, Form], saved: Resized
) -> None:
    """Give each tensor its saved form, unless the script now declares another than it did then."""
    for key, form in forms_of(tensors).items():
        own = declared.get(key)
        then, wanted, strides = saved.get(key, (own, own, None))
        if then != own or wanted is None or wanted == form:
            continue
        tensor, (shape, dtype) = tensors[key], wanted
        with contextlib.suppress(RuntimeError):  # Loading then says what does not fit.
            if strides is None:
                empty = torch.empty(shape, dtype=dtype, device=tensor.device, layout=tensor.layout)
            else:
                empty = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
            tensor.grad = None
            tensor.data = empty.zero_()


def restore_module(module: nn.Module, node: Node, name: str, decoder: Decoder) -> None:
    """Copy weights straight from the snapshot into the module, with no copy in between."""
    kinds = (NodeKind.ORDERED_DICT, NodeKind.DICT)
    if not isinstance(node, dict) or node[NodeKey.KIND] not in kinds:
        raise misfit(name, "it is no module there")
    nodes = {plain_key(key): decoder.follow(item) for key, item in node[NodeKey.VALUE]}
    _fill_empty_buffers(module, nodes, decoder)
    live = with_plain_keys(module.state_dict(keep_vars=True))
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state: Any = collections.OrderedDict()
    versions = node.get(NodeKey.METADATA)
    setattr(state, STATE_DICT_METADATA, versions and {plain_key(k): versions[k] for k in versions})
    stored_names = {}
    for key, item in nodes.items():
        is_dense = isinstance(item, dict) and item[NodeKey.KIND] == NodeKind.TENSOR
        if is_dense and id(live.get(key)) in own:
            state[key], stored_names[item[NodeKey.VALUE]] = decoder.view(item), key
            if decoder.is_in_new_fork:
                write_into_new_pages(live[key], state[key])
        else:
            state[key] = decoder.decode(item)
    load_module(module, state, name)
    # Whatever shared a tensor with the module shall share it again.
    decoder.tensors |= {stored: live[key] for stored, key in stored_names.items()}


def _fill_empty_buffers(module: nn.Module, nodes: dict[str, Node], decoder: Decoder) -> None:
    """Restore the buffers that begin as None or empty, and get their shape in training."""
    for prefix, part in module.named_modules():
        for key, buffer in own_buffers(part).items():
            node = nodes.get(plain_key(f"{prefix}.{key}").lstrip("."))
            if node and (buffer is None or (not is_lazy(buffer) and not buffer.numel())):
                own_buffers(part)[key] = decoder.decode(node)
