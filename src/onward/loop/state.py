"""Everything that a snapshot holds: the script's objects and values, and Onward's own parts.

Rank 0's file has it all. Another rank's has what may differ there: its `run.state`, its
generators, its own parts, under FSDP2 its rows of each sharded tensor, and under ZeRO its share
of the optimizer's state.
"""

import resource
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from onward.errors import CheckpointError, UsageError
from onward.format import Event, NodeKey, Part, RestorePoint, Tree
from onward.loop.attempt import Attempt
from onward.loop.position import Position, parse_position
from onward.loop.script_state import ScriptState
from onward.runs.paths import STATE_FILE, rank_file
from onward.state.decode import Decoder, copy_generator
from onward.state.encode import Encoder, Node
from onward.state.file import StateFile, StoredStateFile, without_garbage_collection
from onward.state.identity import (
    ObjectsByPath,
    at_paths,
    fill_tensors,
    objects_by_path,
    preserve_identity,
    stored_names,
    unchanged,
)
from onward.state.members import outline, size_of
from onward.state.optimizers import Change
from onward.state.tracked import Tracked
from onward.store.snapshots import SnapshotFiles
from onward.tensors.distributed.sharding import Sharder, local_part
from onward.tensors.gradients import parameters_of
from onward.tensors.modules import BufferSlots, is_lazy
from onward.tensors.seeds import GENERATORS
from onward.tensors.writing import write_into

# Of a container, a pass's start notes only so many members: it comes often, and must be quick.
_WIDEST_AT_PASS = 1000
_SMALL_WEIGHT = 1 << 20  # bytes, up to which a copy is as quick as an outline


class Stateful(Protocol):
    """One of Onward's own objects whose state is a part of every snapshot."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class State:
    """Gathers this rank's state into a state file, and restores it from one.

    A resume may restore twice, and the script may still be building its objects in between. So
    `restore` only remembers what does not fit, and `confirm` raises it once the script has arrived.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.sharder = Sharder(attempt.device) if attempt.settings.strategy == "fsdp" else None
        self.tracked = Tracked()
        self.values: dict[Any, Any] = {}  # `run.state`
        self.script = ScriptState(attempt, self.tracked, self.values)
        # Set when a forward pass outside any lane may have left the ranks' buffers different.
        self.buffers_differ = False
        # Set by a trainer that leaves frozen weights alone. They are then copied into a slot only
        # if their outline has changed, and not checked for non-finite values.
        self.trusts_frozen = False
        self.is_in_new_fork = False  # as in `Decoder`, until the first restore
        self._parts: dict[str, Stateful] = {}
        self._per_rank: set[str] = set()
        self.buffers: BufferSlots | None = None
        self.changes: list[Change] = []  # where the script now differs from the restored state
        self._misfit: CheckpointError | None = None
        self._last: StateFile | None = None
        self._files: dict[Path, StoredStateFile] = {}  # what is being restored
        # Weakly, the last restore's tensors: by file and stored name, and by path in the state.
        self._leftovers: dict[StoredStateFile, Mapping[str, torch.Tensor]] = {}
        self._placed: Mapping[str, torch.Tensor] = {}
        self._point: str = RestorePoint.LOOP  # of the last restore
        # For the two points at which a restore may happen: the loop's entry, and the pass's start.
        self._identities: dict[str, ObjectsByPath] = {RestorePoint.LOOP: {}, RestorePoint.PASS: {}}

    def add_part(self, key: str, part: Stateful, per_rank: bool = False) -> None:
        """Save and restore one of Onward's own objects. Without `per_rank`, rank 0's serves all."""
        self._parts[key] = part
        if per_rank:
            self._per_rank.add(key)

    def find_buffers(self) -> BufferSlots:
        """Find where the modules keep their buffers, and remember that as `buffers`."""
        self.buffers = BufferSlots(self.tracked.modules())
        return self.buffers

    def forget_buffers(self) -> None:
        """Have the buffers looked for again, as modules may have been added or changed."""
        self.buffers = None

    def share_buffers(self, source: int = 0) -> None:
        """Give every rank the buffers of one. All ranks call this together."""
        group = self._attempt.group
        if group.size > 1:
            buffers = (self.buffers or self.find_buffers()).present()
            group.broadcast([b for b in buffers if b.layout == torch.strided], source)
            if sparse := [b for b in buffers if b.layout != torch.strided]:
                # The ranks' own may differ in their number of values, which a broadcast cannot.
                own = [b.detach().cpu() for b in sparse] if group.rank == source else []
                sent = group.exchange(own, "the sharing of buffers")[source]
                for buffer, value in [] if own else zip(sparse, sent, strict=True):
                    write_into(buffer, value)
        self.buffers_differ = False

    def _roots(self) -> dict[str, Any]:
        return {**self.tracked.objects, "run.state": self.values}

    def _objects(self) -> ObjectsByPath:
        return objects_by_path(self._roots(), self.tracked.elsewhere)

    def note_identities(self, point: str) -> None:
        """Note which objects the state holds at a point where a restore may happen.

        A restore fills those very objects, so that the script's references to them stay valid.
        """
        widest = _WIDEST_AT_PASS if point == RestorePoint.PASS else None
        self._identities[point] = objects_by_path(self._roots(), self.tracked.elsewhere, widest)

    def files(self, to_resume_from: bool = True) -> dict[str, StateFile]:
        """Return this rank's state as it is now, by file name. The tensors are not copied yet."""
        self._attempt.backlog.work_off(wait=True)  # A skip is journalled before anything holds it.
        group = self._attempt.group
        encoder = Encoder(self._attempt.device)
        sections: dict[str, Node] = {}
        weights: list[str] = []
        if group.is_rank_zero or self.sharder:
            sections, weights = self.tracked.encode(encoder)
        if not group.is_rank_zero:
            encoder = encoder.with_only_shards()
            weights = [name for name in weights if name in encoder.tensors]
            tracked = self.tracked.objects.items()
            generators = {name: value for name, value in tracked if isinstance(value, GENERATORS)}
            sections = {Tree.GENERATORS: encoder.encode(generators, "__generators__")}
        sections[Tree.OPTIMIZER_SHARES] = self.tracked.encode_shares(encoder)
        names = self._parts.keys() if group.is_rank_zero else sorted(self._per_rank)
        objects = self._objects()
        sections[Tree.VALUES] = encoder.encode(self.values, "run.state")
        parts = {name: self._parts[name].state_dict() for name in names}
        sections[Tree.PARTS] = encoder.encode(parts, "__parts__")
        sections[Tree.LOOSE_PARAMETERS] = self.tracked.encode_loose_parameters(encoder)
        sections[Tree.RANKS] = group.size
        sections[Tree.SAME_OBJECTS] = {
            point: unchanged(old, objects) for point, old in self._identities.items()
        }
        since_loop = at_paths(objects, sections[Tree.SAME_OBJECTS][RestorePoint.LOOP])
        sections[Tree.SAME_TENSORS] = stored_names(since_loop, encoder)
        if to_resume_from:  # It comes last, so that no other section depends on it.
            sections[Tree.SCRIPT] = self.script.encode(encoder)
        tree = encoder.tree(**sections)
        stamps = self._frozen_stamps(encoder) if self.trusts_frozen else {}
        weights = [name for name in weights if name not in stamps]
        self._last = StateFile(tree, encoder.tensors, weights, self._last, stamps)
        return {rank_file(group.rank): self._last}

    def _frozen_stamps(self, encoder: Encoder) -> dict[str, object]:
        return {
            name: (weight.data_ptr(), outline(weight))
            for weight in self.tracked.parameters()
            if not weight.requires_grad and size_of(weight) > _SMALL_WEIGHT
            if (name := encoder.name_of(weight))
        }

    @without_garbage_collection()
    def restore(self, saved: SnapshotFiles, point: str, is_final: bool = False) -> None:
        """Load what fits. The script may still be on its way to building the rest."""
        group, device = self._attempt.group, self._attempt.device
        file = self._open(saved)
        decoder = Decoder(file.tree, file.tensor, device, file.sharded_reader(self.sharder))
        decoder.is_in_new_fork, self.is_in_new_fork = self.is_in_new_fork, False
        own_file, own_decoder = file, decoder
        if 0 < group.rank < file.tree[Tree.RANKS]:  # A rank that is new begins as a copy of rank 0.
            own_file = self._open(saved, rank_file(group.rank))
            read_shard = own_file.sharded_reader(self.sharder)
            own_decoder = Decoder(own_file.tree, own_file.tensor, device, read_shard)
        if self.sharder and not file.tree[Tree.SHARDED]:
            raise UsageError("--strategy is fsdp, but this run was begun without. Leave it out.")
        self.changes, self._misfit = [], None
        before, self._point = self._objects(), point
        at_loop = self._identities[RestorePoint.LOOP]
        decoders = {file: decoder, own_file: own_decoder}
        self._reuse_last_restore(
            decoders, at_paths(before, own_file.tree[Tree.SAME_OBJECTS][point])
        )
        fill_tensors(at_loop, own_file.tree.get(Tree.SAME_TENSORS, {}), own_decoder)
        # First, as it gives the tracked objects the structure that their state has to fit.
        changes, position = own_file.tree.get(Tree.SCRIPT), self.position_in(saved)
        self.script.restore(changes, own_decoder, point, position, is_restart=saved.in_memory)
        try:
            shares = self.tracked.read_shares(file, device)
            self.changes += self.tracked.restore(file.tree, decoder, is_final, shares)
        except CheckpointError as misfit:
            self._misfit = misfit
        if file.tree[Tree.RANKS] != group.size:
            self.changes.append(("the number of processes", file.tree[Tree.RANKS], group.size))
        parts = decoder.decode(file.tree[Tree.PARTS])
        if not parts.keys() <= self._parts.keys():
            raise UsageError("This run was begun with TensorFlow. Go on with --framework tf.")
        if own_file is not file:
            file, decoder = own_file, own_decoder
            if not self._misfit:
                self.tracked.restore_loose_parameters(file.tree, decoder)
            parts |= decoder.decode(file.tree[Tree.PARTS])
            for name, generator in decoder.decode(file.tree[Tree.GENERATORS]).items():
                if name in self.tracked.objects:
                    copy_generator(generator, self.tracked.objects[name])
        self.values.clear()
        self.values.update(decoder.decode(file.tree[Tree.VALUES]))
        same = file.tree[Tree.SAME_OBJECTS]
        since_loop = at_paths(at_loop, same[RestorePoint.LOOP])
        preserve_identity(self._objects(), since_loop, at_paths(before, same[point]))
        for name, state in parts.items():
            self._parts[name].load_state_dict(state)
        self._leftovers = {each: decoders[each].leftovers() for each in decoders}
        tensors = {path: v for path, v in self._objects().items() if isinstance(v, torch.Tensor)}
        self._placed = weakref.WeakValueDictionary(tensors)

    def _reuse_last_restore(
        self, decoders: Mapping[StoredStateFile, Decoder], to_fill: ObjectsByPath
    ) -> None:
        """Have a second restore from a file write into the tensors that the first has built.

        One that the script has since put at another path may be filled from that path instead.
        """
        moved = [value for path, value in to_fill.items() if self._placed.get(path) is not value]
        for file in decoders.keys() & self._leftovers.keys():
            decoders[file].reuse(self._leftovers[file], moved)

    def saved_part(self, saved: SnapshotFiles, key: str, of_this_rank: bool = False) -> Any:
        """Return one part's saved state ahead of the restore, or None if it was not saved."""
        file, rank = self._open(saved), self._attempt.group.rank
        if of_this_rank and 0 < rank < file.tree[Tree.RANKS]:
            file = self._open(saved, rank_file(rank))
        parts = dict(file.tree[Tree.PARTS][NodeKey.VALUE])
        return Decoder(file.tree, file.tensor, self._attempt.device).decode(parts.get(key))

    def position_in(self, saved: SnapshotFiles) -> Position:
        """Read where a saved state stands, without restoring it."""
        return Position(**parse_position(self.saved_part(saved, Part.POSITION)))

    def _open(self, saved: SnapshotFiles, name: str = STATE_FILE) -> StoredStateFile:
        """Open a file, once, so that a second restore finds the pages mapped already."""
        path = saved.files[name]
        if path not in self._files:
            is_capped = resource.getrlimit(resource.RLIMIT_DATA)[0] >= 0
            self._files[path] = StoredStateFile(path, saved.files, read_only=is_capped)
        return self._files[path]

    def forget_files(self) -> None:
        """Let go of the files that were being restored."""
        self._files.clear()
        self._leftovers, self._placed = {}, {}

    def warn_of_lost_weights(self) -> None:
        """Warn of weights that are trained but not stored: a resume would have random values."""
        if self.script.keeps_variables:
            return
        encoder = Encoder()
        self.tracked.encode(encoder)
        encoder.encode(self.values, "run.state")
        for name, optimizer in self.tracked.hand_written.optimizers.items():
            weights = [local_part(p) for p in parameters_of(optimizer) if not is_lazy(p)]
            if any(weight.numel() and not encoder.name_of(weight) for weight in weights):
                self._attempt.say(
                    f"{name} trains weights that are not tracked, and that a resume would lose. "
                    "Pass their module to run.track."
                )

    def confirm(self, saved: SnapshotFiles | None) -> None:
        """Raise what still does not fit, now that the script has arrived, and journal changes."""
        if self._misfit and saved:
            self.restore(saved, self._point, is_final=True)
        self.forget_files()
        if self._misfit:
            raise self._misfit
        self.script.confirm()
        attempt, step = self._attempt, self._attempt.position.step
        for key, old, new in self.tracked.overruled if saved and not saved.in_memory else ():
            attempt.say(
                f"the script sets {key} to {new!r} where it was {old!r}, but the saved value is "
                "restored. To change it, set it inside the loop."
            )
        for key, old, new in self.changes if attempt.group.is_rank_zero else ():
            attempt.say(f"{key} has changed from {old!r} to {new!r}, in effect from step {step}")
            facts = {"step": step, "key": key, "old": repr(old), "new": repr(new)}
            attempt.store.log_event(Event.CHANGED, facts)
