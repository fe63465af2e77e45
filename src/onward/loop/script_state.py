"""The state that a script keeps without saying so: its variables, and what its objects hold."""

import platform
import sys
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from onward.data.workers import is_death_of_worker
from onward.format import EditKey, Moment, RestorePoint, ScriptKey
from onward.introspect import variables
from onward.introspect.frames import running_modules
from onward.introspect.iterators import Chain, Counts, is_supported
from onward.introspect.variables import Site, Variables
from onward.loop.attempt import Attempt
from onward.loop.position import Position
from onward.loop.script_files import check_files
from onward.loop.script_messages import ScriptMessages
from onward.state.changes import Baseline, Copies, is_same_value, is_within
from onward.state.decode import Decoder
from onward.state.decode_changes import ABSENT, ChangeDecoder
from onward.state.elsewhere import ENVIRONMENTS, FULL_QUEUE
from onward.state.encode import Encoder, Node
from onward.state.encode_changes import ChangeEncoder
from onward.state.members import Kind, kind_of
from onward.state.tracked import Tracked
from onward.tensors.distributed.sharding import is_sharded
from onward.tensors.memory import is_out_of_memory
from onward.tensors.torch_private import STEPPED_FLAG, own_parameters

CONFIG = "run.config"
_ODD_OBJECTS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_UNKNOWN = sys.maxsize


@dataclass
class _Mark:
    """The script at one moment. The values are referred to, not copied."""

    values: dict[str, Any]
    step: int = 0
    counts: list[Counts] | None = None  # of the `for` statements
    site: Site = field(default_factory=list)
    operands: list[dict[int, Any]] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)
    objects: Copies | None = None


class ScriptState:
    """Saves what has changed since the loop began, and puts it back into a resumed script.

    On entering a loop it makes a `Baseline` of all that the live variables, the tracked objects and
    the data sets lead to. A snapshot holds only the differences, so a value that the script has
    merely computed from its config is computed anew on a resume.

    On its way to an interrupted pass, a resumed script runs the top of the epoch again, and what
    follows each finished pass. So the variables and the objects' members are also marked at
    those moments, and that code sees them as it did the first time; only arrays have moved on.
    """

    def __init__(self, attempt: Attempt, tracked: Tracked, values: dict[Any, Any]) -> None:
        self._attempt, self._tracked, self._values = attempt, tracked, values
        self.roots: dict[str, object] = {}  # what to watch beside the variables, by name
        self.data: dict[str, object] = {}  # the same for data sets
        self.ignored: dict[str, list[object]] = {}  # by loader: what it saves in its own way
        self.kept_files: set[str] = set()  # the script's files that an adapter itself resumes
        self._is_on = attempt.settings.variables == "auto"
        self._baseline: Baseline | None = None
        self._variables: Variables | None = None
        self._loop = -1
        self._initial: dict[str, Any] = {}
        self._given = 0  # a digest of the config, the arguments and the code
        self._marks: dict[str, _Mark] = {}
        # This epoch's passes so far, and the last one's, which tell what marks may be needed.
        self._passes = self._passes_before = _UNKNOWN
        self._remade: dict[str, int] = {}  # what the top of this epoch has assigned, with its `id`
        self._is_rewinding = False
        # Set for a rewind that is to leave the script's own state as the exception has left it.
        self.only_tracked = False
        self.asks_for_batches = True  # False while a library's trainer does that for it
        self.recalled_step: int | None = None  # what `run.step` was at the moment last recalled
        self._saved: tuple[Node, ChangeDecoder] | None = None  # while resuming
        self._messages = ScriptMessages(attempt)

    @property
    def keeps_variables(self) -> bool:
        return self._is_on and is_supported()

    # What the core tells

    def begin_loop(self, number: int, is_rewinding: bool) -> None:
        """Make the baseline. An interrupted loop that is entered again keeps the one it has."""
        if self._is_on and not is_supported():
            self._is_on = False
            self._attempt.say(
                f"the script's own variables are not saved on {platform.python_implementation()} "
                f"{platform.python_version()}. Keep what the loop changes in run.state."
            )
        self._variables = Variables() if self._is_on else None
        self._marks, self._remade, self._passes = {}, {}, _UNKNOWN
        self._is_rewinding = is_rewinding and self._baseline is not None
        if self._is_rewinding:
            return
        self._loop, self._baseline = number, None
        self._initial = self._variables.read() if self._variables else {}
        try:
            self._baseline = self._make_baseline()
        except _ODD_OBJECTS as error:
            self._give_up(error)
        self._initial = _holdable(self._initial, self._baseline)
        given = (
            self.roots.get(CONFIG),
            sys.argv[1:],
            variables.code_digest() if self._variables else 0,
        )
        self._given = zlib.crc32(repr(given).encode(errors="replace"))
        if number == 0 and self._baseline:
            check_files(self._attempt, self._initial, self._baseline, self._given, self.kept_files)

    def begin_epoch(self) -> None:
        self.recall(Moment.TOP_OF_EPOCH)
        self._marks, self._remade = {}, {}
        self._passes, self._passes_before = 0, self._passes
        if self._passes_before:
            self._mark_with_objects(Moment.TOP_OF_EPOCH, with_iterators=True)

    def begin_pass(self) -> None:
        """Note which variables a resumed script will assign by itself, on its way to this pass."""
        self._passes += 1
        if self._variables:
            top = self._marks.get(Moment.TOP_OF_EPOCH, _Mark({})).values
            now = self._variables.read()
            self._remade = {
                name: id(v) for name, v in now.items() if top.get(name, ABSENT) is not v
            }

    def end_pass(self, label: str) -> None:
        """Mark the end of a pass, or give a resumed script what it had there."""
        self.recall(label)
        if self._passes != self._passes_before:  # Otherwise no further pass is to be expected.
            self._mark_with_objects(label, with_iterators=False)

    def _mark_with_objects(self, moment: str, with_iterators: bool) -> None:
        self.mark(moment, with_iterators)
        self._marks[moment].objects = self._baseline.copies() if self._baseline else None

    def end_loop(self, with_iterators: bool) -> None:
        """Mark the variables for every snapshot from here to the next loop."""
        self.mark(Moment.NOW, with_iterators, also=self._initial)
        self._remade = {}

    def mark(self, moment: str, with_iterators: bool = False, also: Collection[str] = ()) -> None:
        """Remember the variables as they are now. Iterators cannot be read during a `break`."""
        mark = self._read(with_iterators, also)
        mark.values = _holdable(mark.values, self._baseline)
        mark.step = mark.step if self.recalled_step is None else self.recalled_step
        self._marks[moment] = mark

    def release(self) -> None:
        """Let go of the finished loop's objects, as the script is about to build new ones."""
        self._baseline, self._initial, self._marks = None, {}, {}

    def is_gathering(self) -> bool:
        """Tell whether the script may hold batches that a snapshot would miss."""
        return self.asks_for_batches and self._variables is not None and variables.is_gathering()

    # Saving

    def encode(self, encoder: Encoder) -> Node:
        """Describe all that has changed, and name whatever of that cannot be stored."""
        try:
            return self._encode(encoder)
        except _ODD_OBJECTS as error:
            if is_out_of_memory(error) or is_death_of_worker(error):
                raise
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        """Go on with the tracked state alone, as an object has raised when it was looked into."""
        self.release()
        self._messages.unreadable(error)

    def _encode(self, encoder: Encoder) -> Node:
        if not self._baseline:
            return None
        changes = ChangeEncoder(encoder, self._baseline, tuple(self.data), self._left_out())
        position = self._attempt.position
        now = self._marks.get(Moment.NOW) or self._read(with_iterators=True)
        encoded = {Moment.NOW: self._encode_mark(now, changes)}
        edits = changes.edits()
        remade = [name for name, value in now.values.items() if self._remade.get(name) == id(value)]
        self._name_the_lost(changes.lost, now, remade)
        self._name_what_is_elsewhere(self._baseline)
        self._messages.watch_graphs(changes.graphs)
        self._messages.list_kept(encoded[Moment.NOW][ScriptKey.VALUES], edits)
        for moment, mark in self._marks.items() if position.within or position.cut else ():
            if moment not in encoded:
                encoded[moment] = self._encode_mark(mark, changes)
        return {
            ScriptKey.LOOP: self._loop,
            ScriptKey.EDITS: edits,
            ScriptKey.MARKS: encoded,
            ScriptKey.REMADE: remade,
            ScriptKey.GIVEN: self._given,
            ScriptKey.FIRST_VALUES: self._first_values(encoded[Moment.NOW], edits),
            ScriptKey.NAMED: sorted(self._messages.named),
            ScriptKey.NEXT_HOOK: RemovableHandle.next_id,
        }

    def _read(self, with_iterators: bool, also: Collection[str] = ()) -> _Mark:
        if not self._variables:
            return _Mark({}, self._attempt.position.step)
        mark = _Mark(self._variables.read(also), self._attempt.position.step)
        if with_iterators:
            chains = self._chains()
            mark.counts, mark.site = [chain.counts() for _, chain in chains], self._variables.site()
            mark.operands = [
                {slot: v for slot, v in found.items() if kind_of(v) in (Kind.VALUE, Kind.ARRAY)}
                for found in (
                    self._variables.read_operands() if self._attempt.position.within else ()
                )
            ]
            mark.lost = {f"the loop at {at}": c.obstacle for at, c in chains if c.obstacle}
        return mark

    def _chains(self) -> list[tuple[str, Chain]]:
        found = self._variables.iterators() if self._variables else []
        return [(at, Chain(iterator, is_replayed=True)) for at, iterator in found]

    def _encode_mark(self, mark: _Mark, encoder: ChangeEncoder) -> Node:
        values = {
            name: encoder.encode(value, name)
            for name, value in mark.values.items()
            if not is_same_value(self._initial.get(name, ABSENT), value)
        }
        return {
            ScriptKey.VALUES: values,
            ScriptKey.COUNTS: mark.counts,
            ScriptKey.SITE: mark.site,
            ScriptKey.STEP: mark.step,
            ScriptKey.EDITS: [] if mark.objects is None else encoder.edits_back_to(mark.objects),
            ScriptKey.OPERANDS: encoder.encode(mark.operands, "a half-used value"),
        }

    def _first_values(self, mark: Node, edits: list[Node]) -> dict[str, float]:
        """Return what the numbers that the loop has changed were before it, by their paths."""
        first: dict[str, Any] = {name: self._initial.get(name) for name in mark[ScriptKey.VALUES]}
        known = self._baseline.by_path if self._baseline else {}
        for edit in edits:
            if entry := known.get(edit[EditKey.PATH]):
                before = entry.items if isinstance(entry.items, dict) else entry.attributes or {}
                pairs = edit.get(EditKey.PAIRS) or edit.get(EditKey.ATTRIBUTES, ())
                keys = (key for key, _ in pairs if isinstance(key, str))
                first |= {f"{entry.path}.{key}": before.get(key) for key in keys}
        return {path: v for path, v in first.items() if type(v) in (int, float) and v == v}

    def _name_the_lost(self, lost: Mapping[str, str], now: _Mark, remade: list[str]) -> None:
        # What the top of the epoch makes is made again, but an iterator would start over.
        again = [name for name in remade if kind_of(now.values[name]) is not Kind.ITERATOR]
        for path, what in {**lost, **now.lost}.items():
            is_made_again = any(is_within(path.removeprefix("the class of "), n) for n in again)
            is_twice = path in now.lost and what in lost.values()
            if is_made_again or is_twice:
                continue
            is_within_epoch = path in now.lost or any(is_within(path, name) for name in remade)
            self._messages.not_saved(
                path, what, is_within_epoch and bool(self._attempt.position.within)
            )

    def _name_what_is_elsewhere(self, baseline: Baseline) -> None:
        """Name state in other threads and processes. In a data set, that is taken for a cache."""
        for entry, what in baseline.elsewhere.items():
            if what == FULL_QUEUE:  # One that the script hands work to, such as saves, seldom is.
                is_state = entry.value.full()
            elif what == ENVIRONMENTS:  # There, the top of an epoch can reset them.
                is_state = self._attempt.settings.resume_at != "epoch"
            else:
                is_state = not entry.path.startswith(tuple(self.data))
            if is_state:
                self._messages.not_saved(entry.path, what, is_within_epoch=False)

    # Restoring

    def restore(
        self, node: Node, decoder: Decoder, point: str, saved: Position, is_restart: bool
    ) -> None:
        """Put back the objects' changes and the variables, with the script at a `RestorePoint`."""
        earlier = self._saved[1] if self._saved and self._saved[0] is node else None
        self._saved = self.recalled_step = None
        if not node or not self._baseline or node[ScriptKey.LOOP] != self._loop:
            return
        self._messages.named |= set(node[ScriptKey.NAMED] if is_restart else ())
        # A hook that the script adds later must not take the key of one that is restored.
        RemovableHandle.next_id = max(RemovableHandle.next_id, node[ScriptKey.NEXT_HOOK])
        changes = ChangeDecoder(decoder, self._baseline, earlier)
        if self._is_rewinding and self.only_tracked:
            names, edits = self._tracked.objects, node[ScriptKey.EDITS]
            edits = [e for e in edits if any(is_within(e[EditKey.PATH], name) for name in names)]
            changes.apply(edits, undo_others=False)
            return
        self._saved = node, changes
        marks = node[ScriptKey.MARKS]
        mark, is_in_pass = marks[Moment.NOW], point == RestorePoint.PASS
        if is_in_pass and not saved.within:
            mark = marks.get(Moment.CUT, mark)
        elif saved.within and not is_in_pass:  # Its `for` statements have yet to begin.
            mark = {**mark, ScriptKey.COUNTS: None}
        present = self._pair(mark, changes)
        changes.apply(node[ScriptKey.EDITS], undo_others=not self._is_rewinding)
        # After a change of the config, what the epoch's top has just computed from it stays.
        is_changed = is_in_pass and node[ScriptKey.GIVEN] != self._given
        remade = node[ScriptKey.REMADE] if is_changed else ()
        fresh = [name for name in remade if name in present and _is_setting(present[name])]
        self._assign(mark, changes, present, fresh)
        if self._is_rewinding and not self._attempt.host and self._variables:
            self._variables.write(self._set_up_again(node, present))

    def _set_up_again(self, node: Node, present: Mapping[str, Any]) -> dict[str, Any]:
        """Return the objects that the loop has changed, and whose names a cell has since reused.

        A cell that begins with `losses = []` is to go on with the list that it had filled.
        """
        paths = [edit[EditKey.PATH] for edit in node[ScriptKey.EDITS]]
        tracked = {id(each) for each in (*self._tracked.objects.values(), *self._tracked.prepared)}
        return {
            name: first
            for name, first in self._initial.items()
            if name not in node[ScriptKey.MARKS][Moment.NOW][ScriptKey.VALUES]
            and id(present.get(name)) not in tracked
            and any(is_within(path, name) for path in paths)
        }

    def recall(self, moment: str) -> None:
        """Give a resumed script its variables and objects as they were earlier in the epoch."""
        if self._saved and (mark := self._saved[0][ScriptKey.MARKS].get(moment)):
            changes = self._saved[1].again()
            self._saved = self._saved[0], changes
            self.recalled_step = mark[ScriptKey.STEP]
            present = self._pair(mark, changes)
            changes.apply(mark[ScriptKey.EDITS], undo_others=False)
            self._assign(mark, changes, present, ())

    def has_yet_to_arrive(self, moment: str) -> bool:
        """Tell whether the script asks for a batch at another line than it did at that moment."""
        mark = self._saved[0][ScriptKey.MARKS].get(moment) if self._saved else None
        if not mark or not self._variables:
            return False
        return variables.is_elsewhere(self._variables.site(), mark[ScriptKey.SITE])

    def confirm(self) -> None:
        """Say where a changed script or config and the saved state disagree."""
        if self._saved:
            node, changes = self._saved
            if node[ScriptKey.GIVEN] != self._given:
                now = self._first_values(node[ScriptKey.MARKS][Moment.NOW], node[ScriptKey.EDITS])
                self._messages.overruled(node[ScriptKey.FIRST_VALUES], now)
            self._messages.left_out(changes.missing)
            self._messages.unmapped(changes.unmapped)
        self._saved = self.recalled_step = None
        self._is_rewinding = False

    def _pair(self, mark: Node, decoder: ChangeDecoder) -> dict[str, Any]:
        """Read the variables, and have those objects filled that the epoch's top has made again."""
        saved, remade = (
            mark[ScriptKey.VALUES],
            self._saved[0][ScriptKey.REMADE] if self._saved else (),
        )
        present = self._variables.read(also=saved) if self._variables else {}
        for name, node in saved.items():
            decoder.pair(node, present.get(name, ABSENT), may_fill=name in remade)
        return present

    def _assign(
        self, mark: Node, decoder: ChangeDecoder, present: Mapping[str, Any], fresh: Collection[str]
    ) -> None:
        if not self._variables:
            return
        saved = {name: decoder.decode(node) for name, node in mark[ScriptKey.VALUES].items()}
        initial = {} if self._is_rewinding else self._initial
        values = {name: initial[name] for name in present if name in initial} | saved
        self._variables.write(
            {k: v for k, v in values.items() if v is not ABSENT and k not in fresh}
        )
        if mark[ScriptKey.COUNTS] is None:
            return
        self._variables.write_operands(
            decoder.decode(mark[ScriptKey.OPERANDS]), mark[ScriptKey.SITE]
        )
        for (_, chain), counts in zip(self._chains(), mark[ScriptKey.COUNTS], strict=False):
            chain.set_counts(counts)

    def _left_out(self) -> set[int]:
        return {id(each) for group in self.ignored.values() for each in group}

    def _make_baseline(self) -> Baseline:
        tracked, found = self._tracked, self._variables
        ignored = self._left_out()
        # A data set's methods lead to the script's module, whose globals count only as variables.
        ignored.update(map(id, found.script_modules if found else running_modules()))
        without: dict[int, Collection[object]] = {}
        for value in tracked.objects.values():
            _leave_out_state_dict(value, ignored, without)
        prepared = {f"prepared[{n}]": module for n, module in enumerate(tracked.prepared)}
        roots = {**self.data, **self._initial, **(found.modules if found else {}), **prepared}
        roots |= self.roots if found else {}
        stored = {**tracked.objects, "run.state": self._values}
        folder = self._attempt.folder.path
        return Baseline(roots, stored=stored, ignored=ignored, without=without, folder=folder)


def _leave_out_state_dict(
    value: Any, ignored: set[int], without: dict[int, Collection[object]]
) -> None:
    """Note the parts of a tracked object that are saved with its `state_dict`."""
    if isinstance(value, torch.nn.Module):
        ignored.update(map(id, value.parameters()), map(id, value.buffers()))
        has_shards = any(map(is_sharded, value.parameters()))
        for part in value.modules():
            # FSDP2 swaps the weights, and adds hooks of its own in the first step.
            hooks = [name for name in vars(part) if has_shards and "hook" in name]
            without[id(part)] = ["training", *hooks]
            if has_shards:
                ignored.add(id(own_parameters(part)))
    elif type(value).__module__.startswith("onward."):
        ignored.add(id(value))
    elif getattr(type(value), "state_dict", None) is torch.optim.Optimizer.state_dict:
        without[id(value)] = ["state", "defaults", STEPPED_FLAG]
        without |= {id(group): group.keys() - {"params"} for group in value.param_groups}
    elif isinstance(value, LRScheduler):
        without[id(value)] = [
            key for key in value.state_dict() if _is_setting(vars(value).get(key))
        ]


def _holdable(values: Mapping[str, Any], baseline: Baseline | None) -> dict[str, Any]:
    """Leave out new iterators and progress bars: a pass ends when the script lets go of it."""
    known = baseline.by_id if baseline else {}
    return {
        name: value
        for name, value in values.items()
        if id(value) in known or kind_of(value) not in (Kind.ITERATOR, Kind.OUTSIDE)
    }


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(kind_of(item) is Kind.VALUE for item in value)
    return kind_of(value) is Kind.VALUE
