"""State back from what `encode.py` made. It imports nothing and calls none of the script's code."""

import argparse
import collections
import dataclasses
import enum
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy
import torch

from onward.format import GeneratorLibrary, NodeKey, NodeKind, Tree
from onward.state.encode import FACTORIES, MAPPINGS, SEQUENCES, TEXTS, Node
from onward.tensors.devices import is_present
from onward.tensors.torch_private import STATE_DICT_METADATA
from onward.tensors.writing import storage_address, write_into

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_CPU = torch.device("cpu")
_CONTAINERS = {**SEQUENCES, **MAPPINGS}


class Decoder:
    """Rebuilds the values of one state file from their nodes.

    Each node is built once, so what was one object when it was saved is one again. All that
    `decode` returns owns its memory, so that no later step writes into a snapshot. A class is only
    looked up among those that the program has imported; without it, the plain values come back.

    A device may have no room for a second copy of the state. So a stored tensor goes into *spare*
    memory where there is any: that of the live tensor which it is about to replace.
    """

    def __init__(
        self,
        tree: Node,
        read: Callable[[str], torch.Tensor],
        device: torch.device | None,
        read_shard: Callable[[str], torch.Tensor] | None = None,
    ) -> None:
        """Take a file's tree, and `read`, which gives a stored tensor by its name.

        What was on the run's device goes to `device`, and what was on another goes back there; with
        None, all stays on the CPU. With `read_shard`, what was sharded stays so, and only this
        rank's rows are read.
        """
        self._read_shard, self._sharded = read_shard, tree[Tree.SHARDED] if read_shard else {}
        self._shared, self._aliases = tree[Tree.SHARED], tree[Tree.ALIASES]
        self._read = read
        self._device = device or _CPU
        self._places_tensors = device is not None
        self.is_in_new_fork = False  # whether the live weights lie in pages of a template's
        self._built: dict[int, Any] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        # By stored name. Filled in beforehand with a model's own tensors, it keeps them shared.
        self.tensors: dict[str, torch.Tensor] = {}
        self._spare: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()

    def offer(self, pairs: Iterable[tuple[Node, torch.Tensor]]) -> None:
        """Let each of these nodes be decoded into the memory of its live tensor, if that fits."""
        nodes = [(self.follow(node), live) for node, live in pairs]
        taken = set(map(storage_address, self.tensors.values())) if nodes else set()
        offered = {}
        for node, live in nodes:
            is_new = (
                node[NodeKey.KIND] == NodeKind.TENSOR and node[NodeKey.VALUE] not in self.tensors
            )
            if is_new and storage_address(live) not in taken:
                taken.add(storage_address(live))
                offered[node[NodeKey.VALUE]] = live
        if offered:
            self._withdraw(taken)
            self._spare.update(offered)

    def pairs(self, node: Node, live: Any, depth: int = 8) -> Iterator[tuple[Node, torch.Tensor]]:
        """Yield each tensor in a live state with the node that stands in its place."""
        if not isinstance(node, dict) or not depth:
            return
        node = self.follow(node)
        if isinstance(live, torch.Tensor):
            yield node, live
        elif node[NodeKey.KIND] in (*MAPPINGS, NodeKind.DEFAULTDICT) and isinstance(live, dict):
            for key, item in node[NodeKey.VALUE]:
                if not isinstance(key, dict):
                    yield from self.pairs(item, live.get(key), depth - 1)
        elif node[NodeKey.KIND] in SEQUENCES and isinstance(live, list | tuple):
            for item, member in zip(node[NodeKey.VALUE], live, strict=False):
                yield from self.pairs(item, member, depth - 1)

    def leftovers(self) -> "weakref.WeakValueDictionary[str, torch.Tensor]":
        """Return the tensors that have been decoded, for a later decoder's `reuse`."""
        plain = {n: t for n, t in self.tensors.items() if not isinstance(t, torch.nn.Parameter)}
        return weakref.WeakValueDictionary(plain)

    def reuse(self, leftovers: Mapping[str, torch.Tensor], moved: Iterable[object]) -> None:
        """Decode into what an earlier decoder of this file has built, but not into `moved`."""
        self._spare.update(leftovers)
        self._withdraw({storage_address(t) for t in moved if isinstance(t, torch.Tensor)})

    def _withdraw(self, addresses: Collection[int]) -> None:
        for name, tensor in list(self._spare.items()):
            if storage_address(tensor) in addresses:
                del self._spare[name]

    def follow(self, node: Node) -> Node:
        """Return the node that a reference points to, or any other node itself."""
        is_shared = isinstance(node, dict) and node[NodeKey.KIND] == NodeKind.SHARED
        return self._shared[node[NodeKey.VALUE]] if is_shared else node

    def decode(self, node: Node) -> Any:
        """Return the value that a node stands for."""
        if not isinstance(node, dict):
            return node
        node = self.follow(node)
        if id(node) not in self._built:
            self._built[id(node)] = self._build(node)
        return self._built[id(node)]

    def decode_into(self, node: Node, live: torch.Tensor) -> bool:
        """Write a stored tensor into a live one, which `decode` then gives for it, if it fits."""
        node = self.follow(node)
        is_dense = node[NodeKey.KIND] == NodeKind.TENSOR
        if not write_into(live, self.view(node) if is_dense else self.decode(node)):
            return False
        self._built[id(node)] = live
        if is_dense:
            self.tensors[node[NodeKey.VALUE]] = live
        return True

    def _build(self, node: Node) -> Any:
        kind = node[NodeKey.KIND]
        if kind == NodeKind.TENSOR:
            return self._tensor(node)
        if kind in (NodeKind.TUPLE, NodeKind.FROZENSET, NodeKind.SIZE):
            return SEQUENCES[kind](self._items(node[NodeKey.VALUE]))
        if kind in TEXTS:
            _, _, from_text = TEXTS[kind]
            return from_text(node[NodeKey.VALUE])
        if kind in (NodeKind.ARRAY, NodeKind.NUMPY_SCALAR):
            return self._array(node) if kind == NodeKind.ARRAY else self._array(node)[()]
        if kind == NodeKind.NUMPY_DTYPE:
            return numpy.lib.format.descr_to_dtype(self.decode(node[NodeKey.VALUE]))
        if kind == NodeKind.TENSORFLOW:  # An array, for a program that does not use TensorFlow.
            array, tensorflow = self._array(node[NodeKey.VALUE]), sys.modules.get("tensorflow")
            return tensorflow.constant(array) if tensorflow else array
        if kind == NodeKind.SPARSE:
            return self._sparse(node)
        if kind == NodeKind.GENERATOR:
            return self._generator(node[NodeKey.LIBRARY], self.decode(node[NodeKey.VALUE]))
        if NodeKey.CLASS in node:
            return self._record(node)
        return self._container(node)

    def _items(self, nodes: list[Node]) -> list[Any]:
        return [self.decode(node) if isinstance(node, dict) else node for node in nodes]

    def _container(self, node: Node) -> Any:
        kind = node[NodeKey.KIND]
        value: Any
        if kind == NodeKind.DEQUE:
            value = collections.deque(maxlen=node[NodeKey.MAXLEN])
        elif kind == NodeKind.DEFAULTDICT:
            value = collections.defaultdict(
                node[NodeKey.FACTORY] and FACTORIES[node[NodeKey.FACTORY]]
            )
        else:
            value = _CONTAINERS[kind]()
        self._built[id(node)] = value  # Known before it is filled, as it may contain itself.
        if isinstance(value, dict):
            for key, item in node[NodeKey.VALUE]:
                value[self.decode(key)] = self.decode(item)
            if NodeKey.METADATA in node:
                vars(value)[STATE_DICT_METADATA] = collections.OrderedDict(node[NodeKey.METADATA])
        elif kind == NodeKind.SET:
            value.update(self._items(node[NodeKey.VALUE]))
        else:
            value.extend(self._items(node[NodeKey.VALUE]))
        return value

    def view(self, node: Node) -> torch.Tensor:
        """Return a tensor's stored values without copying them, to be read at once."""
        if self._read_shard and node[NodeKey.VALUE] in self._sharded:
            return self._read_shard(node[NodeKey.VALUE])
        stored = self._read(node[NodeKey.VALUE])
        if NodeKey.DTYPE not in node:
            return stored
        dtype = vars(torch)[node[NodeKey.DTYPE]]
        return (
            torch.empty(0, dtype=dtype)
            .set_(stored.clone().untyped_storage())
            .view(node[NodeKey.SHAPE])
        )

    def _tensor(self, node: Node) -> torch.Tensor:
        if is_first := node[NodeKey.VALUE] not in self.tensors:
            self.tensors[node[NodeKey.VALUE]] = self._copy(node, may_reuse=True)
        tensor = self.tensors[node[NodeKey.VALUE]]
        trainable = node.get(NodeKey.REQUIRES_GRAD, False)
        if not node.get(NodeKey.PARAMETER):
            is_ready = is_first and not trainable
            return tensor if is_ready else tensor.detach().requires_grad_(trainable)
        is_live = isinstance(tensor, torch.nn.Parameter)
        return tensor if is_live else torch.nn.Parameter(tensor, trainable)

    def _device_of(self, node: Node) -> torch.device:
        if NodeKey.DEVICE not in node:
            return _CPU
        name = node[NodeKey.DEVICE]
        is_other = ":" in name and self._places_tensors and is_present(name)
        return torch.device(name) if is_other else self._device

    def _copy(self, node: Node, may_reuse: bool = False) -> torch.Tensor:
        stored, device = self.view(node), self._device_of(node)
        stride = tuple(node.get(NodeKey.STRIDE) or stored.stride())
        spare = self._spare.pop(node[NodeKey.VALUE], None) if may_reuse else None
        if spare is not None and node[NodeKey.VALUE] not in self._aliases:
            data = spare.data  # A new tensor over the same memory.
            is_alike = (type(data), data.device, data.layout) == (
                type(stored),
                device,
                stored.layout,
            )
            if is_alike and data.stride() == stride and write_into(data, stored):
                return data
        if node[NodeKey.VALUE] in self._sharded:
            return stored.to(device)
        if NodeKey.STRIDE not in node and node[NodeKey.VALUE] not in self._aliases:
            return stored.to(device, copy=True) if NodeKey.DEVICE in node else stored.clone()
        if node[NodeKey.VALUE] in self._aliases:
            number, size, offset = self._aliases[node[NodeKey.VALUE]]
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
        *indices, values = self._items(node[NodeKey.VALUE])
        layout, shape = vars(torch)[node[NodeKey.LAYOUT]], node[NodeKey.SHAPE]
        if len(indices) == 2:
            # Torch's check would refuse unsorted columns, which SciPy makes and kernels accept.
            tensor = torch.sparse_compressed_tensor(
                indices[0], indices[1], values, shape, layout=layout, check_invariants=False
            )
        else:
            tensor = torch.sparse_coo_tensor(
                indices[0],
                values,
                shape,
                is_coalesced=node[NodeKey.COALESCED],
                check_invariants=True,
            )
            if layout != torch.sparse_coo:  # Older checkpoints hold every layout as coordinates.
                tensor = tensor.to_sparse(layout=layout)
        trainable = node.get(NodeKey.REQUIRES_GRAD, False)
        if node.get(NodeKey.PARAMETER):
            return torch.nn.Parameter(tensor, trainable)
        return tensor.requires_grad_(trainable)

    def _array(self, node: Node) -> Any:
        dtype = numpy.lib.format.descr_to_dtype(self.decode(node[NodeKey.DTYPE]))
        if NodeKey.ITEMS in node:
            array = numpy.fromiter(self._items(node[NodeKey.ITEMS]), dtype=object)
        elif NodeKey.VALUE in node:
            if node[NodeKey.VALUE] not in self.tensors:
                self.tensors[node[NodeKey.VALUE]] = self._copy({NodeKey.VALUE: node[NodeKey.VALUE]})
            array = self.tensors[node[NodeKey.VALUE]].detach().cpu().numpy().reshape(-1).view(dtype)
        elif node[NodeKey.HEX]:
            array = numpy.frombuffer(bytearray.fromhex(node[NodeKey.HEX]), dtype)
        else:
            return numpy.zeros(node[NodeKey.SHAPE], dtype)
        return array.reshape(node[NodeKey.SHAPE])

    def _generator(self, kind: str, state: Any) -> Any:
        if kind == GeneratorLibrary.TORCH:
            if state[0] not in ("cpu", self._device.type):
                return state[1]  # Without that device, there is only the state to show.
            return torch.Generator(state[0]).set_state(state[1])
        if kind == GeneratorLibrary.PYTHON:
            python = random.Random()
            python.setstate(state)
            return python
        bits = {name: getattr(numpy.random, name) for name in _BIT_GENERATORS}
        source = bits[state["bit_generator"]]()
        if kind == GeneratorLibrary.NUMPY_LEGACY:
            legacy = numpy.random.RandomState(source)
            legacy.set_state(state)
            return legacy
        source.state = state
        return numpy.random.Generator(source)

    def _record(self, node: Node) -> Any:
        """Build an instance of the class if this program has it, and else the plain values."""
        kind = loaded_class(*node[NodeKey.CLASS])
        if node[NodeKey.KIND] == NodeKind.ENUM:
            value = self.decode(node[NodeKey.VALUE])
            return kind(value) if issubclass(kind, enum.Enum) else value
        if node[NodeKey.KIND] == NodeKind.NAMEDTUPLE:
            return tuple.__new__(
                kind if hasattr(kind, "_fields") else tuple, self._items(node[NodeKey.VALUE])
            )
        if kind in (types.SimpleNamespace, argparse.Namespace):
            record = kind()
        elif dataclasses.is_dataclass(kind):
            record = object.__new__(cast(Any, kind))
        else:
            return {name: self.decode(item) for name, item in node[NodeKey.VALUE]}
        self._built[id(node)] = record
        for name, item in node[NodeKey.VALUE]:
            object.__setattr__(record, name, self.decode(item))
        return record


def loaded_class(module: str, name: str) -> Any:
    """Find a class that the program has imported already, or else return `object`."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object


def copy_generator(source: Any, target: Any) -> None:
    """Give `target` the state of `source`, a random generator of the same kind."""
    if isinstance(target, torch.Generator):
        target.set_state(source.get_state())
    elif isinstance(target, numpy.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    elif isinstance(target, numpy.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    else:
        target.setstate(source.getstate())
