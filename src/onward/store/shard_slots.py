"""Holds one machine's shards of the snapshots of a run whose state is spread over several."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onward.store.free_memory import available_memory
from onward.store.layout import first_nonfinite
from onward.store.slots import Slot, Snapshot, affordable_slots, map_file, slot_to_fill
from onward.store.snapshots import ClaimedFiles, Poisoned


@dataclass(frozen=True)
class SnapshotId:
    """Names one snapshot on all machines. Rank 0 gives it its time."""

    step: int
    time: float


class ShardSlots:
    """Keeps the files of this machine's ranks in two slots, between one checkpoint and the next.

    It is the `ShardStore` in each machine's supervisor. Nothing here goes to disk, as a checkpoint
    needs the shards of all machines: for that the ranks write their files themselves.

    No rank fills a slot unless all machines have given one, and a machine gives its older one only
    once the newer is found finite. So all hold the same newest snapshot, or the one before it.
    """

    def __init__(self) -> None:
        self._slots = [Slot(), Slot()]
        self._claimed: Slot | None = None
        self._serial = 0
        self._poisoned: Poisoned | None = None
        self._tears: tuple[frozenset[str], ...] = ()
        self._changed = threading.Condition()

    def claim(self, sizes: Mapping[str, int]) -> ClaimedFiles | None:
        """Return files of these sizes to fill, or None if there is no free slot right now."""
        with self._changed:
            if self._poisoned:
                raise self._poisoned
            if any(slot.busy for slot in self._slots):
                return None
            free = available_memory() + sum(slot.memory for slot in self._slots)
            self._slots.sort(key=lambda slot: (slot.resumable, slot.serial), reverse=True)
            while len(self._slots) > affordable_slots(sum(sizes.values()), free):
                self._slots.pop().resize({})
            self._claimed = slot = slot_to_fill(self._slots)
            if not slot:
                return None
            slot.resize(sizes)
            return ClaimedFiles(slot.files, True, is_spare=len(self._slots) > 1, tears=self._tears)

    def publish(self, snapshot: Snapshot) -> None:
        """Take over the filled files. A thread checks them, as in `SnapshotStore`."""
        with self._changed:
            slot, self._claimed = self._claimed, None
            assert slot
            self._serial += 1
            slot.serial, slot.busy = self._serial, True
        threading.Thread(target=self._check, args=(slot, snapshot), daemon=True).start()

    def _check(self, slot: Slot, snapshot: Snapshot) -> None:
        try:
            contents = {name: map_file(path) for name, path in slot.files.items()}
            if torn := snapshot.torn_in(contents):
                self._tears += (torn,)
            elif weight := next(filter(None, map(first_nonfinite, contents.values())), None):
                self._poisoned = Poisoned(weight, snapshot.step)
            else:
                slot.snapshot = snapshot
        finally:
            with self._changed:
                slot.busy = False
                self._changed.notify_all()

    def held(self) -> frozenset[SnapshotId]:
        """Name the sound snapshots of which this machine has its shards."""
        return frozenset(self._by_id())

    def go_on_from(self, kept: SnapshotId | None) -> dict[str, Path]:
        """Return the files of one snapshot, and forget any other, as a new attempt begins."""
        self._poisoned, slots = None, self._by_id()
        for name, slot in slots.items():
            if name != kept:
                slot.snapshot = None
        return slots[kept].files if kept else {}

    def _by_id(self) -> dict[SnapshotId, Slot]:
        with self._changed:
            self._changed.wait_for(lambda: not any(slot.busy for slot in self._slots))
            return {
                SnapshotId(snapshot.step, snapshot.time): slot
                for slot in self._slots
                if (snapshot := slot.snapshot)
            }
