"""Copies the state of all ranks into the files of a snapshot. `snapshots.py` decides when."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from onward.loop.attempt import Attempt
from onward.loop.drift import DriftGuard
from onward.loop.state import State
from onward.protocol.status import Phase
from onward.state.file import Buffer, StateFile, without_garbage_collection
from onward.store.slots import Snapshot
from onward.store.snapshots import ClaimedFiles
from onward.tensors.distributed.sharding import local_part
from onward.tensors.gradients import inner_optimizers, parameters_of
from onward.tensors.host_copy import HostCopy

T = TypeVar("T")
_Report = tuple[
    dict[str, dict[str, int]], float
]  # of a rank: checksums by file, seconds at the fence

# After so many torn snapshots nothing is copied late: the optimizer seems to pass the fence by.
_MOST_TEARS = 2
_SALVAGE_PATIENCE = 5.0  # seconds. The device may be waiting for a rank that has died.


@dataclass
class Filled:
    """A snapshot whose files are claimed and filled, or still filling, and not yet published."""

    snapshot: Snapshot
    is_on_disk: bool = False
    is_shared: bool = False  # Each rank has copied its own file.
    is_spread: bool = False  # Each machine holds the files of its own ranks.
    is_under_way: bool = False  # on this rank, or on any if it is shared
    is_dropped: bool = False  # while it was under way
    copies: dict[str, HostCopy] = field(default_factory=dict)  # this rank's, by file
    seconds_pinning: float = 0.0
    seconds_to_launch: float = 0.0  # the copies
    seconds_at_fence: float = 0.0  # known once they are done


@dataclass(frozen=True)
class _Order:
    """The arguments of one `Capture.take`."""

    snapshot: Snapshot
    wait: bool
    is_extra: bool


class Capture:
    """Claims files from the store, has the ranks fill them, and publishes them.

    What an optimizer owns, the weights and its own state, changes only in its step. So an extra
    snapshot copies those from a device *late*, beside the next forward and backward pass, and the
    next step of any optimizer waits for that on the device. All else is copied first. If a script
    does change a late tensor before then, the store drops the snapshot and names the tensor, which
    from then on is copied first too.
    """

    def __init__(self, attempt: Attempt, state: State) -> None:
        self._attempt, self._state = attempt, state
        self._store, self._group = attempt.store, attempt.group
        self._is_sharded = attempt.settings.strategy == "fsdp"
        self._drift = DriftGuard(attempt, state.tracked)
        self._buffers: dict[Path, Buffer] = {}
        # A state that grows needs a new buffer each time, so that is a part of a snapshot's cost.
        self._resized: set[Path] = set()
        self._under_way: list[HostCopy] = []
        self._hook: RemovableHandle | None = None

    def size(self) -> int:
        """Return the size of a checkpoint in bytes. Raises for state that cannot be stored."""
        return sum(self._exchange(self.own_size()))

    @without_garbage_collection()
    def own_size(self) -> int:
        """Return this rank's share of that size."""
        files = self._state.files()
        for file in files.values():
            file.release()
        return sum(_sizes(files).values())

    # Filling

    @without_garbage_collection()
    def take(self, snapshot: Snapshot, wait: bool, is_extra: bool) -> Filled | None:
        """Claim files and fill them, or return None if there is no room.

        Only an extra snapshot may be returned while it is under way, or be spread. All ranks call
        this together. Only a named snapshot of replicated state needs rank 0 alone, so that a
        script may ask for it there alone.
        """
        is_solo = snapshot.name is not None and not self._is_sharded
        if is_solo and not self._group.is_rank_zero:
            return None
        while self._under_way:  # of a snapshot that was dropped, into what may be the same files
            self._under_way.pop().wait()
        with contextlib.nullcontext() if wait else self._store.about_to_claim():
            return self._take(_Order(snapshot, wait, is_extra), is_solo)

    def _take(self, order: _Order, is_solo: bool) -> Filled | None:
        files = self._state.files(to_resume_from=order.snapshot.name is None)
        try:
            with self._attempt.status.during(Phase.SAVE):
                if not is_solo and self._has_large_files():
                    return self._take_shards(order, files)
                if is_solo or self._group.size == 1:
                    return self._take_here(order, files)
                return self._take_gathered(order, files)
        finally:
            for file in files.values():
                file.release()

    def _has_large_files(self) -> bool:
        """Tell whether the ranks beyond 0 hold too much to send it to rank 0."""
        return self._is_sharded or self._state.tracked.has_shares

    def _take_here(self, order: _Order, files: dict[str, StateFile]) -> Filled | None:
        claimed = self._claim(order, _sizes(files))
        self._close_stale_buffers()
        if not claimed:
            return None
        filled = Filled(order.snapshot, is_on_disk=not claimed.in_memory)
        outcome = self._fill(order, claimed, files, filled)
        return self._conclude(filled, [(outcome, bool(filled.copies))])

    def _take_gathered(self, order: _Order, files: dict[str, StateFile]) -> Filled | None:
        """Send each rank's own state, which is little, to rank 0, which holds all the rest."""
        self._drift.check()
        is_rank_zero = self._group.is_rank_zero
        for theirs in self._exchange({} if is_rank_zero else files):
            files = {**files, **theirs}
        filled = self._take_here(order, files) if is_rank_zero else Filled(order.snapshot)
        return filled if self._exchange(filled is not None)[0] else None

    def _take_shards(self, order: _Order, files: dict[str, StateFile]) -> Filled | None:
        """Have each rank copy its own file. The snapshot counts once all of them have."""
        first_here = self._group.rank - self._attempt.resume_point.rank_info.local_rank
        by_rank = self._exchange((first_here, _sizes(files)))
        sizes = {name: size for _, own in by_rank for name, size in own.items()}
        # Rank 0's time names the snapshot on all machines.
        claimed, taken_at = self._exchange((self._claim(order, sizes), order.snapshot.time))[0]
        snapshot, is_spread = replace(order.snapshot, time=taken_at), False
        if not claimed and order.is_extra and self._attempt.resume_point.rank_info.machines > 1:
            sizes = {n: size for at, own in by_rank if at == first_here for n, size in own.items()}
            shards = self._store.shards if self._group.rank == first_here else None
            claims = self._exchange(shards.claim(sizes) if shards else None)
            if is_spread := all(claims[first] for first, _ in by_rank):
                claimed = claims[first_here]
        self._close_stale_buffers()
        if not claimed:
            return None
        filled = Filled(snapshot, not claimed.in_memory, is_shared=True, is_spread=is_spread)
        outcome = self._fill(order, claimed, files, filled)
        return self._conclude(filled, self._exchange((outcome, bool(filled.copies))))

    def _claim(self, order: _Order, sizes: dict[str, int]) -> ClaimedFiles | None:
        # The store's memory is out of reach for shards on other machines.
        machines = self._attempt.resume_point.rank_info.machines
        in_memory = machines == 1 or not self._has_large_files()
        try:
            return self._store.claim(sizes, order.wait, in_memory)
        except OSError as error:
            self._store.give_up(order.snapshot, error)
            return None

    def _close_stale_buffers(self) -> None:
        """Unmap the files that the store has given up. Pinned, they would keep their memory."""
        for path in [path for path, buffer in self._buffers.items() if buffer.is_stale]:
            self._buffers.pop(path).close()
            self._resized.add(path)

    def _fill(
        self, order: _Order, claimed: ClaimedFiles, files: dict[str, StateFile], filled: Filled
    ) -> bool | OSError:
        try:
            if not claimed.in_memory:
                for name, file in files.items():
                    file.write(claimed.files[name])
                return True
            buffers = {name: self._buffer(claimed.files[name]) for name in files}
        except OSError as error:
            return error
        new = [buffers[name] for name in files if claimed.files[name] not in self._resized]
        if not order.wait and not all(buffer.warm for buffer in new):
            return False
        overlaps = order.is_extra and claimed.is_spare
        for name, file in files.items():
            buffer = buffers[name]
            pinning = buffer.seconds_pinning
            copy = buffer.fill(file, self._late_tensors(file, claimed) if overlaps else ())
            filled.seconds_pinning += buffer.seconds_pinning - pinning if buffer in new else 0
            if copy and overlaps:
                filled.copies[name] = copy
                filled.seconds_to_launch += copy.seconds_to_launch
                self._under_way.append(copy)
            elif copy:
                copy.wait()
        return True

    def _buffer(self, path: Path) -> Buffer:
        if path not in self._buffers:
            self._buffers[path] = Buffer(path)
        return self._buffers[path]

    def _conclude(
        self, filled: Filled, outcomes: list[tuple[bool | OSError, bool]]
    ) -> Filled | None:
        """Take in how each rank's filling has gone, and whether it is still under way."""
        errors = [outcome for outcome, _ in outcomes if isinstance(outcome, OSError)]
        if errors and not filled.is_spread:
            self._store.give_up(filled.snapshot, errors[0])
        if not all(outcome is True for outcome, _ in outcomes):
            return None
        filled.is_under_way = any(is_under_way for _, is_under_way in outcomes)
        if self._under_way and not self._hook:
            self._hook = register_optimizer_step_pre_hook(self._fence)
        return filled

    # Copying beside the training

    def _late_tensors(self, file: StateFile, claimed: ClaimedFiles) -> set[str]:
        """Name the tensors on a device that are expected to change only in an optimizer's step."""
        on_devices = {name: tensor for name, tensor in file.tensors.items() if not tensor.is_cpu}
        if not on_devices or len(claimed.tears) >= _MOST_TEARS:
            return set()
        addresses = {tensor.data_ptr() for tensor in self._owned_by_optimizers()}
        names = {name for name, tensor in on_devices.items() if tensor.data_ptr() in addresses}
        return names.difference(*claimed.tears)

    def _owned_by_optimizers(self) -> Iterator[torch.Tensor]:
        for outer in self._state.tracked.hand_written.optimizers.values():
            for optimizer in (outer, *inner_optimizers(outer).values()):
                states = getattr(optimizer, "__dict__", {}).get("state")
                values: list[object] = [*parameters_of(optimizer)]
                for state in states.values() if isinstance(states, dict) else ():
                    values += state.values() if isinstance(state, dict) else ()
                for value in values:
                    tensor = local_part(value) if isinstance(value, torch.Tensor) else None
                    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
                    if tensor is not None and is_plain and tensor.layout == torch.strided:
                        yield tensor

    def _fence(self, *hook_arguments: object) -> None:
        if not is_compiling():
            for copy in self._under_way:
                copy.fence()

    def is_over(self, filled: Filled, wait: bool) -> bool:
        """Tell whether a snapshot has arrived, or is dropped. For a shared one, all ranks ask."""
        for copy in filled.copies.values() if wait else ():
            copy.wait()
        is_done = all(copy.is_done() for copy in filled.copies.values())
        own = (filled.is_dropped, self._report(filled) if is_done else None)
        dropped, reports = zip(*self._exchange(own) if filled.is_shared else [own], strict=True)
        filled.is_dropped = any(dropped)
        if all(reports):
            self._take_in(filled, reports)
        return all(reports)

    def salvage(self, filled: Filled) -> bool:
        """Do as `is_over` does, with no word to the other ranks and no long wait for the device.

        A shared snapshot is dropped. It is over only when the other ranks have heard of that.
        """
        filled.is_dropped = True
        if filled.is_shared and self._group.size > 1:
            return False
        with contextlib.suppress(RuntimeError):  # The device has failed.
            if all(copy.is_done(_SALVAGE_PATIENCE) for copy in filled.copies.values()):
                self._take_in(filled, [self._report(filled)])
                filled.is_dropped = False
        return True

    def _report(self, filled: Filled) -> _Report:
        checksums = {name: copy.checksums() for name, copy in filled.copies.items()}
        return checksums, sum(copy.seconds_at_fence() for copy in filled.copies.values())

    def _take_in(self, filled: Filled, reports: Sequence[_Report]) -> None:
        """Add the checksums and the cost of the finished copies, and let go of their tensors."""
        checksums = {name: each for files, _ in reports for name, each in files.items()}
        filled.snapshot = replace(filled.snapshot, checksums=checksums)
        filled.seconds_at_fence = max(seconds for _, seconds in reports)
        filled.copies, filled.is_under_way, self._under_way = {}, False, []

    # Publishing

    def publish(self, filled: Filled, save: bool) -> None:
        """Hand a whole snapshot to the store that gave its files."""
        if not filled.is_spread:
            self._store.publish(filled.snapshot, save)
        elif self._store.shards and not self._attempt.resume_point.rank_info.local_rank:
            self._store.shards.publish(filled.snapshot)

    def _exchange(self, value: T) -> list[T]:
        return self._group.exchange(value, "a snapshot")

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None
        while self._buffers:
            self._buffers.popitem()[1].close()


def _sizes(files: dict[str, StateFile]) -> dict[str, int]:
    return {name: file.layout.size for name, file in files.items()}
