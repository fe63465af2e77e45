"""Loads an optimizer's state into its live groups and tensors, also through wrappers and ZeRO.

`Optimizer.load_state_dict` replaces the groups, the state and each tensor in it. But a wrapper, a
scheduler or a variable of the script may refer to any of those, so they are put back afterwards.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from onward.format import NodeKey, Tree
from onward.state.decode import Decoder
from onward.state.encode import Node
from onward.state.file import StoredStateFile
from onward.tensors.distributed.sharding import local_part
from onward.tensors.gradients import inner_optimizers, parameters_of
from onward.tensors.trees import leaves
from onward.tensors.writing import write_into


def load_in_place(value: Any, state: Any) -> None:
    """Call `load_state_dict`, keeping the groups and the state of every optimizer involved."""
    if is_zero(value):
        return _load_share(value, state)
    inner = list(inner_optimizers(value).values())
    holders = [item for item in (value, *inner) if "param_groups" in getattr(item, "__dict__", ())]
    before = [(holder, holder.param_groups, vars(holder).get("state")) for holder in holders]
    value.load_state_dict(state)
    for optimizer in (value, *inner):
        is_stock = getattr(type(optimizer), "load_state_dict", 0) is Optimizer.load_state_dict
        if is_stock and optimizer.state is getattr(value, "state", None) and _is_stock(state):
            _undo_casts(optimizer, state)
    for holder, groups, old_state in before:
        _keep_groups(holder, groups)
        if isinstance(old_state, dict) and isinstance(holder.state, dict):
            _keep_state(holder, old_state)
    return None


def state_tensors(optimizer: Any) -> list[torch.Tensor]:
    """List the tensors in an optimizer's state."""
    state = getattr(optimizer, "state", None)
    found = leaves(list(state.values())) if isinstance(state, dict) else []
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def _is_stock(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() == {"state", "param_groups"}


def _undo_casts(optimizer: Optimizer, state: Any) -> None:
    """Undo torch's cast of the state to each parameter's type, which also mangles text."""
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for number, parameter in zip(saved["params"], group["params"], strict=True):
            for key, item in state["state"].get(number, {}).items():
                loaded = optimizer.state[parameter].get(key, item)
                if isinstance(item, str):
                    optimizer.state[parameter][key] = item
                elif isinstance(item, torch.Tensor) and item.dtype != loaded.dtype:
                    optimizer.state[parameter][key] = item.to(loaded.device)


def _keep_groups(optimizer: Any, groups: Any) -> None:
    if optimizer.param_groups is groups or len(optimizer.param_groups) != len(groups):
        return
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        if old is not new:
            old.clear()
            old.update(new)
    optimizer.param_groups = groups


def _keep_state(optimizer: Any, old: dict[Any, Any]) -> None:
    if optimizer.state is old:
        return
    # A tensor that shares its memory with a weight, or with one that is written, must be replaced.
    # So must one that a loaded tensor has been decoded into, unless that is its own successor.
    taken = set(map(_address, [*parameters_of(optimizer), *state_tensors(optimizer)]))
    kept: dict[int, torch.Tensor] = {}

    def merged(live: Any, loaded: Any) -> Any:
        if isinstance(live, dict) and isinstance(loaded, dict) and live is not loaded:
            items = {key: merged(live.get(key), item) for key, item in loaded.items()}
            live.clear()
            live.update(items)
            return live
        if _is_alike(live, loaded) and id(loaded) not in kept:
            if _address(live) == _address(loaded):
                kept[id(loaded)] = live
            elif _address(live) not in taken:
                taken.add(_address(live))
                kept[id(loaded)] = live if write_into(live, loaded) else loaded
        return kept.get(id(loaded), loaded)

    optimizer.state = merged(old, optimizer.state)


def _is_alike(live: Any, loaded: Any) -> bool:
    if not (isinstance(live, torch.Tensor) and type(live) is type(loaded)):
        return False
    is_dense = live.layout == loaded.layout == torch.strided
    return is_dense and _form(live) == _form(loaded)


def _form(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _address(tensor: torch.Tensor) -> int:
    tensor = local_part(tensor)
    has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_dense = has_memory and tensor.layout == torch.strided
    return tensor.data_ptr() if is_dense else id(tensor)


# `ZeroRedundancyOptimizer`: each rank has the state of some parameters, which is its *share*.


def is_zero(value: object) -> bool:
    """Tell whether this is a `ZeroRedundancyOptimizer`, without the slow import of its module."""
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(value, module.ZeroRedundancyOptimizer)


def share_of(zero: Any) -> dict[str, Any]:
    """Return an ordinary optimizer's `state_dict`, with the state of this rank's share alone."""
    held = zero.optim.state
    state = {number: held[p] for number, p in enumerate(parameters_of(zero)) if p in held}
    return {"state": state, "param_groups": Optimizer.state_dict(zero)["param_groups"]}


def read_other_shares(
    file: StoredStateFile, name: str, zero: Any, device: torch.device | None
) -> dict[int, Any]:
    """Read what the ranks beyond 0 stored of this rank's share, or with no `zero` of all."""
    found: dict[int, Any] = {}
    for other in file.of_each_rank[1:]:
        decoder = Decoder(other.tree, other.tensor, device)
        if node := other.tree.get(Tree.OPTIMIZER_SHARES, {}).get(name):
            found |= _read_share(decoder, node, zero)
    return found


def read_first_share(decoder: Decoder, node: Node, zero: Any) -> Any:
    """Read the groups from rank 0's file, and what that rank stored of this rank's share."""
    return {
        key: _read_share(decoder, item, zero) if key == "state" else decoder.decode(item)
        for key, item in decoder.follow(node)[NodeKey.VALUE]
    }


def _read_share(decoder: Decoder, node: Node, zero: Any) -> dict[int, Any]:
    pairs = decoder.follow(node)[NodeKey.VALUE]
    if zero:
        wanted = set(_numbers_in_share(zero))
        pairs = [pair for pair in pairs if pair[0] in wanted]
        decoder.offer(decoder.pairs(node, share_of(zero)["state"]))
    return {number: decoder.decode(item) for number, item in pairs}


def _numbers_in_share(zero: Any) -> list[int]:
    numbers = {id(parameter): number for number, parameter in enumerate(parameters_of(zero))}
    return [numbers[id(parameter)] for parameter in parameters_of(zero.optim)]


def _load_share(zero: Any, state: Mapping[str, Any]) -> None:
    """Load the groups, and of the state what falls to this rank, however many there were."""
    sizes = [len(group["params"]) for group in state["param_groups"]]
    if sizes != [len(group["params"]) for group in zero.param_groups]:
        raise ValueError(f"its groups had {sizes} parameters")
    local_groups = zero.optim.state_dict()["param_groups"]
    for group, local, saved in zip(
        zero.param_groups, local_groups, state["param_groups"], strict=True
    ):
        settings = {k: v for k, v in saved.items() if k not in ("params", "param_names")}
        group.update(settings)
        local.update(settings)
    numbers = enumerate(_numbers_in_share(zero))
    share = {own: state["state"][number] for own, number in numbers if number in state["state"]}
    load_in_place(zero.optim, {"state": share, "param_groups": local_groups})
