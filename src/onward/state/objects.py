"""How each kind of tracked object gives its state, and takes it back in place.

An object with a `state_dict` is asked for that. A tensor, array, container or random generator is
its own state. Any other is a *plain object*, whose attributes are its state.

A state may hold further objects, as a warm-up holds the next scheduler, or a vector of environments
its members. These *inner objects* give and take their state in the same way.
"""

import collections
import copy
import functools
import inspect
import logging
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.config.registry import RECORD_ATTRIBUTE
from onward.errors import CheckpointError
from onward.format import NESTED_OBJECTS, Inner
from onward.state.decode import copy_generator, loaded_class
from onward.state.encode import FACTORIES, MAPPINGS, SCALARS, attributes, label
from onward.state.optimizer_state import is_zero, load_in_place, share_of
from onward.tensors.modules import load_module, unwrap, with_plain_keys
from onward.tensors.seeds import GENERATORS
from onward.tensors.torch_private import takes_step_hooks
from onward.tensors.trees import map_tree
from onward.tensors.writing import write_into

_IMMUTABLE_TYPE = 1 << 8  # the flag of classes written in C
_CONTAINERS = (dict, list, set, collections.deque)
_IN_PLACE = (torch.Tensor, numpy.ndarray, tuple, *_CONTAINERS, *GENERATORS)
_LEAVES = SCALARS | {torch.Tensor, nn.Parameter, numpy.ndarray}
# The containers in which inner objects are looked for.
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_SEARCHED = frozenset({*_DICTS, list, tuple, collections.deque})
_STORED_CONTAINERS = frozenset({*_SEARCHED, set, *MAPPINGS.values()})
# The objects of these packages stand for something outside them, such as another process.
_HANDLES = ("multiprocessing", "threading", "subprocess", "concurrent", "asyncio", "queue")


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
    return has_state_dict(value) or isinstance(value, _IN_PLACE) or is_plain_object(value)


def members_of(name: str, value: object) -> dict[str, object]:
    """Name each member of a list or dict of modules or the like. Any other value is alone."""
    if isinstance(value, list | tuple | dict) and value and not has_state_dict(value):
        items = dict(value.items() if isinstance(value, dict) else enumerate(value))
        if all(map(has_state_dict, items.values())):
            return {f"{name}.{key}": item for key, item in items.items()}
    return {name: value}


def state_of(value: Any, elsewhere: Collection[int]) -> Any:
    """Return the object's state, not copied, less attributes whose `id` is in `elsewhere`."""
    return StateReader(elsewhere).read(value, "")


class StateReader:
    """Takes the state of one tracked object, and notes its inner objects.

    `declared` has the inner objects by path as they were when the loop began, which the script will
    make again. Any other must be a plain object that its class and attributes rebuild; those that
    are not are listed in `late`.
    """

    def __init__(
        self, elsewhere: Collection[int], declared: Mapping[str, Any] | None = None
    ) -> None:
        self.inner: dict[str, Any] = {}  # by path: what the script must make before a restore
        self.late: list[str] = []
        self._elsewhere, self._declared = elsewhere, declared
        self._met: dict[int, tuple[str, object]] = {}
        self._open: set[int] = set()  # the containers that are being searched

    def read(self, value: Any, path: str) -> Any:
        """Return the object's state, with that of each inner object in its place."""
        self._met[id(value)] = (path, value)
        if isinstance(value, nn.Module):
            return with_plain_keys(unwrap(value).state_dict())
        if is_zero(value):
            return share_of(value)
        if isinstance(value, LRScheduler):
            return self._search(_without_code(value.state_dict()), path)
        if has_state_dict(value):
            return self._search(value.state_dict(), path)
        if _is_own_state(value):
            return self._members(value, path) if type(value) in _SEARCHED else value
        return self._attributes(value, path)

    def _attributes(self, value: Any, path: str) -> dict[str, Any]:
        state, nested = {}, []
        for name, item in _attributes_and_content(value).items():
            inner = f"{path}/{name}"
            if id(item) not in self._met and _is_left_out(name, item, self._elsewhere):
                continue
            if isinstance(item, GENERATORS):
                self.inner[inner] = item
            if _is_scenery(item):
                state[name] = {Inner.SAME_AS: None}
            elif id(item) not in self._met and _is_object(item):
                state[name] = self._object(item, inner)
                nested.append(name)
            else:
                state[name] = self._search(item, inner)
        return state | {NESTED_OBJECTS: nested} if nested else state

    def _search(self, value: Any, path: str) -> Any:
        if type(value) in _LEAVES:
            return value
        if type(value) in _SEARCHED and not _is_custom_container(value):
            return self._members(value, path)
        if not (_is_object(value) or _is_code(value)):
            return value
        if id(value) in self._met:
            return {Inner.SAME_AS: self._met[id(value)][0]}
        if id(value) in self._elsewhere or _is_code(value):
            self._require(value, path)
            return {Inner.SAME_AS: None}
        return {Inner.STATE: self._object(value, path)}

    def _members(self, container: Any, path: str) -> Any:
        return _map_members(lambda item, _, at: self._search(item, at), container, path, self._open)

    def _object(self, value: Any, path: str) -> Any:
        if is_zero(value):
            raise CheckpointError(
                f"{path} cannot be stored: it is a ZeroRedundancyOptimizer within another object. "
                "Pass it to run.track too."
            )
        is_new = self._declared is not None and self._declared.get(path) is not value
        if is_new and self._can_rebuild(value):
            kind = type(value)
            return {Inner.CLASS: [kind.__module__, kind.__qualname__], **self.read(value, path)}
        self._require(value, path)
        return self.read(value, path)

    def _require(self, value: object, path: str) -> None:
        """Note that a restore has to find such an object at this path."""
        self.inner[path] = value
        if self._declared is not None and path not in self._declared:
            self.late.append(path)

    def _can_rebuild(self, value: object) -> bool:
        kind = type(value)
        if not _is_rebuildable(kind) or not is_plain_object(value) or has_state_dict(value):
            return False
        return loaded_class(kind.__module__, kind.__qualname__) is kind and not any(
            id(item) not in self._met and _is_left_out(name, item, self._elsewhere)
            for name, item in attributes(value).items()
        )


def settings_of(value: Any) -> dict[str, object]:
    """Return those of a plain object's attributes that look like its settings."""
    found = {} if has_state_dict(value) or isinstance(value, _IN_PLACE) else attributes(value)
    return {k: v for k, v in found.items() if type(v) in (int, float, bool) and v == v}


def load_into(value: Any, state: Any, path: str, elsewhere: Collection[int]) -> None:
    """Load what `state_of` gave into the object, or raise if it does not fit."""
    _StateLoader(elsewhere).load(value, state, path)


class _StateLoader:
    """Reverses a `StateReader`, for one tracked object."""

    def __init__(self, elsewhere: Collection[int]) -> None:
        self._elsewhere = elsewhere
        self._by_path: dict[str, Any] = {}
        self._loaded: set[int] = set()
        self._open: set[int] = set()

    def load(self, value: Any, state: Any, path: str) -> None:
        self._by_path[path] = value
        self._loaded.add(id(value))
        if isinstance(value, nn.Module):
            load_module(unwrap(value), state, path)
        elif has_state_dict(value) or _was_saved_as_optimizer(value, state):
            self._load_state_dict(value, state, path)
        elif _is_own_state(value):
            _overwrite(value, self._search(state, value, path), path)
        else:
            self._load_attributes(value, dict(state), path)

    def _load_state_dict(self, value: Any, state: Any, path: str) -> None:
        if isinstance(value, LRScheduler):
            state = _with_code(state, value.state_dict())
        if _holds_inner_objects(state, set()):
            state = self._search(state, value.state_dict(), path)
        try:
            load_in_place(value, state)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise misfit(path, f"load_state_dict says {error!r}") from None

    def _load_attributes(self, value: Any, state: dict[str, Any], path: str) -> None:
        nested = state.pop(NESTED_OBJECTS, [])
        was_made_in_training = state.pop(Inner.CLASS, None)
        present = _attributes_and_content(value)
        new = [
            name
            for name in sorted(present.keys() - state.keys())
            if id(present[name]) not in self._loaded
            and not _is_left_out(name, present[name], self._elsewhere)
        ]
        if new and not was_made_in_training:
            raise misfit(path, f"its attributes {', '.join(new)} were not saved")
        for name in new:
            object.__delattr__(value, name)
        for name, item in state.items():
            inner = f"{path}/{name}"
            if name in nested:
                item = self._object(item, present.get(name), inner)
            else:
                item = self._search(item, present.get(name), inner)
            if name == Inner.CONTENT:
                _overwrite(value, item, path)
            else:
                object.__setattr__(value, name, item)

    def _search(self, state: Any, live: Any, path: str) -> Any:
        """Return a saved value with the live inner objects, loaded, in their places."""
        if type(state) not in _SEARCHED:
            return state
        if _stands_for_object(state):
            if Inner.STATE in state:
                return self._object(state[Inner.STATE], live, path)
            return self._by_path.get(state[Inner.SAME_AS], live)
        members: Any = live if isinstance(live, dict) else {}
        if isinstance(live, list | tuple | collections.deque):
            members = dict(enumerate(live))
        return _map_members(
            lambda item, key, at: self._search(item, members.get(key), at), state, path, self._open
        )

    def _object(self, state: Any, live: Any, path: str) -> Any:
        if type(state) is dict and Inner.CLASS in state:
            kind = loaded_class(*state[Inner.CLASS])
            if type(live) is not kind or id(live) in self._loaded:
                live = object.__new__(kind) if _is_rebuildable(kind) else None
        if not _is_object(live):
            owner, _, name = path.rpartition("/")
            raise misfit(owner, f"its attribute {name} must be built before the loop begins")
        self.load(live, state, path)
        return live


def _overwrite(value: Any, state: Any, path: str) -> None:
    """Give a generator, tensor, array or container the content of another."""
    if value is state:
        return
    if isinstance(value, GENERATORS):
        copy_generator(state, value)
    elif isinstance(value, torch.Tensor | numpy.ndarray):
        if value.shape != state.shape:
            raise misfit(
                path, f"it has shape {tuple(state.shape)} there, {tuple(value.shape)} here"
            )
        if isinstance(value, numpy.ndarray):
            value[...] = state
        elif not (isinstance(state, torch.Tensor) and write_into(value, state)):
            value.detach()[...] = state
    elif isinstance(value, tuple):
        if len(value) != len(state):
            raise misfit(path, f"it has {len(state)} members there, {len(value)} here")
        for number, (member, saved) in enumerate(zip(value, state, strict=True)):
            if isinstance(member, _IN_PLACE):
                _overwrite(member, saved, f"{path}/{number}")
    elif isinstance(value, dict | set):
        value.clear()
        value.update(state)
    elif isinstance(value, list | collections.deque):
        value.clear()
        value.extend(state)


def misfit(path: str, difference: str) -> CheckpointError:
    """Make the error for an object that differs from the one that was saved."""
    return CheckpointError(
        f"{path} does not fit the checkpoint: {difference}. "
        "Undo the change to the script or its config, or begin a new run."
    )


def _map_members(
    change: Callable[[Any, Any, str], Any], container: Any, path: str, open_ids: set[int]
) -> Any:
    """Apply `change(member, key, path)` to each member. Copy the container only if one changes."""
    is_dict = isinstance(container, dict)
    members = container.values() if is_dict else container
    if _LEAVES.issuperset(map(type, members)) or id(container) in open_ids:
        return container
    open_ids.add(id(container))
    changed = {}
    for number, (key, member) in enumerate(container.items() if is_dict else enumerate(container)):
        if type(member) not in _LEAVES:
            result = change(member, key, f"{path}/{label(key, number)}")
            if result is not member:
                changed[key] = result
    open_ids.remove(id(container))
    if not changed:
        return container
    if isinstance(container, tuple):
        return tuple(changed.get(number, member) for number, member in enumerate(container))
    copied = copy.copy(container)
    for key, result in changed.items():
        copied[key] = result
    return copied


def _stands_for_object(state: object) -> bool:
    return type(state) is dict and (Inner.STATE in state or Inner.SAME_AS in state)


def _holds_inner_objects(state: Any, met: set[int]) -> bool:
    if type(state) not in _SEARCHED or id(state) in met:
        return False
    met.add(id(state))
    members = state.values() if isinstance(state, dict) else state
    return _stands_for_object(state) or any(_holds_inner_objects(item, met) for item in members)


def _attributes_and_content(value: Any) -> dict[str, Any]:
    if not isinstance(value, _CONTAINERS):
        return attributes(value)
    content = dict(value) if isinstance(value, dict) else list(value)
    own = {} if isinstance(value, collections.defaultdict) else attributes(value)
    return {Inner.CONTENT: content, **own}


def _is_left_out(name: str, attribute: object, elsewhere: Collection[int]) -> bool:
    return id(attribute) in elsewhere or _is_code(attribute) or name == RECORD_ATTRIBUTE


def _is_scenery(value: Any) -> bool:
    """Tell whether this is an environment's registration or drawing, which are no state."""
    for _ in range(3):  # Images come in lists and dicts.
        if type(value) in _SEARCHED and value:
            value = next(iter(value.values() if isinstance(value, dict) else value))
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    return package == "pygame" or (package in ("gym", "gymnasium") and kind.__name__ == "EnvSpec")


def is_environment(value: object) -> bool:
    """Tell whether this is an environment of Gymnasium or Gym, without importing either."""
    return any(
        base.__name__ in ("Env", "VectorEnv") and base.__module__.startswith("gym")
        for base in type(value).__mro__
    )


def has_state_dict(value: Any) -> bool:
    """Tell whether the object's state is what its `state_dict` gives.

    It is not for a wrapper that merely lets the calls through to one of its attributes, or that
    inherits the methods from `Optimizer` without having been set up as one. Those are plain
    objects, so that their own attributes are saved along with what they wrap.
    """
    kind = type(value)
    if callable(getattr(kind, "state_dict", 0)) and callable(getattr(kind, "load_state_dict", 0)):
        return kind.state_dict is not Optimizer.state_dict or takes_step_hooks(value)
    if not hasattr(kind, "__getattr__") or isinstance(value, _CONTAINERS):
        return False
    try:
        owner = value.state_dict.__self__
        is_forwarded = inspect.ismethod(value.load_state_dict)
    except Exception:  # A `__getattr__` may raise anything for a name that it lacks.
        return False
    # In a chain of wrappers, the attribute is the next one.
    held = attributes(value).values() if is_plain_object(value) else ()
    return is_forwarded and not any(item is owner or _forwards_to(item, owner) for item in held)


def _forwards_to(value: Any, owner: object) -> bool:
    if not hasattr(type(value), "__getattr__") or not is_plain_object(value):
        return False
    return any(item is owner for item in attributes(value).values())


def _was_saved_as_optimizer(value: object, state: Any) -> bool:
    """Recognise an older checkpoint of a wrapper that is a plain object by `has_state_dict`."""
    is_wrapper = isinstance(value, Optimizer) and "state" not in vars(value)
    return is_wrapper and state.keys() == {"state", "param_groups"}


def _is_own_state(value: object) -> bool:
    return isinstance(value, _IN_PLACE) and not _is_custom_container(value)


def _is_custom_container(value: object) -> bool:
    """Tell whether this is a container that the decoder could not make."""
    if type(value) is collections.defaultdict:
        return value.default_factory not in (None, *FACTORIES.values())
    return isinstance(value, _CONTAINERS) and type(value) not in _STORED_CONTAINERS


def _is_object(value: object) -> bool:
    """Tell whether a value within a state is an inner object, and no data."""
    if type(value) in _LEAVES or isinstance(value, numpy.generic):
        return False
    if has_state_dict(value):
        return True
    kind: type = type(value)
    if _is_data(kind):
        return False
    if isinstance(value, _IN_PLACE):
        return _is_custom_container(value)
    return is_plain_object(value)


@functools.lru_cache(maxsize=1024)
def _is_data(kind: type) -> bool:
    """Tell whether values of this class go to the encoder, which stores or else names them."""
    marks = ("__dataclass_fields__", "__members__", "__fspath__", "denominator")
    is_handle = any(str(base.__module__).partition(".")[0] in _HANDLES for base in kind.__mro__)
    is_record = issubclass(kind, types.SimpleNamespace) or any(hasattr(kind, m) for m in marks)
    return is_handle or is_record


def is_plain_object(value: Any) -> bool:
    """Tell whether the attributes are all of the state, as they are not for a file or a lock."""
    kind: type = type(value)
    if not _has_plain_bases(kind) or _is_code(value):
        return False
    return bool(hasattr(value, "__dict__") or attributes(value))


@functools.lru_cache(maxsize=1024)
def _has_plain_bases(kind: type) -> bool:
    stateless = (object, types.SimpleNamespace, typing.Generic)
    return all(base in stateless or _is_written_in_python(base) for base in kind.__mro__)


def _is_written_in_python(kind: type) -> bool:
    # The classes of pybind11 and the like have no flag, but their own way to allocate.
    allocates = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return "__module__" in vars(kind) and not kind.__flags__ & _IMMUTABLE_TYPE and not allocates


def _is_rebuildable(kind: type) -> bool:
    """Tell whether setting attributes makes an instance. One with `__del__` owns more."""
    is_plain = kind is not object and _has_plain_bases(kind) and not _is_data(kind)
    return is_plain and not hasattr(kind, "__del__")


def _is_code(value: object) -> bool:
    if type(value) in _LEAVES:
        return False
    is_partial = type(value).__module__ == "functools"
    kinds = (type, types.ModuleType, logging.Logger, numpy.ufunc)
    return inspect.isroutine(value) or is_partial or isinstance(value, kinds)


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
