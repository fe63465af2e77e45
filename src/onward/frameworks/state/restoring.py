"""The quick way for a module's weights out of a snapshot."""

import collections
from typing import Any

from torch import nn

from onward.frameworks.modules import is_lazy, load_module
from onward.frameworks.state.decoding import Decoder
from onward.frameworks.state.encoding import Node
from onward.frameworks.state.stateful import misfit


def restore_module(module: nn.Module, node: Node, name: str, decoder: Decoder) -> None:
    """Copy weights straight from the snapshot into the module, with no copy in between."""
    if not isinstance(node, dict) or node["t"] not in ("ordered", "dict"):
        raise misfit(name, "it is no module there")
    _fill_empty_buffers(module, dict(node["v"]), decoder)
    live = module.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state: Any = collections.OrderedDict()
    state._metadata = node.get("metadata")
    stored_names = {}
    for key, item in node["v"]:
        item = decoder.follow(item)
        if id(live.get(key)) in own and isinstance(item, dict) and item["t"] == "tensor":
            state[key], stored_names[item["v"]] = decoder.view(item), key
        else:
            state[key] = decoder.decode(item)
    load_module(module, state, name)
    # Whatever shared a tensor with the module shall share it again.
    decoder.tensors |= {stored: live[key] for stored, key in stored_names.items()}


def _fill_empty_buffers(module: nn.Module, nodes: dict[str, Node], decoder: Decoder) -> None:
    """A buffer that begins as None or empty, such as a memory bank, gets its shape in training."""
    for prefix, part in module.named_modules():
        for key, buffer in part._buffers.items():
            node = nodes.get(f"{prefix}.{key}".lstrip("."))
            if node and (buffer is None or (not is_lazy(buffer) and not buffer.numel())):
                part._buffers[key] = decoder.decode(node)
