"""Holds a run's state outside the training loop, and puts it on disk in the background."""

import contextlib
import queue
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol, Self

from onward.config.units import format_size
from onward.errors import CheckpointError, OnwardError
from onward.format import Event
from onward.runs.folder import RunFolder
from onward.runs.lines import Entry
from onward.store.checkpoints import CheckpointWriter, StateFiles
from onward.store.free_memory import available_memory
from onward.store.layout import first_nonfinite
from onward.store.slots import Slot, Snapshot, affordable_slots, map_file, slot_to_fill
from onward.store.writer import WriterProcess

_Jobs = queue.SimpleQueue[Callable[[], None] | None]  # None ends the thread


class Poisoned(OnwardError):
    """Weights hold NaN or infinity. They are never saved, so the run has to go back."""

    def __init__(self, weight: str, step: int) -> None:
        super().__init__(weight, step)
        self.weight, self.step = weight, step

    def __str__(self) -> str:
        return f"{self.weight} turned non-finite before step {self.step}"


@dataclass(frozen=True)
class SnapshotFiles:
    """Gives the paths of a snapshot's files, by their names in a checkpoint."""

    files: dict[str, Path]
    in_memory: bool
    step: int = 0
    time: float = 0.0

    def by_name(self) -> Self:
        """Return files on disk under their plain names, which other machines can open too."""
        return replace(self, files={name: path.resolve() for name, path in self.files.items()})


@dataclass(frozen=True)
class ClaimedFiles(SnapshotFiles):
    """Gives the files to fill, and what a worker needs to know to fill them beside its training."""

    is_spare: bool = False  # whether there is a second slot, so that these may take their time
    tears: tuple[frozenset[str], ...] = ()  # for each snapshot that was torn, the tensors at fault


class ShardStore(Protocol):
    """Keeps, in one machine's memory, its ranks' files of snapshots that span several machines."""

    def claim(self, sizes: Mapping[str, int]) -> ClaimedFiles | None:
        """Reserve files of these sizes, if there is room right now. May raise `Poisoned`."""

    def publish(self, snapshot: Snapshot) -> None:
        """Hand over the claimed files, once the ranks of all machines have filled theirs."""


class SnapshotStore:
    """Keeps a run's snapshots in memory that outlives the workers, and saves them as checkpoints.

    It lives in the supervisor, where workers call it over a socket, or with no supervisor in the
    script's own process. Any thread may call it. To take a snapshot, a worker calls `claim`, writes
    the files that it is given, and calls `publish`. After a restart it reads `newest`.

    There are two slots of memory. Each goes through these states:

        empty     It holds nothing to go on from. `claim` makes it claimed.
        claimed   A worker fills it. `publish` makes it checking; if the worker dies, it is empty.
        checking  A thread scans its weights. With NaN or infinity it is empty, and `claim` and
                  `flush` raise `Poisoned` until `newest` is called. It is empty too if a tensor
                  has changed under its copy. If a save is asked for or due it is saving, and
                  otherwise ready.
        saving    Another thread writes it to disk. Then it is ready, even if the disk refused.
        ready     `flush` or `flush_async` makes it saving, and `claim` makes it claimed.

    A run can go on from a slot that is ready or saving, unless its snapshot is a named one. `claim`
    never takes the only such slot of two, so a kill in mid-copy leaves a whole snapshot.

    When memory is short the store gives up one slot or both, for the rest of the launch. With none,
    `claim` hands out a draft folder on disk, and `publish` checks and commits that.
    """

    def __init__(self, folder: RunFolder, process: WriterProcess | None = None) -> None:
        """With a `process`, which it takes over, the slots' files are written by that."""
        self._folder, self._process = folder, process
        self._writer = CheckpointWriter(folder, process)
        self.shards: ShardStore | None = None  # set by the coordinator of several machines
        self._slots = [Slot(), Slot()]
        self._slots_fitted = (0, 0.0)  # for which size, and when
        self._claimed: Slot | Path | None = None
        self._serial = 0
        self._saved_serial = 0
        self._flushed_serial = 0  # the newest snapshot when `flush_async` was last called
        self._poisoned: Poisoned | None = None
        self._tears: tuple[frozenset[str], ...] = ()
        self._changed = threading.Condition()
        self._jobs_left = 0
        # Two threads, so that a slow disk does not hold up the next snapshot's check.
        self._checks, self._writes = self._start_thread(), self._start_thread()
        with contextlib.suppress(OSError):
            self._writer.checkpoints.tidy()

    def try_saving(self) -> None:
        """Make a trial save, so that no run trains with nowhere to write. Raises if it fails."""
        self._writer.try_saving()

    # Going on from saved state

    def newest(self, spread: SnapshotFiles | None = None) -> SnapshotFiles | None:
        """Return the state to go on from, in memory or else on disk. None for a new run.

        `spread` is a snapshot of which all machines hold their shards. It counts if it is newer.
        """
        with self._changed:
            self._changed.wait_for(lambda: not any(slot.being_checked for slot in self._slots))
            self._poisoned = None
            if slot := self._newest_slot():
                assert slot.snapshot
                return SnapshotFiles(slot.files, True, slot.snapshot.step, slot.snapshot.time)
            self._wait_until_idle()
            self._poisoned = None  # A draft on disk may have been checked only now.
        saved_step = self._folder.record.saved_step
        if spread and (saved_step is None or spread.step > saved_step):
            return spread
        if found := self._writer.checkpoints.newest_sound(self._report_damage):
            path, manifest = found
            self._check_fixed(path, manifest.fixed)
            self._folder.update(saved_step=manifest.step)
            files = {name: path / name for name in manifest.files}
            return SnapshotFiles(files, False, manifest.step, manifest.time)
        if self._folder.record.saved_step is not None:
            raise CheckpointError(
                f"This run was saved at step {self._folder.record.saved_step}, but "
                f"{self._folder.paths.checkpoints} holds no checkpoint to go on from. "
                "Put one back, or start over in a new --dir."
            )
        return None

    def keep_one_slot(self) -> None:
        """Give up the second slot, as the machine's memory has run out."""
        with self._changed:
            self._drop_claim()
            self._shrink_to(1)

    def _check_fixed(self, checkpoint: Path, saved: Mapping[str, object]) -> None:
        """Refuse a checkpoint that was made under another seed, say, than `run.json` gives."""
        fixed, paths = self._folder.record.fixed, self._folder.paths
        for key, value in saved.items():
            if fixed.get(key, value) != value:
                raise CheckpointError(
                    f"{paths.record} has {key} {fixed[key]}, but {checkpoint.name} was saved "
                    f"with {value}. If that is this run's checkpoint, delete {paths.record.name} "
                    "and repeat the run's command with --dir."
                )

    def _report_damage(self, path: Path, reason: str) -> None:
        self._folder.say(f"checkpoint {path.name} is damaged: {reason}")
        self._folder.journal.write(Event.DAMAGED_CHECKPOINT, name=path.name, cause=reason)

    def began(self, step: int, size: int) -> None:
        """Roll the metrics back to the step at which a worker is about to train.

        Its state, of `size` bytes, has loaded, so the launch's config is accepted too.
        """
        self._folder.metrics.roll_back(step)
        self._folder.accept(step)
        self._writer.check_disk_space(size)

    # The record of the run

    def log(self, rows: list[Entry]) -> None:
        """Append rows to the metrics."""
        self._folder.metrics.append(rows)

    def log_event(self, event: str, facts: Entry) -> None:
        """Append an event to the journal. A decision is synced before this returns."""
        self._folder.journal.write(event, **facts)

    def watch_sources(self, files: list[Path]) -> None:
        """Have an edit of these files reported."""
        self._folder.sources.add(files)

    # Taking a snapshot: claim its files, fill them, publish it

    def claim(self, sizes: Mapping[str, int], wait: bool, in_memory: bool) -> ClaimedFiles | None:
        """Return files of these sizes to fill, and drop an earlier claim that was not published.

        Without `wait`, return None unless a slot is free right now, or with no slots a save is due.
        Without `in_memory`, give up the slots. A disk that refuses a draft raises an `OSError`.
        """
        with self._changed:
            self._drop_claim()
            self._fit_slots_to_memory(sum(sizes.values()))
            if not in_memory:
                self._shrink_to(0)
            if wait:
                self._changed.wait_for(lambda: self._poisoned or self._is_free())
            if self._poisoned:
                raise self._poisoned
            if slot := slot_to_fill(self._slots):
                slot.resize(sizes)
                self._claimed = slot
                is_spare = len(self._slots) > 1
                return ClaimedFiles(slot.files, True, is_spare=is_spare, tears=self._tears)
            if self._slots or not self._is_free() or not (wait or self._writer.due):
                return None
            self._claimed = draft = self._writer.checkpoints.draft()
            files = ClaimedFiles({name: draft / name for name in sizes}, in_memory=False)
            return files if in_memory else files.by_name()

    def about_to_claim(self) -> contextlib.AbstractContextManager[None]:
        """Do nothing: in its own process, a claim has no way to go."""
        return contextlib.nullcontext()

    def publish(self, snapshot: Snapshot, save: bool) -> None:
        """Take over the filled files. With `save` they go to disk, whether that is due or not."""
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
        """Drop the claim, and record that the disk refused its files."""
        with self._changed:
            self._drop_claim()
        self._writer.failed(snapshot, error)

    # Making sure that it is on disk

    def flush_async(self) -> None:
        """Start writing the newest snapshot to disk, unless it is there."""
        with self._changed:
            self._flushed_serial = self._serial  # If it is still being checked, it follows.
            slot = self._newest_slot()
            if slot and not slot.busy and slot.serial > self._saved_serial:
                slot.busy = True
                self._submit(self._writes, partial(self._save, slot))

    def save_if_lost(self) -> None:
        """Follow the run folder, and save again if it has lost its checkpoints."""
        with contextlib.suppress(OSError):  # The next save says so.
            self._folder.follow()
        with self._changed:
            if self._jobs_left:
                return
            self._writer.notice_loss()
            if self._writer.is_lost:
                self._saved_serial = 0
                if self._writer.due:
                    self.flush_async()

    def flush(self) -> str | None:
        """Wait until the newest snapshot and every named one is on disk. If not, return why."""
        with self._changed:
            self._wait_until_idle()
            self.save_if_lost()
            self.flush_async()
            self._submit(self._writes, self._writer.save_pending_named)
            self._wait_until_idle()
            if self._poisoned:
                raise self._poisoned
            slot = self._newest_slot()
            if slot and slot.serial <= self._saved_serial and not self._writer.pending_named:
                return None
            if self._writer.is_lost and not self._writer.failure:
                return f"{self._folder.paths.checkpoints} has lost its checkpoints"
            return self._writer.failure

    @property
    def busy(self) -> bool:
        """Tell whether a snapshot is being checked or saved."""
        return self._jobs_left > 0

    def close(self) -> None:
        """Finish the work in hand, free the slots and end the threads. Nothing more is saved."""
        with self._changed:
            self._wait_until_idle()
            self._drop_claim()
            for slot in self._slots:
                slot.resize({})
        if self._process:
            self._process.close()
        self._checks.put(None)
        self._writes.put(None)

    # Under the lock

    def _wait_until_idle(self) -> None:
        self._changed.wait_for(lambda: not self._jobs_left)

    def _newest_slot(self) -> Slot | None:
        return max((s for s in self._slots if s.resumable), key=lambda s: s.serial, default=None)

    def _is_free(self) -> bool:
        return slot_to_fill(self._slots) is not None if self._slots else not self._jobs_left

    def _drop_claim(self) -> None:
        if isinstance(self._claimed, Path):
            shutil.rmtree(self._claimed, ignore_errors=True)
        self._claimed = None

    def _fit_slots_to_memory(self, size: int) -> None:
        """Give up slots that the machine can no longer spare. Look once a second, or on growth."""
        fitted_size, fitted_at = self._slots_fitted
        if size <= fitted_size and time.monotonic() < fitted_at + 1:
            return
        self._slots_fitted = (size, time.monotonic())
        self._writer.check_disk_space(size)
        free = available_memory() + sum(slot.memory for slot in self._slots)
        count = affordable_slots(size, free)
        if count < len(self._slots):
            self._shrink_to(count)
            effect = "one snapshot is held instead of two" if count else "saves go straight to disk"
            self._folder.say(
                f"{format_size(free)} of memory is free for a state of {format_size(size)}, "
                f"so {effect}"
            )

    def _shrink_to(self, count: int) -> None:
        while len(self._slots) > count:
            self._wait_until_idle()
            self._slots.sort(key=lambda slot: (slot.resumable, slot.serial), reverse=True)
            self._slots.pop().resize({})

    # In the background

    def _check(self, slot: Slot, snapshot: Snapshot, save: bool) -> None:
        # Mapping takes as long as the check, so a save reuses it.
        contents = _map_files(slot.files)
        if torn := snapshot.torn_in(contents):
            self._tears += (torn,)
        is_sound = not torn and self._is_finite(snapshot, contents)
        with self._changed:
            slot.snapshot = snapshot if is_sound else None
            save = save or slot.serial <= self._flushed_serial
            is_only_job = self._jobs_left == 1  # A save that is merely due does not queue up.
            slot.busy = is_sound and (save or (self._writer.due and is_only_job))
            if slot.busy:
                self._submit(self._writes, partial(self._save, slot, contents))

    def _is_finite(self, snapshot: Snapshot, contents: StateFiles) -> bool:
        """Scan the weights, and keep the first failure for `claim` or `flush` to raise."""
        for content in contents.values():
            if weight := first_nonfinite(content):
                self._poisoned = self._poisoned or Poisoned(weight, snapshot.step)
                return False
        return True

    def _save(self, slot: Slot, contents: StateFiles | None = None) -> None:
        assert slot.snapshot
        try:
            is_saved = self._writer.save(slot.snapshot, contents or _map_files(slot.files))
            if is_saved and slot.resumable:
                self._saved_serial = slot.serial
        finally:
            slot.busy = False

    def _commit_draft(self, draft: Path, snapshot: Snapshot) -> None:
        contents = _map_files({path.name: path for path in draft.iterdir()})
        if self._is_finite(snapshot, contents):
            self._writer.save(snapshot, contents, draft)
        else:
            shutil.rmtree(draft, ignore_errors=True)

    def _submit(self, jobs: _Jobs, job: Callable[[], None]) -> None:
        self._jobs_left += 1
        jobs.put(job)

    def _start_thread(self) -> _Jobs:
        # Not an executor: those refuse work once the interpreter exits, as the last save may.
        jobs: _Jobs = queue.SimpleQueue()

        def work() -> None:
            while job := jobs.get():
                try:
                    job()
                except Exception as error:
                    self._writer.failure = f"cannot save: {error!r}"
                    self._folder.say(self._writer.failure)
                finally:
                    with self._changed:
                        self._jobs_left -= 1
                        self._changed.notify_all()
                del job  # It may hold a mapping, which would count as this process's memory.

        threading.Thread(target=work, name="onward-store", daemon=True).start()
        return jobs


def _map_files(files: Mapping[str, Path]) -> StateFiles:
    return {name: map_file(path) for name, path in files.items()}
