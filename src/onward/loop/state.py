"""Everything that a snapshot holds: the script's objects and values, and Onward's own parts.

Rank 0's file has it all. Another rank's has what may differ there: its `run.state`, its
generators, its own parts, and under FSDP2 its rows of each sharded tensor.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from onward.errors import CheckpointError, UsageError
from onward.loop.attempt import Attempt
from onward.runs.paths import STATE_FILE, rank_file
from onward.state.decode import Decoder, copy_generator
from onward.state.encode import Encoder, Node
from onward.state.file import StateFile, StoredStateFile
from onward.state.identity import Places, places_in, put_back, unchanged
from onward.state.optimizers import Change
from onward.state.tracked import Tracked
from onward.store.snapshots import SnapshotFiles
from onward.tensors.distributed.sharding import Sharder, local_part
from onward.tensors.gradients import parameters_of
from onward.tensors.modules import is_lazy
from onward.tensors.seeds import GENERATORS


class Part(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class State:
    def __init__(self, attempt: Attempt, sharder: Sharder | None) -> None:
        self._attempt, self._sharder = attempt, sharder
        self.tracked = Tracked()
        self.values: dict[Any, Any] = {}  # `run.state`
        self.parts: dict[str, Part] = {"position": attempt.position}
        self.own_parts: set[str] = set()  # the names of those that differ from rank to rank
        self.changes: list[Change] = []  # where the script now differs from the restored state
        self._misfit: CheckpointError | None = None
        self._last: StateFile | None = None
        self._image: StoredStateFile | None = None  # what is being restored
        self._point = "loop"  # of the last restore
        # For the two points at which a restore may happen: the loop's entry, and the pass's start.
        self._anchors: dict[str, Places] = {"loop": {}, "pass": {}}

    def _roots(self) -> dict[str, Any]:
        return {**self.tracked.objects, "run.state": self.values}

    def _places(self) -> Places:
        return places_in(self._roots(), self.tracked.elsewhere)

    def anchor(self, point: str) -> None:
        """The script is at a point where a restore may happen. See `frameworks.state.anchors`."""
        self._anchors[point] = self._places()

    def images(self) -> dict[str, StateFile]:
        """This rank's state as it is now, by file name. The tensors are not copied yet."""
        group = self._attempt.group
        encoder = Encoder()
        sections: dict[str, Node] = {}
        weights: list[str] = []
        if group.is_rank_zero or self._sharder:
            sections, weights = self.tracked.encode(encoder)
        if not group.is_rank_zero:
            encoder = encoder.with_only_shards()
            weights = [name for name in weights if name in encoder.tensors]
            objects = self.tracked.objects.items()
            generators = {name: value for name, value in objects if isinstance(value, GENERATORS)}
            sections = {"generators": encoder.encode(generators, "__generators__")}
        names = self.parts.keys() if group.is_rank_zero else sorted(self.own_parts)
        places = self._places()
        tree = encoder.tree(
            **sections,
            values=encoder.encode(self.values, "run.state"),
            parts=encoder.encode({n: self.parts[n].state_dict() for n in names}, "__parts__"),
            ranks=group.size,
            anchored={point: unchanged(old, places) for point, old in self._anchors.items()},
        )
        self._last = StateFile(tree, encoder.tensors, weights, self._last)
        return {rank_file(group.rank): self._last}

    def restore(self, place: SnapshotFiles, point: str, is_final: bool = False) -> None:
        """Load what fits. The script may still be on its way to building the rest."""
        group, device = self._attempt.group, self._attempt.device
        # A second restore finds the pages mapped already.
        image = self._image = self._image or StoredStateFile(place.files[STATE_FILE], place.files)
        decoder = Decoder(image.tree, image.tensor, device, image.sharded_reader(self._sharder))
        if self._sharder and not image.tree["sharded"]:
            raise UsageError("--strategy is fsdp, but this run was begun without. Leave it out.")
        self.changes, self._misfit = [], None
        before, self._point = self._places(), point
        try:
            self.changes += self.tracked.restore(image.tree, decoder, is_final)
        except CheckpointError as misfit:
            self._misfit = misfit
        if image.tree["ranks"] != group.size:
            self.changes.append(("the number of processes", image.tree["ranks"], group.size))
        parts = decoder.decode(image.tree["parts"])
        if not parts.keys() <= self.parts.keys():
            raise UsageError("This run was begun with TensorFlow. Go on with --framework tf.")
        if 0 < group.rank < image.tree["ranks"]:  # A rank that is new begins as a copy of rank 0.
            image = StoredStateFile(place.files[rank_file(group.rank)])
            decoder = Decoder(image.tree, image.tensor, device)
            parts |= decoder.decode(image.tree["parts"])
            for name, generator in decoder.decode(image.tree["generators"]).items():
                if name in self.tracked.objects:
                    copy_generator(generator, self.tracked.objects[name])
        self.values.clear()
        self.values.update(decoder.decode(image.tree["values"]))
        put_back(self._roots(), before, set(image.tree["anchored"][point]))
        for name, state in parts.items():
            self.parts[name].load_state_dict(state)

    def forget_image(self) -> None:
        self._image = None

    def warn_of_lost_weights(self) -> None:
        """A resume would go on with random values for whatever is trained but not stored."""
        encoder = Encoder()
        self.tracked.encode(encoder)
        for name, optimizer in self.tracked.hand_written.optimizers.items():
            weights = [local_part(p) for p in parameters_of(optimizer) if not is_lazy(p)]
            if any(weight.numel() and not encoder.name_of(weight) for weight in weights):
                self._attempt.say(
                    f"{name} trains weights that are not tracked, and that a resume would lose. "
                    "Pass their module to run.track."
                )

    def confirm(self, place: SnapshotFiles | None) -> None:
        """The script has arrived where the state was taken, so now all of it has to fit."""
        if self._misfit and place:
            self.restore(place, self._point, is_final=True)
        self.forget_image()
        if self._misfit:
            raise self._misfit
        attempt, step = self._attempt, self._attempt.position.step
        for key, old, new in self.tracked.overruled if place and not place.in_memory else ():
            attempt.say(
                f"the script sets {key} to {new!r} where it was {old!r}, but the saved value is "
                "restored. To change it, set it inside the loop."
            )
        for key, old, new in self.changes if attempt.group.is_rank_zero else ():
            attempt.say(f"{key} has changed from {old!r} to {new!r}, in effect from step {step}")
            facts = {"step": step, "key": key, "old": repr(old), "new": repr(new)}
            attempt.store.log_event("changed", facts)
