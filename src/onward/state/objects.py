"""How each kind of tracked object gives its state, and takes it back in place.

An object with a `state_dict` is asked for that. A tensor, array, container or random generator is
its own state. Any other is a *plain object*, whose attributes are its state.
"""

import collections
import inspect
import types
from collections.abc import Collection, Mapping, MutableMapping, MutableSequence, MutableSet
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from onward.config.registry import RECORD_ATTRIBUTE
from onward.errors import CheckpointError
from onward.format import NESTED_OBJECTS, NodeKey, NodeKind
from onward.state.decode import Decoder, copy_generator
from onward.state.encode import Node, attributes
from onward.tensors.modules import is_lazy, load_module, unwrap
from onward.tensors.seeds import GENERATORS
from onward.tensors.torch_private import STATE_DICT_METADATA, own_buffers
from onward.tensors.trees import map_tree

_IMMUTABLE_TYPE = 1 << 8  # the flag of classes written in C
_IN_PLACE = (torch.Tensor, numpy.ndarray, MutableMapping, MutableSequence, MutableSet, *GENERATORS)


class Proxy:
    """Gives another framework's object a `state_dict` and a `load_state_dict`."""

    original: Any
    stored_class: str  # what a snapshot calls its class
    is_weight = False  # whether its state is one tensor, which has to stay finite

    def declared(self) -> Any:
        """Return the hyperparameters in its state that a script may change on a resume."""


def is_tensorflows(value: object) -> bool:
    """Tell whether this is a variable, a model or the like, without importing TensorFlow."""
    bases = type(value).__mro__
    return any(base.__module__.startswith("tensorflow.python.trackable") for base in bases)


def class_name(value: object) -> str:
    """Return the name under which a snapshot notes a tracked object's class."""
    return value.stored_class if isinstance(value, Proxy) else type(unwrap(value)).__name__


def can_track(value: object) -> bool:
    """Tell whether the value can be restored in place."""
    return _has_state_dict(value) or isinstance(value, _IN_PLACE) or is_plain_object(value)


def members_of(name: str, value: object) -> dict[str, object]:
    """Name each member of a list or dict of modules or the like. Any other value is alone."""
    if isinstance(value, list | tuple | dict) and value and not _has_state_dict(value):
        items = dict(value.items() if isinstance(value, dict) else enumerate(value))
        if all(map(_has_state_dict, items.values())):
            return {f"{name}.{key}": item for key, item in items.items()}
    return {name: value}


def state_of(value: Any, elsewhere: Collection[int]) -> Any:
    """Return the object's state, not copied, less attributes whose `id` is in `elsewhere`."""
    if isinstance(value, LRScheduler):
        return _without_code(value.state_dict())
    if _has_state_dict(value):
        return unwrap(value).state_dict()
    if isinstance(value, _IN_PLACE):
        return value
    state = _own_attributes(value, elsewhere)
    if nested := [name for name, item in state.items() if _is_nested(item)]:
        state |= {name: state_of(state[name], {*elsewhere, id(value)}) for name in nested}
        state[NESTED_OBJECTS] = nested
    return state


def nested_objects(value: Any, path: str, elsewhere: Collection[int]) -> dict[str, Any]:
    """Find the objects within a plain object that are restored in place, by their paths."""
    if _has_state_dict(value) or isinstance(value, _IN_PLACE):
        return {}
    found: dict[str, Any] = {}
    for name, item in _own_attributes(value, elsewhere).items():
        if _is_nested(item) or isinstance(item, GENERATORS):
            inner = f"{path}/{name}"
            found |= {inner: item, **nested_objects(item, inner, {*elsewhere, id(value)})}
    return found


def settings_of(value: Any) -> dict[str, object]:
    """Return those of a plain object's attributes that look like its settings."""
    found = {} if _has_state_dict(value) or isinstance(value, _IN_PLACE) else attributes(value)
    return {k: v for k, v in found.items() if type(v) in (int, float, bool) and v == v}


def load_into(value: Any, state: Any, path: str, elsewhere: Collection[int]) -> None:
    """Load what `state_of` gave into the object, or raise if it does not fit."""
    if isinstance(value, torch.nn.Module):
        load_module(unwrap(value), state, path)
    elif _has_state_dict(value):
        _load_state_dict(value, state, path)
    elif isinstance(value, GENERATORS):
        copy_generator(state, value)
    elif isinstance(value, torch.Tensor | numpy.ndarray):
        if value.shape != state.shape:
            raise misfit(
                path, f"it has shape {tuple(state.shape)} there, {tuple(value.shape)} here"
            )
        target = value.detach() if isinstance(value, torch.Tensor) else value
        target[...] = state
    elif isinstance(value, MutableMapping | MutableSequence | MutableSet):
        container: Any = value
        container.clear()
        if isinstance(value, MutableSequence):
            container.extend(state)
        else:
            container.update(state)
    else:
        _load_attributes(value, dict(state), path, elsewhere)


def misfit(path: str, difference: str) -> CheckpointError:
    """Make the error for an object that differs from the one that was saved."""
    return CheckpointError(
        f"{path} does not fit the checkpoint: {difference}. "
        "Undo the change to the script or its config, or begin a new run."
    )


def _load_state_dict(value: Any, state: Any, path: str) -> None:
    if isinstance(value, LRScheduler):
        state = _with_code(state, value.state_dict())
    groups = getattr(value, "param_groups", None)
    try:
        value.load_state_dict(state)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise misfit(path, f"load_state_dict says {error!r}") from None
    if type(value).load_state_dict is torch.optim.Optimizer.load_state_dict:
        _undo_casts(value, state)
        _keep_groups(value, groups)


def _keep_groups(optimizer: torch.optim.Optimizer, groups: Any) -> None:
    """Put back the groups that loading replaced, as the script may set the rate through one."""
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        old.clear()
        old.update(new)
    optimizer.param_groups = groups


def _undo_casts(optimizer: torch.optim.Optimizer, state: Any) -> None:
    """Undo torch's cast of the state to each parameter's type, which also mangles text."""
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for number, parameter in zip(saved["params"], group["params"], strict=True):
            for key, item in state["state"].get(number, {}).items():
                loaded = optimizer.state[parameter][key]
                if isinstance(item, str):
                    optimizer.state[parameter][key] = item
                elif isinstance(item, torch.Tensor) and item.dtype != loaded.dtype:
                    optimizer.state[parameter][key] = item.to(loaded.device)


def _load_attributes(
    value: Any, state: dict[str, Any], path: str, elsewhere: Collection[int]
) -> None:
    nested = state.pop(NESTED_OBJECTS, [])
    present = _own_attributes(value, elsewhere)
    if new := sorted(present.keys() - state.keys()):
        raise misfit(path, f"its attributes {', '.join(new)} were not saved")
    for name, item in state.items():
        if name not in nested:
            object.__setattr__(value, name, item)
        elif _is_nested(present.get(name)):
            load_into(present[name], item, f"{path}/{name}", {*elsewhere, id(value)})
        else:
            raise misfit(path, f"its attribute {name} must be built before the loop begins")


def _own_attributes(value: object, elsewhere: Collection[int]) -> dict[str, Any]:
    return {
        name: item
        for name, item in attributes(value).items()
        if id(item) not in elsewhere and not _is_code(item) and name != RECORD_ATTRIBUTE
    }


def _has_state_dict(value: object) -> bool:
    return all(
        callable(getattr(type(value), name, 0)) for name in ("state_dict", "load_state_dict")
    )


def _is_nested(value: object) -> bool:
    return _has_state_dict(value) or (is_plain_object(value) and not _is_data(value))


def _is_data(value: object) -> bool:
    """Tell whether the decoder rebuilds the value by itself."""
    kinds = (*_IN_PLACE, tuple, types.SimpleNamespace)
    marks = ("__dataclass_fields__", "_value_", "__fspath__", "denominator")
    return isinstance(value, kinds) or any(hasattr(value, mark) for mark in marks)


def is_plain_object(value: Any) -> bool:
    """Tell whether the attributes are all of the state, as they are not for a file or a lock."""
    if _is_code(value) or not (hasattr(value, "__dict__") or attributes(value)):
        return False
    bases = type(value).__mro__[:-1]
    return all(base is types.SimpleNamespace or _is_written_in_python(base) for base in bases)


def _is_written_in_python(kind: type) -> bool:
    return "__module__" in vars(kind) and not kind.__flags__ & _IMMUTABLE_TYPE


def _is_code(value: object) -> bool:
    is_partial = type(value).__module__ == "functools"
    return inspect.isroutine(value) or is_partial or isinstance(value, type | types.ModuleType)


def _without_code(state: Any) -> Any:
    """Drop the functions that some schedulers put into their state. The script makes them anew."""
    return map_tree(
        lambda leaf: None if _is_code(leaf) else leaf,
        state,
        is_leaf=lambda value: type(value) not in (dict, list),
    )


def _with_code(state: Any, live: Any) -> Any:
    """Put the live scheduler's functions back into a saved state."""
    if type(state) is dict and isinstance(live, Mapping):
        return {key: _with_code(item, live.get(key)) for key, item in state.items()}
    if type(state) is list and type(live) is list and len(state) == len(live):
        return list(map(_with_code, state, live))
    return live if _is_code(live) else state


def restore_module(module: nn.Module, node: Node, name: str, decoder: Decoder) -> None:
    """Copy weights straight from the snapshot into the module, with no copy in between."""
    if not isinstance(node, dict) or node[NodeKey.KIND] not in (
        NodeKind.ORDERED_DICT,
        NodeKind.DICT,
    ):
        raise misfit(name, "it is no module there")
    _fill_empty_buffers(module, dict(node[NodeKey.VALUE]), decoder)
    live = module.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state: Any = collections.OrderedDict()
    setattr(state, STATE_DICT_METADATA, node.get(NodeKey.METADATA))
    stored_names = {}
    for key, item in node[NodeKey.VALUE]:
        item = decoder.follow(item)
        if (
            id(live.get(key)) in own
            and isinstance(item, dict)
            and item[NodeKey.KIND] == NodeKind.TENSOR
        ):
            state[key], stored_names[item[NodeKey.VALUE]] = decoder.view(item), key
        else:
            state[key] = decoder.decode(item)
    load_module(module, state, name)
    # Whatever shared a tensor with the module shall share it again.
    decoder.tensors |= {stored: live[key] for stored, key in stored_names.items()}


def _fill_empty_buffers(module: nn.Module, nodes: dict[str, Node], decoder: Decoder) -> None:
    """Restore the buffers that begin as None or empty, and get their shape in training."""
    for prefix, part in module.named_modules():
        for key, buffer in own_buffers(part).items():
            node = nodes.get(f"{prefix}.{key}".lstrip("."))
            if node and (buffer is None or (not is_lazy(buffer) and not buffer.numel())):
                own_buffers(part)[key] = decoder.decode(node)
