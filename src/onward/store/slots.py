"""Provides the memory that snapshots go into: two slots, so that a kill in mid-copy leaves one."""

import contextlib
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.store.layout import torn_tensors
from onward.store.memory_files import HAS_MEMORY_FILES, memory_file


@dataclass(frozen=True)
class Snapshot:
    """Describes the state in a slot. The checkpoint's manifest is made from it."""

    step: int
    epoch: int
    time: float
    epoch_ended: bool = False  # whether no step of the next epoch is done
    # A named snapshot may come from the middle of a step, so no run goes on from it.
    name: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    # By file and name, for the tensors that were copied while training went on. See `HostCopy`.
    checksums: dict[str, dict[str, int]] = field(default_factory=dict)

    def torn_in(self, contents: Mapping[str, memoryview]) -> frozenset[str]:
        """Name the tensors in these files that the script has changed under their copy."""
        return frozenset(
            name
            for file, content in contents.items()
            for name in torn_tensors(content, self.checksums.get(file, {}))
        )


class Slot:
    """Holds one snapshot's files in this process's memory. A worker opens them by path.

    `SnapshotStore` describes its states, and changes them under its own lock.
    """

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self.snapshot: Snapshot | None = None  # set once the files are whole and found finite
        self.serial = 0  # higher is newer
        self.busy = False  # being checked or written to disk

    @property
    def resumable(self) -> bool:
        """Tell whether a run can go on from this slot."""
        return self.snapshot is not None and self.snapshot.name is None

    @property
    def being_checked(self) -> bool:
        return self.busy and self.snapshot is None

    @property
    def files(self) -> dict[str, Path]:
        folder = Path(f"/proc/{os.getpid()}/fd")
        return {name: folder / str(number) for name, number in self._descriptors.items()}

    @property
    def memory(self) -> int:
        """Count the bytes that the files really occupy."""
        return sum(os.fstat(number).st_blocks * 512 for number in self._descriptors.values())

    def resize(self, sizes: Mapping[str, int]) -> None:
        """Forget the snapshot, and hold exactly these files. Pages that remain are reused."""
        self.snapshot = None
        for name in self._descriptors.keys() - sizes.keys():
            # Truncating frees the memory even while a worker still has the file mapped.
            os.ftruncate(self._descriptors[name], 0)
            os.close(self._descriptors.pop(name))
        for name, size in sizes.items():
            if name not in self._descriptors:
                self._descriptors[name] = memory_file("onward-snapshot")
            os.ftruncate(self._descriptors[name], size)


def affordable_slots(size: int, free: int) -> int:
    """Return how many snapshots of this size to hold, if `free` bytes could be had for them."""
    if not HAS_MEMORY_FILES:
        return 0
    # Half of what is free stays free: a later batch may be larger than any so far.
    return min(2, free // 2 // size)


def slot_to_fill(slots: list[Slot]) -> Slot | None:
    """Pick the slot that can be overwritten with the least loss, or None if one must wait."""

    def spare(slot: Slot) -> bool:
        others = [other for other in slots if other is not slot]
        return not slot.resumable or not others or any(other.resumable for other in others)

    candidates = [slot for slot in slots if not slot.busy and spare(slot)]
    return min(candidates, key=lambda slot: (slot.resumable, slot.serial), default=None)


class MappedFile(mmap.mmap):
    """A mapping that knows its file, so that another process can map the same."""

    path: Path


def map_file(path: Path) -> memoryview:
    """Map a file's bytes, without a copy. The mapping ends with the last view of it."""
    with path.open("rb") as file:
        mapping = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.path = path
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_SEQUENTIAL)
    return memoryview(mapping)
