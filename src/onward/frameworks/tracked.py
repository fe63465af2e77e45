"""The objects that a script asked Onward to save and restore."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError, UsageError
from onward.frameworks import hyperparameters
from onward.frameworks.constructors import encode_constructors
from onward.frameworks.decoding import Decoder
from onward.frameworks.encoding import Encoder, Node
from onward.frameworks.gradients import HandWrittenSteps, parameters_of
from onward.frameworks.modules import hidden_state, is_lazy, load_hidden_state, load_module, unwrap
from onward.frameworks.sharding import local_part
from onward.frameworks.stateful import Proxy, can_track, is_tensorflows, load_into, misfit, state_of


class Tracked:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.prepared: list[nn.Module] = []
        self.hand_written = HandWrittenSteps()
        # Objects, by `id`, that are no part of the state of a plain object that refers to them.
        self.elsewhere: set[int] = set()
        self.frozen = False
        self._declared: dict[str, Any] = {}
        self._unchecked: list[str] = []  # weights that are infinite by design, such as masks

    def add(self, name: str, value: object) -> None:
        if self.frozen:
            raise UsageError(
                f"run.track({name}=...) came after the loop had begun, too late for a resume. "
                "Build and track it before the first run.epochs or run.steps."
            )
        if is_tensorflows(value):
            raise UsageError(
                f"run.track({name}=...) was given TensorFlow's {type(value).__name__}, but this "
                'is a torch run. Write onward.start(framework="tf").'
            )
        if not can_track(value):
            raise UsageError(
                f"run.track({name}=...) was given a {type(value).__name__}, which cannot be "
                f"restored in place. Keep it in run.state[{name!r}] instead."
            )
        if self.objects.get(name, value) is not value:
            raise UsageError(f"Another object is tracked as {name!r} already. Choose a new name.")
        self.objects[name] = value
        self.elsewhere |= {id(value), id(unwrap(value))}
        if isinstance(value, Proxy):
            self.elsewhere.add(id(value.original))
        if isinstance(value, torch.optim.Optimizer):
            self.hand_written.follow(name, value)

    def named_modules(self) -> dict[str, nn.Module]:
        return {n: unwrap(v) for n, v in self.objects.items() if isinstance(v, nn.Module)}

    def modules(self) -> list[nn.Module]:
        """Every module that Onward knows of, tracked or only prepared."""
        return list(dict.fromkeys([*self.named_modules().values(), *self.prepared]))

    def parameters(self) -> list[torch.Tensor]:
        """Every weight that Onward knows of, in an order that is the same on all ranks."""
        optimizers = [v for v in self.objects.values() if isinstance(v, torch.optim.Optimizer)]
        found = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        found += [parameter for module in self.modules() for parameter in module.parameters()]
        return list(dict.fromkeys(found))

    def freeze(self, is_new: bool) -> None:
        """The loop begins: note what the script declared, before any restore overwrites it."""
        self.frozen = True
        self._declared = {
            name: value.declared() if isinstance(value, Proxy) else hyperparameters.declared(value)
            for name, value in self.objects.items()
        }
        if is_new:
            self._unchecked = list(self.nonfinite_weights())

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, module in self.named_modules().items():
            for key, value in module.state_dict().items():
                if isinstance(value, torch.Tensor) and not is_lazy(value) and not value.is_sparse:
                    yield f"{name}/{key}", local_part(value)
        for name in self._bare_weights():
            yield name, self.objects[name].state_dict()

    def _bare_weights(self) -> list[str]:
        return [name for name, v in self.objects.items() if isinstance(v, Proxy) and v.is_weight]

    def nonfinite_weights(self) -> Iterator[str]:
        for name, weight in self._weights():
            checked = weight.is_floating_point() and weight.itemsize > 1
            if checked and name not in self._unchecked and not weight.isfinite().all():
                yield name

    def encode(self, encoder: Encoder) -> tuple[dict[str, Node], list[str]]:
        """The sections of a snapshot's tree, and the stored tensors that must be finite."""
        modules = self.named_modules()
        # Modules go first, so that a tensor which others share is named after its module.
        objects = {name: encoder.encode(m.state_dict(), name) for name, m in modules.items()}
        for name in self._bare_weights():
            objects[name] = encoder.encode(self.objects[name].state_dict(), name)
        weights = [name for name in encoder.tensors if name not in self._unchecked]
        for name, value in self.objects.items():
            if name not in objects:
                objects[name] = encoder.encode(state_of(value, self.elsewhere), name)
        extras = {
            "classes": {name: type(unwrap(value)).__name__ for name, value in self.objects.items()},
            "declared": self._declared,
            "hidden": {name: hidden_state(module) for name, module in modules.items()},
            "gradients": self.hand_written.state_dict(),
            "unchecked": self._unchecked,
        }
        sections = {"objects": objects, "extras": encoder.encode(extras, "__extras__")}
        return {**sections, "constructors": encode_constructors(modules, encoder)}, weights

    def restore(self, tree: Node, decoder: Decoder) -> list[hyperparameters.Change]:
        """Load every object in place. Returns the hyperparameters that the script has changed."""
        nodes = tree["objects"]
        if nodes.keys() != self.objects.keys():
            raise CheckpointError(
                f"The checkpoint holds {', '.join(sorted(nodes)) or 'nothing'}, but the script "
                f"tracks {', '.join(sorted(self.objects)) or 'nothing'}. "
                "Track the same names as before, or begin a new run."
            )
        modules = self.named_modules()
        for name, module in modules.items():
            _restore_module(module, decoder.follow(nodes[name]), name, decoder)
        extras = decoder.decode(tree["extras"])
        changes: list[hyperparameters.Change] = []
        for name, value in self.objects.items():
            if name in modules:
                load_hidden_state(modules[name], extras["hidden"][name])
                continue
            state = decoder.decode(nodes[name])
            if (new := self._declared[name]) is not None:
                if (saved_class := extras["classes"][name]) != type(value).__name__:
                    raise misfit(name, f"it is {saved_class} there, {type(value).__name__} here")
                state = hyperparameters.merge(state, extras["declared"][name], new, name, changes)
            load_into(value, state, name, self.elsewhere)
        self.hand_written.load_state_dict(extras["gradients"])
        self._unchecked = extras["unchecked"]
        return changes


def _restore_module(module: nn.Module, node: Node, name: str, decoder: Decoder) -> None:
    """Copy weights straight from the snapshot into the module, with no copy in between."""
    if not isinstance(node, dict) or node["t"] not in ("ordered", "dict"):
        raise misfit(name, "it is no module there")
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
