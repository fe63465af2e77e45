"""State back from what `encoding` made. It imports nothing, and calls none of the script's code."""

import argparse
import collections
import dataclasses
import enum
import random
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import numpy
import torch

from onward.state.encode import FACTORIES, MAPPINGS, SEQUENCES, TEXTS, Node
from onward.tensors.torch_private import STATE_DICT_METADATA

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class Decoder:
    """Every value that it returns owns its memory, so that no later step writes into a snapshot."""

    def __init__(
        self,
        tree: Node,
        read: Callable[[str], torch.Tensor],
        device: torch.device | None,
        read_shard: Callable[[str], torch.Tensor] | None = None,
    ) -> None:
        """`read` gives a stored tensor. What was on an accelerator goes to `device`, if any.

        With `read_shard`, what was sharded stays so, and only this rank's rows are read.
        """
        self._read_shard, self._sharded = read_shard, tree["sharded"] if read_shard else {}
        self._shared, self._aliases = tree["shared"], tree["aliases"]
        self._read = read
        self._device = device or torch.device("cpu")
        self._values: dict[int, Any] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        # By stored name. Filled in beforehand with a model's own tensors, it keeps them shared.
        self.tensors: dict[str, torch.Tensor] = {}

    def follow(self, node: Node) -> Node:
        """The node itself, where it is only referred to."""
        is_shared = isinstance(node, dict) and node["t"] == "shared"
        return self._shared[node["v"]] if is_shared else node

    def decode(self, node: Node) -> Any:
        if not isinstance(node, dict):
            return node
        node = self.follow(node)
        if id(node) not in self._values:
            self._values[id(node)] = self._build(node)
        return self._values[id(node)]

    def _build(self, node: Node) -> Any:
        kind = node["t"]
        if kind == "tensor":
            return self._tensor(node)
        if kind in ("tuple", "frozenset", "size"):
            return SEQUENCES[kind](self._items(node["v"]))
        if kind in TEXTS:
            return TEXTS[kind][2](node["v"])
        if kind in ("array", "scalar"):
            return self._array(node) if kind == "array" else self._array(node)[()]
        if kind == "tensorflow":  # An array, for a program that does not use TensorFlow.
            array, tensorflow = self._array(node["v"]), sys.modules.get("tensorflow")
            return tensorflow.constant(array) if tensorflow else array
        if kind == "sparse":
            return self._sparse(node)
        if kind == "generator":
            return self._generator(node["kind"], self.decode(node["v"]))
        if "class" in node:
            return self._record(node)
        return self._container(node)

    def _items(self, nodes: list[Node]) -> list[Any]:
        return [self.decode(node) if isinstance(node, dict) else node for node in nodes]

    def _container(self, node: Node) -> Any:
        kind = node["t"]
        value: Any
        if kind == "deque":
            value = collections.deque(maxlen=node["maxlen"])
        elif kind == "defaultdict":
            value = collections.defaultdict(node["factory"] and FACTORIES[node["factory"]])
        else:
            value = {**SEQUENCES, **MAPPINGS}[kind]()
        self._values[id(node)] = value  # Known before it is filled, as it may contain itself.
        if isinstance(value, dict):
            for key, item in node["v"]:
                value[self.decode(key)] = self.decode(item)
            if "metadata" in node:
                vars(value)[STATE_DICT_METADATA] = collections.OrderedDict(node["metadata"])
        else:
            (value.update if kind == "set" else value.extend)(self._items(node["v"]))
        return value

    def view(self, node: Node) -> torch.Tensor:
        """A tensor's stored values, not copied: for reading at once."""
        if self._read_shard and node["v"] in self._sharded:
            return self._read_shard(node["v"])
        stored = self._read(node["v"])
        if "dtype" not in node:
            return stored
        dtype = vars(torch)[node["dtype"]]
        return (
            torch.empty(0, dtype=dtype).set_(stored.clone().untyped_storage()).view(node["shape"])
        )

    def _tensor(self, node: Node) -> torch.Tensor:
        if node["v"] not in self.tensors:
            self.tensors[node["v"]] = self._copy(node)
        tensor = self.tensors[node["v"]]
        trainable = node.get("requires_grad", False)
        if not node.get("parameter"):
            return tensor.detach().requires_grad_(trainable)
        is_live = isinstance(tensor, torch.nn.Parameter)
        return tensor if is_live else torch.nn.Parameter(tensor, trainable)

    def _copy(self, node: Node) -> torch.Tensor:
        stored = self.view(node)
        if node["v"] in self._sharded:
            return stored
        device = self._device if "device" in node else stored.device
        stride = node.get("stride") or torch.empty_like(stored, device="meta").stride()
        if node["v"] in self._aliases:
            number, size, offset = self._aliases[node["v"]]
            if number not in self._storages:
                self._storages[number] = torch.UntypedStorage(size, device=device)
            tensor = torch.empty(0, dtype=stored.dtype, device=device)
            tensor.set_(self._storages[number], offset, stored.shape, stride)
        else:
            tensor = torch.empty_strided(stored.shape, stride, dtype=stored.dtype, device=device)
        # An expanded dimension has one value in memory, and torch refuses to write it many times.
        once = tuple(slice(0, 1) if step == 0 else slice(None) for step in stride)
        tensor[once].copy_(stored[once])
        return tensor

    def _sparse(self, node: Node) -> torch.Tensor:
        indices, values = self._items(node["v"])
        tensor = torch.sparse_coo_tensor(
            indices, values, node["shape"], is_coalesced=node["coalesced"], check_invariants=True
        )
        layout = vars(torch)[node["layout"]]
        return tensor if layout == torch.sparse_coo else tensor.to_sparse(layout=layout)

    def _array(self, node: Node) -> Any:
        dtype = numpy.lib.format.descr_to_dtype(self.decode(node["dtype"]))
        if "items" in node:
            array = numpy.fromiter(self._items(node["items"]), dtype=object)
        elif "v" in node:
            if node["v"] not in self.tensors:
                self.tensors[node["v"]] = self._copy({"v": node["v"]})
            array = self.tensors[node["v"]].detach().cpu().numpy().reshape(-1).view(dtype)
        elif node["hex"]:
            array = numpy.frombuffer(bytearray.fromhex(node["hex"]), dtype)
        else:
            return numpy.zeros(node["shape"], dtype)
        return array.reshape(node["shape"])

    def _generator(self, kind: str, state: Any) -> Any:
        if kind == "torch":
            if state[0] not in ("cpu", self._device.type):
                return state[1]  # Without that device, there is only the state to show.
            return torch.Generator(state[0]).set_state(state[1])
        if kind == "python":
            (python := random.Random()).setstate(state)
            return python
        bits = {name: getattr(numpy.random, name) for name in _BIT_GENERATORS}
        source = bits[state["bit_generator"]]()
        if kind == "legacy":
            (legacy := numpy.random.RandomState(source)).set_state(state)
            return legacy
        source.state = state
        return numpy.random.Generator(source)

    def _record(self, node: Node) -> Any:
        """An instance of the class if this program has it, and else the plain values."""
        kind = _loaded_class(*node["class"])
        if node["t"] == "enum":
            value = self.decode(node["v"])
            return kind(value) if issubclass(kind, enum.Enum) else value
        if node["t"] == "namedtuple":
            return tuple.__new__(
                kind if hasattr(kind, "_fields") else tuple, self._items(node["v"])
            )
        if kind in (types.SimpleNamespace, argparse.Namespace):
            record = kind()
        elif dataclasses.is_dataclass(kind):
            record = object.__new__(cast(Any, kind))
        else:
            return {name: self.decode(item) for name, item in node["v"]}
        self._values[id(node)] = record
        for name, item in node["v"]:
            object.__setattr__(record, name, self.decode(item))
        return record


def _loaded_class(module: str, name: str) -> Any:
    """A class that the program has imported already, or `object`."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object


def copy_generator(source: Any, target: Any) -> None:
    if isinstance(target, torch.Generator):
        target.set_state(source.get_state())
    elif isinstance(target, numpy.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    elif isinstance(target, numpy.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    else:
        target.setstate(source.getstate())
