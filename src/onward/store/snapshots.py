"""The store holds a run's state outside the training loop, and puts it on disk.

It lives in the supervisor, where workers call it over a socket. With no supervisor it lives in
the script's own process. Any thread may call it.
"""

import contextlib
import queue
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onward.config.units import format_size
from onward.errors import CheckpointError, OnwardError
from onward.runs.folder import RunFolder
from onward.runs.lines import Entry
from onward.store.free_memory import available_memory
from onward.store.layout import first_nonfinite
from onward.store.slots import Slot, Snapshot, affordable_slots, map_file, slot_to_fill
from onward.store.writer import Images, Writer


class Poisoned(OnwardError):
    """Weights hold NaN or infinity. They are never saved, so the run has to go back."""

    def __init__(self, weight: str, step: int) -> None:
        super().__init__(weight, step)
        self.weight, self.step = weight, step

    def __str__(self) -> str:
        return f"{self.weight} turned non-finite before step {self.step}"


@dataclass(frozen=True)
class SnapshotFiles:
    """Where a snapshot's files are, by their names in a checkpoint."""

    files: dict[str, Path]
    in_memory: bool
    step: int = 0
    time: float = 0.0


class SnapshotStore:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writer = Writer(folder)
        self._slots = [Slot(), Slot()]
        self._slots_judged = (0, 0.0)  # for which size, and when
        self._claimed: Slot | Path | None = None
        self._serial = 0
        self._saved_serial = 0
        self._poisoned: Poisoned | None = None
        self._changed = threading.Condition()
        self._jobs_left = 0
        # Two threads, so that a slow disk does not hold up the next snapshot's check.
        self._checks, self._writes = self._start_thread(), self._start_thread()
        with contextlib.suppress(OSError):
            self._writer.checkpoints.tidy()

    # Going on from saved state

    def newest(self) -> SnapshotFiles | None:
        """The state to go on from: in memory if possible, else on disk. None for a new run."""
        with self._changed:
            self._changed.wait_for(lambda: all(s.snapshot or not s.busy for s in self._slots))
            self._poisoned = None
            if slot := self._newest_slot():
                assert slot.snapshot
                return SnapshotFiles(slot.files, True, slot.snapshot.step, slot.snapshot.time)
            self._changed.wait_for(lambda: not self._jobs_left)
        if found := self._writer.checkpoints.newest_sound(self._report_damage):
            path, manifest = found
            self._folder.update(saved_step=manifest.step)
            files = {name: path / name for name in manifest.files}
            return SnapshotFiles(files, False, manifest.step, manifest.time)
        if self._folder.record.saved_step is not None:
            raise CheckpointError(
                f"This run was saved at step {self._folder.record.saved_step}, but "
                f"{self._writer.checkpoints.folder} holds no checkpoint to go on from. "
                "Put one back, or start over in a new --dir."
            )
        return None

    def _report_damage(self, path: Path, reason: str) -> None:
        self._folder.say(f"checkpoint {path.name} is damaged: {reason}")
        self._folder.journal.write("damaged_checkpoint", name=path.name, cause=reason)

    def began(self, step: int, size: int) -> None:
        """A worker stands at this step, with so many bytes of state, and is about to train."""
        self._folder.metrics.roll_back(step)
        self._folder.accept(step)
        self._writer.check_room(size)

    # The record of the run

    def log(self, rows: list[Entry]) -> None:
        self._folder.metrics.append(rows)

    def log_event(self, event: str, facts: Entry) -> None:
        self._folder.journal.write(event, **facts)

    # Taking a snapshot: claim a place, fill it, publish it

    def claim(self, sizes: Mapping[str, int], wait: bool, in_memory: bool) -> SnapshotFiles | None:
        """A place for files of these sizes. Without `wait`, None unless one is free right now."""
        with self._changed:
            self._drop_claim()
            self._judge_slots(sum(sizes.values()))
            if not in_memory:
                self._shrink_to(0)
            if wait:
                self._changed.wait_for(lambda: self._poisoned or self._is_free())
            if self._poisoned:
                raise self._poisoned
            if slot := slot_to_fill(self._slots):
                slot.resize(sizes)
                self._claimed = slot
                return SnapshotFiles(slot.files, in_memory=True)
            if self._slots or not self._is_free() or not (wait or self._writer.due):
                return None
            self._claimed = draft = self._writer.checkpoints.draft()
            return SnapshotFiles({name: draft / name for name in sizes}, in_memory=False)

    def publish(self, snapshot: Snapshot, save: bool) -> None:
        """The claimed place is filled. With `save` it goes to disk, whether due or not."""
        with self._changed:
            claimed, self._claimed = self._claimed, None
            assert claimed is not None
            if isinstance(claimed, Path):
                self._submit(self._writes, partial(self._commit_draft, claimed, snapshot))
                return
            self._serial += 1
            claimed.serial, claimed.busy = self._serial, True
            self._submit(self._checks, partial(self._check, claimed, snapshot, save))

    def give_up(self, snapshot: Snapshot, error: OSError) -> None:
        """The disk refused a snapshot that had no room in memory."""
        with self._changed:
            self._drop_claim()
        self._writer.failed(snapshot, error)

    # Making sure that it is on disk

    def flush_async(self) -> None:
        """Start writing the newest snapshot to disk, unless it is there."""
        with self._changed:
            slot = self._newest_slot()
            if slot and not slot.busy and slot.serial > self._saved_serial:
                slot.busy = True
                self._submit(self._writes, partial(self._save, slot))

    def flush(self) -> str | None:
        """Wait until the newest state and every named one is on disk. If one is not, say why."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs_left)
            self.flush_async()
            self._submit(self._writes, self._writer.save_pending_named)
            self._changed.wait_for(lambda: not self._jobs_left)
            if self._poisoned:
                raise self._poisoned
            slot = self._newest_slot()
            if slot and slot.serial <= self._saved_serial and not self._writer.pending_named:
                return None
            return self._writer.trouble

    @property
    def busy(self) -> bool:
        return self._jobs_left > 0

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs_left)
            self._drop_claim()
            for slot in self._slots:
                slot.resize({})
        self._checks.put(None)
        self._writes.put(None)

    # Under the lock

    def _newest_slot(self) -> Slot | None:
        return max((s for s in self._slots if s.resumable), key=lambda s: s.serial, default=None)

    def _is_free(self) -> bool:
        return slot_to_fill(self._slots) is not None if self._slots else not self._jobs_left

    def _drop_claim(self) -> None:
        if isinstance(self._claimed, Path):
            shutil.rmtree(self._claimed, ignore_errors=True)
        self._claimed = None

    def _judge_slots(self, size: int) -> None:
        """Give up slots that the machine can no longer spare."""
        judged_size, judged_at = self._slots_judged
        if size <= judged_size and time.monotonic() < judged_at + 1:
            return
        self._slots_judged = (size, time.monotonic())
        self._writer.check_room(size)
        room = available_memory() + sum(slot.memory for slot in self._slots)
        count = affordable_slots(size, room)
        if count < len(self._slots):
            self._shrink_to(count)
            self._folder.say(
                f"{format_size(room)} of memory is free for a state of {format_size(size)}, so "
                + ("one snapshot is held instead of two" if count else "saves go straight to disk")
            )

    def _shrink_to(self, count: int) -> None:
        while len(self._slots) > count:
            self._changed.wait_for(lambda: not self._jobs_left)
            self._slots.sort(key=lambda slot: (slot.resumable, slot.serial), reverse=True)
            self._slots.pop().resize({})

    # In the background

    def _check(self, slot: Slot, snapshot: Snapshot, save: bool) -> None:
        images = _images(slot.files)  # Mapping takes as long as the check, so a save reuses it.
        finite = self._is_finite(snapshot, images)
        with self._changed:
            slot.snapshot = snapshot if finite else None
            slot.busy = finite and (save or (self._writer.due and self._jobs_left == 1))
            if slot.busy:
                self._submit(self._writes, partial(self._save, slot, images))

    def _is_finite(self, snapshot: Snapshot, images: Images) -> bool:
        weight = next(filter(None, map(first_nonfinite, images.values())), None)
        if weight and not self._poisoned:
            self._poisoned = Poisoned(weight, snapshot.step)
        return weight is None

    def _save(self, slot: Slot, images: Images | None = None) -> None:
        assert slot.snapshot
        try:
            if self._writer.save(slot.snapshot, images or _images(slot.files)) and slot.resumable:
                self._saved_serial = slot.serial
        finally:
            slot.busy = False

    def _commit_draft(self, draft: Path, snapshot: Snapshot) -> None:
        images = _images({path.name: path for path in draft.iterdir()})
        if self._is_finite(snapshot, images):
            self._writer.save(snapshot, images, draft)
        else:
            shutil.rmtree(draft, ignore_errors=True)

    def _submit(self, jobs: "_Jobs", job: Callable[[], None]) -> None:
        self._jobs_left += 1
        jobs.put(job)

    def _start_thread(self) -> "_Jobs":
        # Not an executor: those refuse work once the interpreter exits, as the last save may.
        jobs: _Jobs = queue.SimpleQueue()

        def work() -> None:
            while job := jobs.get():
                try:
                    job()
                except Exception as error:
                    self._writer.trouble = f"cannot save: {error!r}"
                    self._folder.say(self._writer.trouble)
                finally:
                    with self._changed:
                        self._jobs_left -= 1
                        self._changed.notify_all()
                del job  # It may hold a mapping, which would count as this process's memory.

        threading.Thread(target=work, name="onward-keeper", daemon=True).start()
        return jobs


_Jobs = queue.SimpleQueue[Callable[[], None] | None]


def _images(files: Mapping[str, Path]) -> Images:
    return {name: map_file(path) for name, path in files.items()}
