"""Any state as JSON plus named tensors, with its types and its sharing. `decoding` reverses it.

JSON's own scalars stand for themselves. Every other value is an object whose "t" names its kind.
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
from onward.state.file import DTYPE_NAMES
from onward.tensors.distributed.sharding import is_cut_by_rows, is_sharded, local_part
from onward.tensors.modules import is_lazy
from onward.tensors.torch_private import STATE_DICT_METADATA, sparse_indices, sparse_values

Node = Any

SCALARS = frozenset({type(None), bool, int, float, str})
SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
MAPPINGS = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "config": Config,
}
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}

# Values that a short text describes: their type, the way to the text, and the way back.
TEXTS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "complex": (complex, repr, complex),
    "range": (range, lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    "slice": (slice, lambda v: [v.start, v.stop, v.step], lambda v: slice(*v)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "fraction": (fractions.Fraction, str, fractions.Fraction),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: datetime.timedelta(*v),
    ),
    "path": (PurePath, str, Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda v: str(v).removeprefix("torch."), lambda v: vars(torch)[v]),
}

_SEQUENCE_KINDS: dict[type, str] = {kind: name for name, kind in SEQUENCES.items()}
_MAPPING_KINDS: dict[type, str] = {kind: name for name, kind in MAPPINGS.items()}


class Encoder:
    """Collects one snapshot. Tensors are referred to, not copied."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.shared: list[Node] = []  # values that appear more than once, by their number
        self._sharded: dict[str, list[int]] = {}  # the whole shape of each that is only some rows
        self._seen: dict[int, tuple[object, Node]] = {}
        self._names: dict[object, str] = {}
        self._views: dict[object, dict[str, torch.Tensor]] = collections.defaultdict(dict)

    def encode(self, value: Any, path: str) -> Node:
        """`path` names the value in errors, and names its tensors in the file."""
        if type(value) in SCALARS:
            return value
        if known := self._seen.get(id(value)):
            return self._share(known[1])
        node: Node = {}
        if not isinstance(value, tuple | frozenset | bytes | numpy.generic):
            # The value is held too, so that no temporary one takes over its identity.
            self._seen[id(value)] = (value, node)
        described = self._describe(value, path)
        (self.shared[node["v"]] if node else node).update(described)
        return node

    def _share(self, node: Node) -> Node:
        if node.get("t") != "shared":
            self.shared.append(dict(node))
            node.clear()
            node.update(t="shared", v=len(self.shared) - 1)
        return node

    def tree(self, **sections: Node) -> Node:
        """The encoded sections, with the tables that a `Decoder` needs for them."""
        tables = {"shared": self.shared, "aliases": self._aliases(), "sharded": self._sharded}
        return sections | tables

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The name under which this tensor is stored, if it is."""
        return self._names.get(_identity(tensor))

    def with_only_shards(self) -> "Encoder":
        """A new encoder for the file of a rank other than 0, which has no copy of the rest."""
        encoder = Encoder()
        encoder.tensors = {name: self.tensors[name] for name in self._sharded}
        return encoder

    def _aliases(self) -> dict[str, list[int]]:
        """For different views of one storage: its number and size, and each view's offset."""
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
            node = {"t": _MAPPING_KINDS[kind], "v": self._pairs(value, path)}
            if kind is collections.OrderedDict and hasattr(value, STATE_DICT_METADATA):
                node["metadata"] = getattr(value, STATE_DICT_METADATA)
            return node
        if kind in _SEQUENCE_KINDS:
            return {"t": _SEQUENCE_KINDS[kind], "v": self._items(value, path)}
        if kind is collections.deque:
            return {"t": "deque", "v": self._items(value, path), "maxlen": value.maxlen}
        if kind is collections.defaultdict:
            factory = value.default_factory
            if factory is not None and factory not in FACTORIES.values():
                raise unstorable(factory, f"{path}/default_factory")
            name = factory and factory.__name__
            return {"t": "defaultdict", "v": self._pairs(value, path), "factory": name}
        if isinstance(value, numpy.ndarray | numpy.generic):
            return self._array(value, path)
        if kind.__name__ == "EagerTensor":  # By name, so that TensorFlow need not be imported.
            return {"t": "tensorflow", "v": self._array(value.numpy(), path)}
        return self._generator(value, path) or self._record(value, path) or _text(value, path)

    def _items(self, values: Any, path: str) -> list[Node]:
        if SCALARS.issuperset(map(type, values)):
            return list(values)
        return [self.encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def _pairs(self, mapping: Any, path: str) -> list[Node]:
        return [
            [self.encode(key, path), self.encode(value, f"{path}/{key}")]
            for key, value in mapping.items()
            if not is_lazy(value)
        ]

    def _tensor(self, tensor: torch.Tensor, path: str) -> Node:
        if is_sharded(tensor) and is_cut_by_rows(tensor):
            rows = self._tensor(local_part(tensor), path)
            self._sharded[rows["v"]] = list(tensor.shape)
            return rows
        plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not plain or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise unstorable(tensor, path)
        if tensor.layout != torch.strided:
            coo = tensor.detach().to_sparse_coo()
            return {
                "t": "sparse",
                "v": self._items([sparse_indices(coo), sparse_values(coo)], path),
                "shape": list(tensor.shape),
                "layout": str(tensor.layout).removeprefix("torch."),
                "coalesced": coo.is_coalesced(),
            }
        node: Node = {"t": "tensor", "v": self._store(tensor, path)}
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        if tensor.dtype not in DTYPE_NAMES:
            node["dtype"] = str(tensor.dtype).removeprefix("torch.")
            node["shape"] = list(tensor.shape)
        if not tensor.is_contiguous():
            node["stride"] = list(tensor.stride())
        if isinstance(tensor, torch.nn.Parameter):
            node["parameter"] = True
        if tensor.requires_grad and tensor.is_leaf:
            node["requires_grad"] = True
        return node

    def _store(self, tensor: torch.Tensor, path: str) -> str:
        """The tensor's name in the file. Tied weights get one name and are stored once."""
        key = _identity(tensor)
        if tensor.is_conj() or tensor.is_neg():
            return self._store(tensor.resolve_conj().resolve_neg(), path)
        if key not in self._names:
            name = path.encode(errors="replace").decode()
            while name in self.tensors:
                name += "'"
            self._names[key] = name
            self.tensors[name] = tensor
            storage = tensor.untyped_storage()
            self._views[storage.data_ptr() or name][name] = tensor
        return self._names[key]

    def _array(self, value: Any, path: str) -> Node:
        array = numpy.asarray(value)
        if isinstance(value, numpy.ma.MaskedArray) or (array.dtype.hasobject and array.dtype.names):
            raise unstorable(value, path)
        node: Node = {
            "t": "array" if isinstance(value, numpy.ndarray) else "scalar",
            "dtype": self.encode(numpy.lib.format.dtype_to_descr(array.dtype), path),
            "shape": list(array.shape),
        }
        if array.dtype.hasobject:
            node["items"] = self._items(list(array.flat), path)
        elif array.nbytes <= 64:
            node["hex"] = array.tobytes().hex()
        else:
            array = numpy.require(array, requirements=["C", "W"])
            if not (array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8):
                array = array.reshape(-1).view(numpy.uint8)
            node["v"] = self._store(torch.from_numpy(array), path)
        return node

    def _generator(self, value: Any, path: str) -> Node:
        state: Any
        if isinstance(value, torch.Generator):
            kind, state = "torch", [value.device.type, value.get_state()]
        elif isinstance(value, numpy.random.Generator):
            kind, state = "numpy", value.bit_generator.state
        elif isinstance(value, numpy.random.RandomState):
            kind, state = "legacy", value.get_state(legacy=False)
        elif type(value) is random.Random:
            kind, state = "python", value.getstate()
        else:
            return None
        return {"t": "generator", "kind": kind, "v": self.encode(state, path)}

    def _record(self, value: Any, path: str) -> Node:
        """A value of the script's own class, where the class says that it is only data."""
        kind = type(value)
        node: Node = {"class": [kind.__module__, kind.__qualname__]}
        if isinstance(value, enum.Enum):
            return {**node, "t": "enum", "v": self.encode(value.value, path)}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {**node, "t": "namedtuple", "v": self._items(value, path)}
        if dataclasses.is_dataclass(kind) or kind in (types.SimpleNamespace, argparse.Namespace):
            return {**node, "t": "record", "v": self._pairs(attributes(value), path)}
        return None


def _identity(tensor: torch.Tensor) -> object:
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def attributes(value: object) -> dict[str, Any]:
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
            return {"t": name, "v": to_text(value)}
    raise unstorable(value, path)


def unstorable(value: object, path: str) -> CheckpointError:
    kind = type(value)
    return CheckpointError(
        f"{path} cannot be stored: it is a {kind.__module__}.{kind.__qualname__}. State is made "
        "of numbers, text, tensors, arrays, generators, containers and dataclasses. Keep the "
        "value out of the state, or track its owner through state_dict and load_state_dict."
    )
