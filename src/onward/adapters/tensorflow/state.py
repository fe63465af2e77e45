"""Proxies that give TensorFlow's and Keras's objects the `state_dict` that a snapshot stores."""

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
import torch
from keras.src.saving import saving_lib
from torch import nn

from onward.adapters.tensorflow.backend import assign, to_torch, unwrap
from onward.errors import CheckpointError, UsageError
from onward.format import ProxyClass
from onward.state.encode import SCALARS, unstorable
from onward.state.objects import Proxy, is_tensorflows, misfit
from onward.tensors.modules import differences
from onward.tensors.torch_private import STATE_DICT_METADATA

# State that is no weight: it is left out of exports, and another run does not begin with it.
_COUNTERS = (keras.random.SeedGenerator, tf.random.Generator, keras.Metric)
_VARIABLES = (tf.Variable, keras.Variable)


def proxies(name: str, value: Any, tracked: Mapping[str, Any]) -> dict[str, Any]:
    """What to track for a value, by name. `tracked` is what the run tracks, now and later."""
    if isinstance(known := tracked.get(name), Proxy) and known.original is value:
        return {}
    if isinstance(value, keras.Optimizer):
        return {name: Optimizer(value, name, tracked)}
    if isinstance(value, _VARIABLES + _COUNTERS):
        return {name: Variables(value, name)}
    model = value if isinstance(value, Model) else Model(value)
    parts = dict(_parts(model.original))
    if not parts and is_tensorflows(value):
        raise UsageError(
            f"run.track({name}=...) was given a {type(value).__name__}; expected a model, an "
            "optimizer, a variable, a generator or a metric. Data goes to run.loader instead."
        )
    if not parts:
        return {name: value}
    # Such as that of a compiled model.
    inner = {f"{name}/{path}": p for path, p in parts.items() if isinstance(p, keras.Optimizer)}
    return {name: model, **{key: Optimizer(part, key, tracked) for key, part in inner.items()}}


def _parts(value: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Whatever holds state within a value, by a path that is the same in every process.

    Keras's own names count the layers made so far, and `tf.Module.variables` misses Keras's layers.
    """
    seen = set() if seen is None else seen
    if type(value) in SCALARS or id(value) in seen:
        return
    seen.add(id(value))
    children: Any = ()
    if isinstance(value, keras.Layer | tf.Module | tf.train.Checkpoint):
        yield path, value
        children = [item for item in vars(value).items() if not item[0].startswith("_self_")]
    elif isinstance(value, (*_VARIABLES, *_COUNTERS, keras.Optimizer)):
        yield path, value
    elif isinstance(value, list | tuple | dict):
        children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield from _parts(child, f"{path}/{key}" if path else str(key), seen)


def _variables(part: Any) -> list[Any]:
    """Those of a generator, a metric or an optimizer; or the variable itself."""
    if isinstance(part, keras.Metric | keras.Optimizer):
        return list(part.variables)
    return [part.state if isinstance(part, _COUNTERS) else part]


def _read(variable: Any, path: str) -> torch.Tensor:
    if variable.dtype == "string":
        raise unstorable(variable, path)
    return to_torch(variable)


def _write(variables: list[Any], tensors: list[torch.Tensor], name: str) -> None:
    there = {str(number): tensor for number, tensor in enumerate(tensors)}
    if found := differences(there, {str(n): v for n, v in enumerate(variables)}):
        raise misfit(name, f"variable {found[0]}")
    for variable, tensor in zip(variables, tensors, strict=True):
        assign(variable, tensor)


class Variables(Proxy):
    """A variable, a generator or a metric. The state of the first two is one tensor."""

    stored_class = ProxyClass.VARIABLES

    def __init__(self, original: Any, name: str) -> None:
        self.original, self._name = original, name
        self.is_weight = isinstance(original, _VARIABLES) and original.trainable

    def state_dict(self) -> Any:
        tensors = [_read(variable, self._name) for variable in _variables(self.original)]
        return tensors if isinstance(self.original, keras.Metric) else tensors[0]

    def load_state_dict(self, state: Any) -> None:
        _write(_variables(self.original), state if type(state) is list else [state], self._name)


class Model(Proxy, nn.Module):
    """A Keras model or layer, a `tf.Module`, or a container of such things.

    As a torch module it is checked for non-finite weights, exported, and given `--weights`.
    """

    stored_class = ProxyClass.MODEL

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self._named: tuple[list[int], dict[int, str]] = [], {}

    def weights(self) -> dict[str, Any]:
        found = {path: part for path, part in _parts(self.original) if isinstance(part, _VARIABLES)}
        identities = list(map(id, found.values()))
        if identities != self._named[0] and isinstance(self.original, keras.Layer):
            self._named = identities, _places_in_keras_file(self.original)
        return {self._named[1].get(id(weight), path): weight for path, weight in found.items()}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = collections.OrderedDict((k, _read(v, k)) for k, v in self.weights().items())
        parts = dict(_parts(self.original))
        layers = {path: part for path, part in parts.items() if isinstance(part, keras.Layer)}
        beside = {
            "built": {
                path: layers[path].get_build_config()
                for path in ([""] if "" in layers else layers)  # A model builds its own layers.
            },
            "frozen": [path for path, layer in layers.items() if not layer.trainable],
            "counters": {
                path: [variable.numpy().tolist() for variable in _variables(part)]
                for path, part in parts.items()
                if isinstance(part, _COUNTERS)
            },
        }
        # Stored as JSON, in which a shape is a list.
        vars(state)[STATE_DICT_METADATA] = {"": json.loads(json.dumps(beside, default=list))}
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Returns the missing and the unexpected keys, as torch does."""
        beside = (getattr(state_dict, STATE_DICT_METADATA, None) or {}).get("", {})
        self._build(beside.get("built", {}))
        weights = self.weights()
        keys = [key for key in weights if key in state_dict]
        if any(tuple(weights[key].shape) != state_dict[key].shape for key in keys):
            raise RuntimeError("Its weights have other shapes.")
        _write([weights[key] for key in keys], [state_dict[key] for key in keys], "")
        for path, part in _parts(self.original):
            if isinstance(part, keras.layers.Normalization):
                part.finalize_state()  # It computes with copies of its weights.
            if isinstance(part, keras.Layer) and "frozen" in beside:
                _set_trainable(part, path not in beside["frozen"])
            if isinstance(part, _COUNTERS):
                saved = beside.get("counters", {}).get(path, ())
                for variable, values in zip(_variables(part), saved, strict=False):
                    variable.assign(values)
        return [k for k in weights if k not in keys], [k for k in state_dict if k not in weights]

    def _build(self, configs: Mapping[str, Any]) -> None:
        """A model that was built by its first step has no variables yet on a resume."""
        for path, part in list(_parts(self.original)):
            if isinstance(part, keras.Layer) and not part.built and configs.get(path):
                part.build_from_config(keras.tree.lists_to_tuples(configs[path]))


def _set_trainable(layer: Any, trainable: bool) -> None:
    if layer.trainable != trainable:  # Setting it would also thaw weights that were frozen singly.
        layer.trainable = trainable


class _Recorder(saving_lib.H5IOStore):  # type: ignore[misc]
    """Takes the place of a file, to learn where Keras would put each variable."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: object = None) -> dict[str, Any]:
        return self.groups.setdefault(f"{path}/vars".lstrip("/"), {})


def _places_in_keras_file(layer: Any) -> dict[int, str]:
    """By each variable's `id`."""
    recorder = _Recorder()
    optimizers = {id(part) for _, part in _parts(layer) if isinstance(part, keras.Optimizer)}
    saving_lib._save_state(layer, recorder, None, "", optimizers)
    places: dict[int, str] = {}
    for group, stored in recorder.groups.items():
        for key, item in stored.items():
            if isinstance(item, keras.Variable):
                places.setdefault(id(item), f"{group}/{key}")
    return places


class Optimizer(Proxy):
    """Keras builds an optimizer in its first step, so the state says for which variables."""

    stored_class = ProxyClass.OPTIMIZER

    def __init__(self, original: Any, name: str, tracked: Mapping[str, Any]) -> None:
        self.original, self._name, self._tracked = original, name, tracked

    def declared(self) -> dict[str, Any]:
        values = {
            key: value
            for key, value in vars(self.original).items()
            if type(value) in SCALARS and not key.startswith("_") and key not in ("name", "built")
        }
        rate = self.original.learning_rate  # Under a schedule this is no variable.
        return values | ({"learning_rate": _shortest(rate)} if isinstance(rate, _VARIABLES) else {})

    def _tracked_variables(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, proxy in self._tracked.items():
            if isinstance(proxy, Model):
                found |= {f"{name}/{key}": weight for key, weight in proxy.weights().items()}
            elif isinstance(proxy, Variables) and isinstance(proxy.original, _VARIABLES):
                found[name] = proxy.original
        return found

    def _trained(self) -> list[str]:
        names = {id(unwrap(each)): name for name, each in self._tracked_variables().items()}
        trained = list(map(unwrap, self.original._trainable_variables))
        if strays := [each.name for each in trained if id(each) not in names]:
            raise CheckpointError(
                f"{self._name} trains the variable {strays[0]}, which is not tracked, so a resume "
                "would lose it. Give it, or its model, to run.track."
            )
        return [names[id(each)] for each in trained]

    def state_dict(self) -> dict[str, Any]:
        return {
            "class": type(self.original).__name__,
            **self.declared(),
            "trains": self._trained(),
            "variables": [to_torch(variable) for variable in _variables(self.original)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        optimizer, tensors = self.original, state["variables"]
        if state["class"] != type(optimizer).__name__:
            raise misfit(
                self._name, f"it is {state['class']} there, {type(optimizer).__name__} here"
            )
        if state["trains"] and not optimizer.built:
            known = self._tracked_variables()
            optimizer.build([known[name] for name in state["trains"]])
        if state["trains"] and state["trains"] != self._trained():
            raise misfit(self._name, "it trains other variables there")
        if optimizer.built and not state["trains"]:  # It is to be as it was before its first step.
            fresh = type(optimizer).from_config(optimizer.get_config())
            fresh.build(optimizer._trainable_variables)
            tensors = [to_torch(variable) for variable in _variables(fresh)]
        _write(_variables(optimizer), tensors, self._name)
        for key in self.declared().keys() & state.keys():
            setattr(optimizer, key, state[key])


def _shortest(variable: Any) -> float:
    """0.01 and not 0.009999999776. It is the same number in the variable's own precision."""
    return float(str(variable.numpy()))
