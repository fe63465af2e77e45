"""Applies what `encode_changes.py` has stored to the objects that a resumed script has built."""

import collections
import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from onward.format import EditKey, NodeKey, NodeKind
from onward.introspect.iterators import Chain, is_iterator
from onward.state import mapped, members
from onward.state.changes import Baseline, Entry, differing
from onward.state.decode import Decoder, copy_generator
from onward.state.encode import MAPPINGS, Node
from onward.state.encode_changes import find_by_name
from onward.state.members import Kind, kind_of
from onward.tensors.seeds import GENERATORS
from onward.tensors.torch_private import attach_parametrizations

ABSENT: Any = object()  # in place of what was not stored, and that the script has not made again
_LISTS = {NodeKind.LIST: list, NodeKind.SET: set, NodeKind.DEQUE: collections.deque}
_CONTAINERS = {**MAPPINGS, **_LISTS, NodeKind.DEFAULTDICT: collections.defaultdict}


class ChangeDecoder(Decoder):
    """Reads a `Decoder`'s file, and rebuilds objects without calling any of their code.

    Where the script has made an object again on its way here, as it does at the top of an epoch,
    that one is filled. So whatever refers to it stays valid, even if that could not be stored.
    """

    def __init__(
        self, decoder: Decoder, baseline: Baseline, earlier: "ChangeDecoder | None" = None
    ) -> None:
        """What an `earlier` decoder of the same file has built is filled again, not made anew."""
        vars(self).update(vars(decoder))  # The two share what they have built.
        self.missing: list[str] = []  # the paths of changed objects that the script no longer has
        self.unmapped: list[str] = []  # the files of mapped arrays that are gone or too short
        self._baseline = baseline
        self._live: dict[int, Any] = {}  # by node: what now stands in its place
        self._earlier: dict[int, Any] = earlier._earlier | earlier._built if earlier else {}
        # By `id`: what belongs to a node already, and so must not be filled from another.
        self._paired = set(map(id, self._earlier.values()))
        self._absences = 0

    def again(self) -> "ChangeDecoder":
        """Return a decoder that reads the file once more, into the same objects."""
        decoder = ChangeDecoder(self, self._baseline, earlier=self)
        decoder._built, decoder.missing, decoder.unmapped = {}, self.missing, self.unmapped
        return decoder

    def pair(self, node: Node, live: Any, may_fill: bool = True) -> None:
        """Note what now stands in a node's place. Call this for all nodes before decoding any."""
        if not isinstance(node, dict) or live is ABSENT:
            return
        node = self.follow(node)
        kind = node[NodeKey.KIND]
        if kind == NodeKind.NOT_STORED:
            self._live[id(node)] = live
        if not may_fill or id(node) in self._live:
            return
        if id(live) in self._paired or id(live) in self._baseline.by_id:
            return
        if kind == NodeKind.OBJECT and kind_of(live) is Kind.OBJECT:
            if self.decode(node[NodeKey.CLASS]) in (type(live), ABSENT):
                self._live[id(node)] = live
                self._paired.add(id(live))
                self._pair_members(node[NodeKey.VALUE], members.attributes_of(live))
                self._pair_items(node[NodeKey.ITEMS], live)
        elif _CONTAINERS.get(kind) is type(live):
            self._live[id(node)] = live
            self._paired.add(id(live))
            self._pair_items(node, live)
        elif kind == NodeKind.TUPLE and isinstance(live, tuple):
            for inner, item in zip(node[NodeKey.VALUE], live, strict=False):
                self.pair(inner, item)

    def _pair_members(self, pairs: list[Node], live: dict[Any, Any]) -> None:
        for key, node in pairs:
            if isinstance(node, dict) and not isinstance(key, dict):
                self.pair(node, live.get(key, ABSENT))

    def _pair_items(self, node: Node, container: Any) -> None:
        items = members.items_of(container)
        if node and isinstance(items, dict):
            self._pair_members(node[NodeKey.VALUE], items)
        elif node and items and not isinstance(container, set):
            for inner, item in zip(node[NodeKey.VALUE], items, strict=False):
                self.pair(inner, item)

    def apply(self, edits: list[Node], undo_others: bool) -> None:
        """Make the baseline's objects as they were when these edits were found.

        With `undo_others`, those that have changed in this process alone are put back.
        """
        known = self._baseline.by_path
        self.missing += [edit[EditKey.PATH] for edit in edits if edit[EditKey.PATH] not in known]
        by_entry = {known[e[EditKey.PATH]]: e for e in edits if e[EditKey.PATH] in known}
        self.offer(
            pair for entry, edit in by_entry.items() for pair in self._tensors_of(entry.value, edit)
        )
        for entry, edit in by_entry.items():
            self._pair_members(
                edit.get(EditKey.ATTRIBUTES, ()), self._baseline.attributes_of(entry)
            )
            if isinstance(entry.items, dict):
                self._pair_members(edit.get(EditKey.PAIRS, ()), self._baseline.items_of(entry))
            if entry.items is not None:
                self._pair_items(edit.get(EditKey.ITEMS), entry.value)
        for entry in list(self._baseline.changed_objects()) if undo_others else ():
            by_entry.setdefault(entry, {})
        for entry, edit in by_entry.items():
            if entry.kind is Kind.OBJECT:
                self._apply_to_object(entry, edit)
            elif entry.kind is Kind.ARRAY and EditKey.VALUE in edit:
                self._apply_to_array(entry, edit)
            elif entry.kind is Kind.ITERATOR and EditKey.COUNTS in edit:
                Chain(entry.value, is_replayed=False).set_counts(edit[EditKey.COUNTS])
        for entry in by_entry:
            attach_parametrizations(entry.value)

    def _tensors_of(self, live: Any, edit: Node) -> Iterator[tuple[Node, torch.Tensor]]:
        if isinstance(live, torch.Tensor):
            yield from self.pairs(edit.get(EditKey.VALUE), live)
            if live.is_leaf and id(live.grad) not in self._baseline.by_id:
                yield from self.pairs(edit.get(EditKey.GRADIENT), live.grad)

    def _apply_to_object(self, entry: Entry, edit: Node) -> None:
        value = entry.value
        kind = self.decode(edit[EditKey.CLASS]) if EditKey.CLASS in edit else entry.type
        if kind is not ABSENT and kind is not type(value):
            object.__setattr__(value, "__class__", kind)
        if entry.attributes is not None:
            wanted = entry.attributes | self._decode_pairs(edit.get(EditKey.ATTRIBUTES, ()))
            for name in edit.get(EditKey.REMOVED_ATTRIBUTES, ()):
                wanted.pop(name, None)
            _set_attributes(value, self._baseline.attributes_of(entry), wanted)
        if EditKey.ITEMS in edit:
            items = self.decode(edit[EditKey.ITEMS])
            if type(items) is type(entry.items):
                members.set_items(value, items)
                entry.is_settled = entry.is_bulk
        elif isinstance(entry.items, dict):
            watched = self._baseline.items_of(entry)
            items = entry.items | self._decode_pairs(edit.get(EditKey.PAIRS, ()))
            for key in self._items(edit.get(EditKey.REMOVED_KEYS, ())):
                items.pop(key, None)
            others = {k: v for k, v in members.base_of(value).items(value) if k not in watched}
            members.set_items(value, items | others)
        elif entry.items is not None:
            members.set_items(value, entry.items)

    def _apply_to_array(self, entry: Entry, edit: Node) -> None:
        live, saved = entry.value, self.decode(edit[EditKey.VALUE])
        if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
            if (live.shape, live.dtype) == (saved.shape, saved.dtype):
                live.data.copy_(saved.detach())
            else:
                live.data = saved.detach().to(live.device)
            if live.is_leaf:
                live.requires_grad_(saved.requires_grad)
                live.grad = self.decode(edit.get(EditKey.GRADIENT))
        elif isinstance(live, GENERATORS) and isinstance(saved, GENERATORS):
            copy_generator(saved, live)
        elif isinstance(live, bytearray) or numpy.shape(live) == numpy.shape(saved):
            live[slice(None) if isinstance(live, bytearray) else ...] = saved
        else:
            self.missing.append(entry.path)
        entry.is_settled = True

    def _decode_pairs(self, pairs: list[Node]) -> dict[Any, Any]:
        decoded = ((self.decode(key), self.decode(node)) for key, node in pairs)
        return {key: item for key, item in decoded if key is not ABSENT and item is not ABSENT}

    def _build(self, node: Node) -> Any:
        kind, absences = node[NodeKey.KIND], self._absences
        if kind in _CONTAINERS:
            value = super()._build(node)
            target = self._target(node, value)
            if self._absences == absences and target is value:
                return value
            members.set_items(target, _without_absent(members.items_of(value)))
            return target
        if kind not in _BUILDERS:
            value = super()._build(node)
            is_whole = self._absences == absences or not isinstance(value, tuple)
            return value if is_whole else ABSENT
        value = _BUILDERS[kind](self, node)
        self._absences += value is ABSENT
        return value

    def _known(self, node: Node) -> Any:
        entry = self._baseline.by_path.get(node[NodeKey.VALUE])
        return entry.value if entry else ABSENT

    def _not_stored(self, node: Node) -> Any:
        live = self._live.get(id(node), ABSENT)
        if node.get(EditKey.COUNTS) and is_iterator(live):
            Chain(live, is_replayed=False).set_counts(node[EditKey.COUNTS])
        return live

    def _named(self, node: Node) -> Any:
        """Find a class or a function. Its module is imported only if its package is already."""
        module = node[NodeKey.VALUE][0]
        if module not in sys.modules and module.partition(".")[0] in sys.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        found = find_by_name(node[NodeKey.VALUE])
        return ABSENT if found is None else found

    def _method(self, node: Node) -> Any:
        owner, name = node[NodeKey.VALUE]
        return getattr(self.decode(owner), name, ABSENT)

    def _partial(self, node: Node) -> Any:
        absences = self._absences
        function, arguments, keywords = self._items(node[NodeKey.VALUE])
        if self._absences != absences:
            return ABSENT
        return functools.partial(function, *arguments, **keywords)

    def _weak_reference(self, node: Node) -> Any:
        target = self.decode(node[NodeKey.VALUE])
        return ABSENT if target is ABSENT else weakref.ref(target)

    def _items_left(self, node: Node) -> Any:
        return iter(self._items(node[NodeKey.VALUE]))

    def _view(self, node: Node) -> Any:
        base, offset = self._items(node[NodeKey.VALUE])
        try:
            view = base.detach().as_strided(node[NodeKey.SHAPE], node[NodeKey.STRIDE], offset)
        except (AttributeError, RuntimeError):  # The script no longer builds that tensor.
            return ABSENT
        return view.requires_grad_(node[NodeKey.REQUIRES_GRAD])

    def _mapped(self, node: Node) -> Any:
        place, dtype = node[NodeKey.VALUE], self.decode(node[NodeKey.DTYPE])
        values = self.decode(node[NodeKey.ITEMS])
        try:
            array = mapped.map_again(self._baseline.folder, place, dtype, node[NodeKey.SHAPE])
        except (OSError, ValueError):
            self.unmapped.append(place[0])
            return ABSENT if values is None else values
        if values is not None and array.tobytes() != values.tobytes():
            array[...] = values
        return array

    def _target(self, node: Node, otherwise: Any) -> Any:
        return self._live.get(id(node), self._earlier.get(id(node), otherwise))

    def _object(self, node: Node) -> Any:
        value = self._target(node, ABSENT)
        if is_new := value is ABSENT:
            kind = self.decode(node[NodeKey.CLASS])
            if not isinstance(kind, type) or members.kind_of_type(kind) is not Kind.OBJECT:
                return ABSENT
            value = members.new_instance(kind)
        self._built[id(node)] = value  # Known before it is filled, as it may contain itself.
        wanted = self._decode_pairs(node[NodeKey.VALUE])
        if is_new and node.get(NodeKey.ONLY_WHOLE) and len(wanted) < len(node[NodeKey.VALUE]):
            return ABSENT
        present = members.attributes_of(value)
        # What was not stored stays as it is, if the object has it.
        kept = {name: present[name] for name, _ in node[NodeKey.VALUE] if name in present}
        _set_attributes(value, present, kept | wanted)
        if node[NodeKey.ITEMS] is not None:
            members.set_items(value, self.decode(node[NodeKey.ITEMS]))
        attach_parametrizations(value)
        return value


_BUILDERS = {
    NodeKind.KNOWN: ChangeDecoder._known,
    NodeKind.NOT_STORED: ChangeDecoder._not_stored,
    NodeKind.NAME: ChangeDecoder._named,
    NodeKind.WEAK_REFERENCE: ChangeDecoder._weak_reference,
    NodeKind.PARTIAL: ChangeDecoder._partial,
    NodeKind.METHOD: ChangeDecoder._method,
    NodeKind.ITERATOR: ChangeDecoder._items_left,
    NodeKind.VIEW: ChangeDecoder._view,
    NodeKind.MAPPED: ChangeDecoder._mapped,
    NodeKind.OBJECT: ChangeDecoder._object,
}


def _set_attributes(owner: Any, present: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name in differing(present, wanted):
        if name in wanted:
            members.set_attribute(owner, name, wanted[name])
        else:
            members.delete_attribute(owner, name)


def _without_absent(items: Any) -> Any:
    if isinstance(items, dict):
        return {
            key: item for key, item in items.items() if key is not ABSENT and item is not ABSENT
        }
    return [None if item is ABSENT else item for item in items]
