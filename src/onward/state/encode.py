"""Any state as JSON plus named tensors, with its types and its sharing. `decode.py` reverses it.

JSON's own scalars stand for themselves. Every other value becomes a *node*: a JSON object with the
keys of `NodeKey`, of which `KIND` says what it is.
"""

import argparse
import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import random
import types
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch

from onward.config.tree import Config
from onward.errors import CheckpointError
from onward.format import GeneratorLibrary, NodeKey, NodeKind, Tree
from onward.state.file import DTYPE_NAMES
from onward.tensors.distributed.sharding import is_cut_by_rows, is_sharded, local_part
from onward.tensors.modules import is_lazy
from onward.tensors.torch_private import STATE_DICT_METADATA
from onward.tensors.writing import sparse_parts, stored_values

Node = Any

SCALARS = frozenset({type(None), bool, int, float, str})
SEQUENCES: dict[str, Any] = {
    NodeKind.LIST: list,
    NodeKind.TUPLE: tuple,
    NodeKind.SET: set,
    NodeKind.FROZENSET: frozenset,
    NodeKind.SIZE: torch.Size,
}
MAPPINGS: dict[str, Any] = {
    NodeKind.DICT: dict,
    NodeKind.ORDERED_DICT: collections.OrderedDict,
    NodeKind.COUNTER: collections.Counter,
    NodeKind.CONFIG: Config,
}
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}

# Values that a short text describes: their type, the way to the text, and the way back.
TEXTS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    NodeKind.BYTES: (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    NodeKind.BYTEARRAY: (bytearray, bytearray.hex, bytearray.fromhex),
    NodeKind.COMPLEX: (complex, repr, complex),
    NodeKind.RANGE: (range, lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    NodeKind.SLICE: (slice, lambda v: [v.start, v.stop, v.step], lambda v: slice(*v)),
    NodeKind.DECIMAL: (decimal.Decimal, str, decimal.Decimal),
    NodeKind.FRACTION: (fractions.Fraction, str, fractions.Fraction),
    NodeKind.DATETIME: (
        datetime.datetime,
        datetime.datetime.isoformat,
        datetime.datetime.fromisoformat,
    ),
    NodeKind.DATE: (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    NodeKind.TIMEDELTA: (
        datetime.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: datetime.timedelta(*v),
    ),
    NodeKind.PATH: (PurePath, str, Path),
    NodeKind.DEVICE: (torch.device, str, torch.device),
    NodeKind.DTYPE: (
        torch.dtype,
        lambda v: str(v).removeprefix("torch."),
        lambda v: vars(torch)[v],
    ),
}

_UNSHARED = (tuple, frozenset, bytes, numpy.generic)
_SEQUENCE_KINDS: dict[type, str] = {kind: name for name, kind in SEQUENCES.items()}
_MAPPING_KINDS: dict[type, str] = {kind: name for name, kind in MAPPINGS.items()}


class Encoder:
    """Collects the contents of one state file, with no pickle in it.

    Call `encode` for each section and then `tree` once. The tree and `tensors` make a `StateFile`.
    Tensors are referred to, not copied, so they must not change until that file is filled.

    Sharing survives. An object that is met twice moves to the table `shared`, and its nodes become
    references to it. Tied weights get one name, and views of one storage are listed as aliases.
    """

    def __init__(self, home: torch.device | None = None) -> None:
        """`home` is the run's device, which may be another on a resume, or for another rank."""
        self._home = home
        self.tensors: dict[str, torch.Tensor] = {}
        self.shared: list[Node] = []  # values that appear more than once, by their number
        self._sharded: dict[str, list[int]] = {}  # the whole shape of each that is only some rows
        self._seen: dict[int, tuple[object, Node]] = {}
        self._names: dict[object, str] = {}
        self._views: dict[object, dict[str, torch.Tensor]] = collections.defaultdict(dict)

    def encode(self, value: Any, path: str) -> Node:
        """Return the value's node. `path` names it in errors, and its tensors in the file."""
        if type(value) in SCALARS:
            return value
        if known := self._seen.get(id(value)):
            return self._share(known[1])
        node: Node = {}
        if not isinstance(value, _UNSHARED):
            # The value is held too, so that no temporary one takes over its identity.
            self._seen[id(value)] = (value, node)
        described = self._describe(value, path)
        # A value that contains itself has become shared meanwhile, and its node a reference.
        target = self.shared[node[NodeKey.VALUE]] if node else node
        target.update(described)
        return node

    def _share(self, node: Node) -> Node:
        if node.get(NodeKey.KIND) != NodeKind.SHARED:
            self.shared.append(dict(node))
            node.clear()
            node.update({NodeKey.KIND: NodeKind.SHARED, NodeKey.VALUE: len(self.shared) - 1})
        return node

    def tree(self, **sections: Node) -> Node:
        """Return the encoded sections, with the tables that a `Decoder` needs for them."""
        tables = {
            Tree.SHARED: self.shared,
            Tree.ALIASES: self._aliases(),
            Tree.SHARDED: self._sharded,
        }
        return sections | tables

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """Return the name under which this tensor is stored, if it is."""
        return self._names.get(_identity(stored_values(tensor)))

    def with_only_shards(self) -> "Encoder":
        """Make an encoder with only the sharded tensors, for the file of a rank other than 0."""
        encoder = Encoder(self._home)
        encoder.tensors = {name: self.tensors[name] for name in self._sharded}
        return encoder

    def _aliases(self) -> dict[str, list[int]]:
        """List the views that share a storage: its number and size, and each view's offset."""
        groups = [views for views in self._views.values() if len(views) > 1]
        return {
            name: [number, view.untyped_storage().nbytes(), int(view.storage_offset())]
            for number, views in enumerate(groups)
            for name, view in views.items()
        }

    def _describe(self, value: Any, path: str) -> Node:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if kind in _MAPPING_KINDS:
            node = {NodeKey.KIND: _MAPPING_KINDS[kind], NodeKey.VALUE: self._pairs(value, path)}
            if kind is collections.OrderedDict and hasattr(value, STATE_DICT_METADATA):
                node[NodeKey.METADATA] = getattr(value, STATE_DICT_METADATA)
            return node
        if kind in _SEQUENCE_KINDS:
            return {NodeKey.KIND: _SEQUENCE_KINDS[kind], NodeKey.VALUE: self._items(value, path)}
        if kind is collections.deque:
            return {
                NodeKey.KIND: NodeKind.DEQUE,
                NodeKey.VALUE: self._items(value, path),
                NodeKey.MAXLEN: value.maxlen,
            }
        if kind is collections.defaultdict:
            factory = value.default_factory
            if factory is not None and factory not in FACTORIES.values():
                raise unstorable(factory, f"{path}/default_factory")
            name = factory and factory.__name__
            return {
                NodeKey.KIND: NodeKind.DEFAULTDICT,
                NodeKey.VALUE: self._pairs(value, path),
                NodeKey.FACTORY: name,
            }
        if isinstance(value, numpy.ndarray | numpy.generic):
            return self._array(value, path)
        if isinstance(value, numpy.dtype):
            description = self.encode(numpy.lib.format.dtype_to_descr(value), path)
            return {NodeKey.KIND: NodeKind.NUMPY_DTYPE, NodeKey.VALUE: description}
        if kind.__name__ == "EagerTensor":  # By name, so that TensorFlow need not be imported.
            return {
                NodeKey.KIND: NodeKind.TENSORFLOW,
                NodeKey.VALUE: self._array(value.numpy(), path),
            }
        return self._generator(value, path) or self._record(value, path) or _text(value, path)

    def _items(self, values: Any, path: str) -> list[Node]:
        if SCALARS.issuperset(map(type, values)):
            return list(values)
        return [self.encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def _pairs(self, mapping: Any, path: str) -> list[Node]:
        pairs = []
        for number, (key, value) in enumerate(mapping.items()):
            if type(key) in SCALARS and type(value) in SCALARS:
                pairs.append([key, value])
            elif not is_lazy(value):
                inner = f"{path}/{label(key, number)}"
                pairs.append([self.encode(key, path), self.encode(value, inner)])
        return pairs

    def _tensor(self, tensor: torch.Tensor, path: str) -> Node:
        if type(tensor) is not torch.Tensor and is_sharded(tensor) and is_cut_by_rows(tensor):
            rows = self._tensor(local_part(tensor), path)
            self._sharded[rows[NodeKey.VALUE]] = list(tensor.shape)
            return rows
        plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not plain or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise unstorable(tensor, path)
        is_dense = tensor.layout == torch.strided
        node = self._dense(tensor, path) if is_dense else self._sparse(tensor, path)
        if tensor.requires_grad and tensor.is_leaf:
            node[NodeKey.REQUIRES_GRAD] = True
        if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
            node[NodeKey.PARAMETER] = True
        return node

    def _dense(self, tensor: torch.Tensor, path: str) -> Node:
        node: Node = {NodeKey.KIND: NodeKind.TENSOR, NodeKey.VALUE: self._store(tensor, path)}
        if not tensor.is_cpu:
            device = tensor.device  # Only one that is not the run's is stored with its index.
            node[NodeKey.DEVICE] = device.type if self._home in (None, device) else str(device)
        if tensor.dtype not in DTYPE_NAMES:
            node[NodeKey.DTYPE] = str(tensor.dtype).removeprefix("torch.")
            node[NodeKey.SHAPE] = list(tensor.shape)
        if not tensor.is_contiguous():
            node[NodeKey.STRIDE] = list(tensor.stride())
        return node

    def _sparse(self, tensor: torch.Tensor, path: str) -> Node:
        if tensor.is_mkldnn:
            raise unstorable(tensor, path)
        return {
            NodeKey.KIND: NodeKind.SPARSE,
            NodeKey.VALUE: self._items(sparse_parts(tensor), path),
            NodeKey.SHAPE: list(tensor.shape),
            NodeKey.LAYOUT: str(tensor.layout).removeprefix("torch."),
            NodeKey.COALESCED: not tensor.is_sparse or tensor.is_coalesced(),
        }

    def _store(self, tensor: torch.Tensor, path: str) -> str:
        """Return the tensor's name in the file. Tied weights get one and are stored once."""
        key = _identity(tensor)
        if (tensor.dtype.is_complex and tensor.is_conj()) or tensor.is_neg():
            return self._store(tensor.resolve_conj().resolve_neg(), path)
        if key not in self._names:
            name = path.encode(errors="replace").decode()
            while name in self.tensors:
                name += "'"
            self._names[key] = name
            self.tensors[name] = tensor
            if address := tensor.data_ptr():
                self._views[address - tensor.storage_offset() * tensor.itemsize][name] = tensor
        return self._names[key]

    def _array(self, value: Any, path: str) -> Node:
        array = numpy.asarray(value)
        if isinstance(value, numpy.ma.MaskedArray) or (array.dtype.hasobject and array.dtype.names):
            raise unstorable(value, path)
        node: Node = {
            NodeKey.KIND: NodeKind.ARRAY
            if isinstance(value, numpy.ndarray)
            else NodeKind.NUMPY_SCALAR,
            NodeKey.DTYPE: self.encode(numpy.lib.format.dtype_to_descr(array.dtype), path),
            NodeKey.SHAPE: list(array.shape),
        }
        if array.dtype.hasobject:
            node[NodeKey.ITEMS] = self._items(list(array.flat), path)
        elif array.nbytes <= 64:
            node[NodeKey.HEX] = array.tobytes().hex()
        else:
            array = numpy.require(array, requirements=["C", "W"])
            if not (array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8):
                array = array.reshape(-1).view(numpy.uint8)
            node[NodeKey.VALUE] = self._store(torch.from_numpy(array), path)
        return node

    def _generator(self, value: Any, path: str) -> Node:
        state: Any
        if isinstance(value, torch.Generator):
            kind, state = GeneratorLibrary.TORCH, [value.device.type, value.get_state()]
        elif isinstance(value, numpy.random.Generator):
            kind, state = GeneratorLibrary.NUMPY, value.bit_generator.state
        elif isinstance(value, numpy.random.RandomState):
            kind, state = GeneratorLibrary.NUMPY_LEGACY, value.get_state(legacy=False)
        elif type(value) is random.Random:
            kind, state = GeneratorLibrary.PYTHON, value.getstate()
        else:
            return None
        return {
            NodeKey.KIND: NodeKind.GENERATOR,
            NodeKey.LIBRARY: kind,
            NodeKey.VALUE: self.encode(state, path),
        }

    def _record(self, value: Any, path: str) -> Node:
        """Describe a value of the script's own class, if the class says that it is only data."""
        kind = type(value)
        node: Node = {NodeKey.CLASS: [kind.__module__, kind.__qualname__]}
        if isinstance(value, enum.Enum):
            return {
                **node,
                NodeKey.KIND: NodeKind.ENUM,
                NodeKey.VALUE: self.encode(value.value, path),
            }
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {
                **node,
                NodeKey.KIND: NodeKind.NAMEDTUPLE,
                NodeKey.VALUE: self._items(value, path),
            }
        if dataclasses.is_dataclass(kind) or kind in (types.SimpleNamespace, argparse.Namespace):
            return {
                **node,
                NodeKey.KIND: NodeKind.RECORD,
                NodeKey.VALUE: self._pairs(attributes(value), path),
            }
        return None


def label(key: object, number: int) -> object:
    """Return what stands for a key in a path. A tensor's text changes, so its number does."""
    return number if type(key) not in SCALARS and isinstance(key, torch.Tensor) else key


def _identity(tensor: torch.Tensor) -> object:
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def attributes(value: object) -> dict[str, Any]:
    """Return an object's attributes, those in slots included."""
    slots = [name for kind in type(value).__mro__ for name in _slots(kind) if hasattr(value, name)]
    return {**{name: getattr(value, name) for name in slots}, **getattr(value, "__dict__", {})}


def _slots(kind: type) -> list[str]:
    members = (
        n for n, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType)
    )
    return [name for name in members if name != "__dict__"]


def _text(value: Any, path: str) -> Node:
    for name, (kind, to_text, _) in TEXTS.items():
        if isinstance(value, kind):
            return {NodeKey.KIND: name, NodeKey.VALUE: to_text(value)}
    raise unstorable(value, path)


def unstorable(value: object, path: str) -> CheckpointError:
    """Make the error for a value that has no encoding."""
    kind = type(value)
    return CheckpointError(
        f"{path} cannot be stored: it is a {kind.__module__}.{kind.__qualname__}. State is made "
        "of numbers, text, tensors, arrays, generators, containers and dataclasses. Keep the "
        "value out of the state, or track its owner through state_dict and load_state_dict."
    )
