"""Stores what has changed since a `Baseline`: edits of its objects, and the new objects in them."""

import collections
import contextlib
import functools
import itertools
import sys
import types
import weakref
from typing import Any

import numpy
import torch
from torch.nn.utils import parametrize

from onward.errors import CheckpointError
from onward.format import EditKey, NodeKey, NodeKind
from onward.introspect.frames import is_own_file
from onward.introspect.iterators import Chain, is_iterator, remaining_items
from onward.state import mapped, members
from onward.state.changes import Baseline, Copies, Entry, differing, is_same, is_within, join
from onward.state.encode import MAPPINGS, SCALARS, SEQUENCES, Encoder, Node
from onward.state.members import Kind, kind_of
from onward.tensors.trees import byte_size

DEFAULT_FACTORY = "default_factory"
_CONTAINERS = {*MAPPINGS.values(), *SEQUENCES.values(), collections.deque}
_DEEPEST = 100
MOST_DATA = 256 << 20  # bytes of a data set that are worth copying into every snapshot


class ChangeEncoder(Encoder):
    """Adds to an `Encoder`'s file, and can store any object that is written in Python.

    An object of the baseline is stored as its path. A new one is stored by its class's name and
    its members. For what cannot be stored there is a placeholder, and a note in `lost`.
    """

    def __init__(
        self, encoder: Encoder, baseline: Baseline, data: tuple[str, ...], ignored: set[int]
    ) -> None:
        """`data` has the paths of the data sets, and `ignored` the `id`s of what others save."""
        vars(self).update(vars(encoder))  # The two fill the same tables.
        self.lost: dict[str, str] = {}  # by path: what it is
        # By path: the node of autograd that has made a tensor. Only the tensor's values are stored.
        self.graphs: dict[str, torch.autograd.graph.Node] = {}
        self._baseline, self._data, self._ignored = baseline, data, ignored
        self._depth = 0

    def edits(self) -> list[Node]:
        """Describe how each object of the baseline has changed."""
        edits = [self._edit(entry) for entry in self._baseline.changed()]
        for entry in self._baseline.iterators:
            if counts := self._counts(entry.value, entry.path, is_replayed=False):
                edits.append({EditKey.PATH: entry.path, EditKey.COUNTS: counts})
        for entry in self._baseline.mapped:
            self._note_writes(entry.value, entry.path)
        return [edit for edit in edits if edit]

    def edits_back_to(self, copies: Copies) -> list[Node]:
        """Describe the objects that have changed since some copies were made, as they were then."""
        earlier = self._baseline.changed_since(copies).items()
        edits = [
            self._edit_object(entry, attributes, items) for entry, (attributes, items) in earlier
        ]
        return [edit for edit in edits if edit]

    def encode(self, value: Any, path: str) -> Node:
        if type(value) in SCALARS:
            return value
        if entry := self._baseline.by_id.get(id(value)):
            return {NodeKey.KIND: NodeKind.KNOWN, NodeKey.VALUE: entry.path}
        if self._depth > _DEEPEST:
            return self._lose(path, "nested too deeply")
        self._depth += 1
        try:
            return super().encode(value, path)
        finally:
            self._depth -= 1

    def _edit(self, entry: Entry) -> Node:
        value, path, baseline = entry.value, entry.path, self._baseline
        edit: Node = {EditKey.PATH: path}
        if path.startswith(self._data) and self._is_too_much_data(value, path):
            return None
        if entry.kind is Kind.ARRAY:
            self._note_graph(value, path)
            edit[EditKey.VALUE] = self._describe_data(value, path)
            if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
                edit[EditKey.GRADIENT] = self.encode(value.grad, f"{path}.grad")
            return edit
        return self._edit_object(entry, baseline.attributes_of(entry), baseline.items_of(entry))

    def _edit_object(self, entry: Entry, now: dict[str, Any], items: Any) -> Node:
        value, path, lost = entry.value, entry.path, len(self.lost)
        edit: Node = {EditKey.PATH: path}
        if type(value) is not entry.type:
            edit[EditKey.CLASS] = self._class_of(value, path)
        if entry.attributes is not None:
            names = differing(entry.attributes, now)
            pairs = self._attributes({n: now[n] for n in names if n in now}, path)
            is_data = pairs and self._baseline.is_in_data_set(path)
            edit[EditKey.ATTRIBUTES] = self._leave_handles(pairs, now, path) if is_data else pairs
            edit[EditKey.REMOVED_ATTRIBUTES] = [name for name in names if name not in now]
        if entry.items is not None:
            edit |= self._edit_items(entry, items)
            lacks_data = len(self.lost) > lost and self._baseline.is_in_data_set(path)
            if lacks_data and path.rpartition(".")[2] in self._baseline.read_into:
                self._excuse(path)
        # Half of a library's object is worse than none.
        is_library = entry.items is None and not members.is_own_module(entry.type.__module__)
        is_whole = len(self.lost) == lost or not is_library or isinstance(value, _TORCH_OBJECTS)
        return edit if is_whole else None

    def _leave_handles(self, pairs: list[Node], now: dict[str, Any], path: str) -> list[Node]:
        """Leave it to a data set to open again what it opens as it is read, such as a shard.

        What it assigns beside a handle says which one is open, and so is left to it as well.
        """
        read_into = self._baseline.read_into
        handles = [
            name
            for name, node in pairs
            if name in read_into and (self._excuse(join(path, name)) or _is_not_stored(node))
        ]
        marks = [n for n in now if n in read_into and kind_of(now[n]) is Kind.VALUE]
        left = {name: {NodeKey.KIND: NodeKind.NOT_STORED} for name in handles + marks}
        return [list(pair) for pair in (dict(pairs) | left).items()] if handles else pairs

    def _excuse(self, path: str) -> bool:
        """Take back the notes of what is lost within this path, and tell whether there were any."""
        inner = [name for name in self.lost if is_within(name, path)]
        for name in inner:
            del self.lost[name]
        return bool(inner)

    def _edit_items(self, entry: Entry, now: Any) -> Node:
        before, path = entry.items, entry.path
        if is_same(before, now) and not entry.is_bulk:
            return {}
        if isinstance(before, dict) and not entry.is_bulk:
            order = [key for key in before if key in now] + [k for k in now if k not in before]
            if is_same(order, list(now)):
                keys = differing(before, now)
                removed = [key for key in keys if key not in now]
                return {
                    EditKey.PAIRS: self._pairs({key: now[key] for key in keys if key in now}, path),
                    EditKey.REMOVED_KEYS: self._items(removed, path),
                }
        return {EditKey.ITEMS: self._describe_data(now, path)}

    def _attributes(self, found: dict[str, Any], path: str) -> list[Node]:
        return [[name, self.encode(item, join(path, name))] for name, item in found.items()]

    def _describe(self, value: Any, path: str) -> Node:
        kind = Kind.OUTSIDE if id(value) in self._ignored else kind_of(value)
        if type(value) is weakref.ref and self._is_stored(value()):
            return {
                NodeKey.KIND: NodeKind.WEAK_REFERENCE,
                NodeKey.VALUE: self.encode(value(), path),
            }
        if kind is Kind.ITERATOR and is_iterator(value):
            return self._describe_iterator(value, path)
        if kind in (Kind.OUTSIDE, Kind.ITERATOR) and type(value).__name__ != "EagerTensor":
            return self._name(value) or {NodeKey.KIND: NodeKind.NOT_STORED}
        self._note_graph(value, path)
        if isinstance(value, torch.Tensor) and (view := self._view(value)):
            return view
        if node := self._mapped(value, path):
            return node
        if isinstance(value, type | types.ModuleType | types.FunctionType):
            return self._name(value) or self._unnamed_code(value, path)
        if isinstance(value, types.MethodType):
            owner = self.encode(value.__self__, f"{path}.__self__")
            return {NodeKey.KIND: NodeKind.METHOD, NodeKey.VALUE: [owner, value.__name__]}
        if type(value) is functools.partial:
            parts = (value.func, value.args, value.keywords)
            return {NodeKey.KIND: NodeKind.PARTIAL, NodeKey.VALUE: self._items(parts, path)}
        if kind is Kind.OBJECT and type(value) not in _CONTAINERS:
            return self._object(value, path)
        return self._describe_data(value, path)

    def _note_graph(self, value: object, path: str) -> None:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            # Torch refuses to tell for some views whose base has been written to since.
            with contextlib.suppress(RuntimeError):
                if value.grad_fn is not None:
                    self.graphs[path] = value.grad_fn

    def _mapped(self, array: Any, path: str) -> Node:
        """Describe a mapped array that is large, or that the script may go on writing through."""
        if not (place := mapped.place_of(array)):
            return None
        if is_large := mapped.is_large(array):
            self._note_writes(array, path)
        elif isinstance(array.base, numpy.ndarray) or not array.flags.writeable:
            return None
        return {
            NodeKey.KIND: NodeKind.MAPPED,
            NodeKey.VALUE: list(mapped.within(self._baseline.folder, place)),
            NodeKey.DTYPE: self.encode(array.dtype, path),
            NodeKey.SHAPE: list(array.shape),
            NodeKey.ITEMS: None if is_large else self._describe_data(array, path),
        }

    def _note_writes(self, array: object, path: str) -> None:
        if mapped.is_written_since(array, self._baseline.made_at):
            self.lost[path] = LARGE_FILE

    def _is_stored(self, value: object) -> bool:
        return id(value) in self._baseline.by_id or id(value) in self._seen

    def _class_of(self, value: Any, path: str) -> Node:
        """Describe an object's class. Torch's own for a parametrization is made anew."""
        is_module = isinstance(value, torch.nn.Module)
        kind = parametrize.type_before_parametrizations(value) if is_module else type(value)
        return self.encode(kind, f"the class of {path}")

    def _describe_data(self, value: Any, path: str) -> Node:
        try:
            return super()._describe(value, path)
        except CheckpointError:
            return self._lose(path, f"a {type(value).__module__}.{type(value).__qualname__}")

    def _object(self, value: Any, path: str) -> Node:
        is_data = isinstance(value, torch.utils.data.Dataset)
        if not members.is_looked_into(value) or (is_data and self._is_too_much_data(value, path)):
            return {NodeKey.KIND: NodeKind.NOT_STORED}
        found, items = members.attributes_of(value), members.items_of(value)
        if isinstance(value, collections.defaultdict):
            found[DEFAULT_FACTORY] = value.default_factory
        lost = len(self.lost)
        node = {
            NodeKey.KIND: NodeKind.OBJECT,
            NodeKey.CLASS: self._class_of(value, path),
            NodeKey.VALUE: self._attributes(found, path),
            NodeKey.ITEMS: None if items is None else self._describe_data(items, path),
        }
        if isinstance(value, _TORCH_OBJECTS):
            return node
        kind, inner = type(value), list(itertools.islice(self.lost, lost, None))
        if inner and not members.is_own_module(kind.__module__) and _lacks_member(node):
            node[NodeKey.ONLY_WHOLE] = True
            for name in inner:  # The user knows the object, and not its parts.
                del self.lost[name]
            self.lost[path] = f"a {kind.__module__}.{kind.__qualname__}"
        # A data set that lacks its reader makes another. It would not mend a hollow one.
        if self._baseline.is_in_data_set(path):
            node[NodeKey.ONLY_WHOLE] = True
            if not inner and _lacks_member(node):
                self.lost[path] = "an object that holds a file or a connection"
        return node

    def _view(self, tensor: torch.Tensor) -> Node:
        """Describe a tensor that shares its memory with one of the baseline, and so needs none."""
        if type(tensor) is not torch.Tensor or members.size_of(tensor) <= 0:
            return None
        address = tensor.untyped_storage().data_ptr()
        entry = self._baseline.by_storage.get(address)
        base = entry.value if entry else None
        if base is None or (base.untyped_storage().data_ptr(), base.dtype) != (
            address,
            tensor.dtype,
        ):
            return None
        return {
            NodeKey.KIND: NodeKind.VIEW,
            NodeKey.VALUE: [self.encode(base, ""), tensor.storage_offset()],
            NodeKey.SHAPE: list(tensor.shape),
            NodeKey.STRIDE: list(tensor.stride()),
            NodeKey.REQUIRES_GRAD: tensor.requires_grad and tensor.is_leaf,
        }

    def _name(self, code: Any) -> Node:
        """Describe a module, a class or a function by the name under which it can be found."""
        if isinstance(code, types.ModuleType):
            return {NodeKey.KIND: NodeKind.NAME, NodeKey.VALUE: [code.__name__]}
        if not isinstance(code, type | types.FunctionType | types.BuiltinFunctionType):
            return None
        for name in (code.__qualname__, code.__name__):
            parts = [str(code.__module__), *name.split(".")]
            if find_by_name(parts) is code:
                return {NodeKey.KIND: NodeKind.NAME, NodeKey.VALUE: parts}
        return None

    def _unnamed_code(self, code: Any, path: str) -> Node:
        if isinstance(code, type):
            return self._lose(path, "a class that was made in the loop")
        if is_own_file(code.__code__.co_filename):
            return self._lose(path, "a function that was made in the loop")
        return {NodeKey.KIND: NodeKind.NOT_STORED}

    def _describe_iterator(self, iterator: Any, path: str) -> Node:
        if (items := remaining_items(iterator)) is not None:
            return {NodeKey.KIND: NodeKind.ITERATOR, NodeKey.VALUE: self._items(items, path)}
        counts = self._counts(iterator, path, is_replayed=False)
        return {NodeKey.KIND: NodeKind.NOT_STORED, EditKey.COUNTS: counts}

    def _counts(self, iterator: Any, path: str, is_replayed: bool) -> Node:
        if not is_iterator(iterator):  # It is a file that has been closed since.
            return []
        chain = Chain(iterator, is_replayed)
        if chain.obstacle:
            self.lost[path] = chain.obstacle
        return chain.counts()

    def _is_too_much_data(self, value: Any, path: str) -> bool:
        if _rough_size(value) <= MOST_DATA:
            return False
        self.lost[path] = LARGE_DATA
        return True

    def _lose(self, path: str, what: str) -> Node:
        self.lost[path] = what
        return {NodeKey.KIND: NodeKind.NOT_STORED}


LARGE_DATA = "a large part of a data set"
LARGE_FILE = "a large memmap that the loop writes to"
_TORCH_OBJECTS = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.CellType)


def _is_not_stored(node: Node) -> bool:
    return isinstance(node, dict) and node.get(NodeKey.KIND) == NodeKind.NOT_STORED


def _lacks_member(node: Node) -> bool:
    """Tell whether an attribute of an object is not stored."""
    return any(_is_not_stored(inner) for _, inner in node[NodeKey.VALUE])


def find_by_name(parts: list[str]) -> Any:
    """Find a module that is imported already, or something within it. None if there is none."""
    found: Any = sys.modules.get(parts[0])
    for part in parts[1:]:
        found = getattr(found, "__dict__", {}).get(part)
    return getattr(found, "__func__", found) if isinstance(found, staticmethod) else found


def _rough_size(value: Any) -> int:
    """Estimate the bytes of data from a few of its members. Data sets within it do not count."""
    if isinstance(value, torch.utils.data.Dataset):
        inner = members.attributes_of(value).values()
        return sum(_rough_size(v) for v in inner if not isinstance(v, torch.utils.data.Dataset))
    if kind_of(value) is Kind.ARRAY:
        return members.size_of(value)
    items = members.items_of(value) or []
    values = list(items.values()) if isinstance(items, dict) else items
    sample = values[:: len(values) // 8 + 1]
    return byte_size(sample) * len(values) // max(len(sample), 1)
