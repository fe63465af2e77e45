"""When snapshots are taken, and making sure of the last one."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.config.units import format_duration
from onward.errors import CheckpointError
from onward.loop.attempt import Attempt
from onward.loop.drift import DriftWatch
from onward.loop.metrics import MetricLog
from onward.loop.state import State
from onward.protocol.status import Phase
from onward.state.file import Buffer, StateFile, identify
from onward.store.slots import Snapshot
from onward.store.snapshots import SnapshotFiles

# Copies the state of all ranks into a place of the store's.


class Capture:
    def __init__(self, attempt: Attempt, state: State) -> None:
        self._attempt, self._state = attempt, state
        self._store, self._group = attempt.store, attempt.group
        self._is_sharded = attempt.settings.strategy == "fsdp"
        self._drift = DriftWatch(attempt, state.tracked)
        self._buffers: dict[Path, Buffer] = {}

    def size(self) -> int:
        """Bytes on disk. This also raises for state that cannot be stored."""
        images = self._state.images()
        for image in images.values():
            image.release()
        return sum(self._group.exchange(sum(image.layout.size for image in images.values())))

    def take(self, snapshot: Snapshot, wait: bool) -> bool:
        """Returns whether a place is filled, and so is to be published.

        All ranks call this together. Only a named snapshot of replicated state needs rank 0 alone,
        so that a script may ask for it there alone.
        """
        is_solo = snapshot.name is not None and not self._is_sharded
        if is_solo and not self._group.is_rank_zero:
            return False
        images = self._state.images()
        try:
            with self._attempt.status.during(Phase.SAVE):
                if self._is_sharded:
                    return self._take_shards(snapshot, images, wait)
                if is_solo or self._group.size == 1:
                    return self._take_here(snapshot, images, wait)
                return self._take_gathered(snapshot, images, wait)
        finally:
            for image in images.values():
                image.release()

    def _take_here(self, snapshot: Snapshot, images: dict[str, StateFile], wait: bool) -> bool:
        place = self._claim(snapshot, {n: image.layout.size for n, image in images.items()}, wait)
        return place is not None and self._conclude(snapshot, [self._fill(place, images, wait)])

    def _take_gathered(self, snapshot: Snapshot, images: dict[str, StateFile], wait: bool) -> bool:
        """What is a rank's own is little, so it goes to rank 0, which holds all the rest."""
        self._drift.look()
        leads = self._group.is_rank_zero
        for theirs in self._group.exchange({} if leads else images):
            images = {**images, **theirs}
        return self._group.exchange(leads and self._take_here(snapshot, images, wait))[0]

    def _take_shards(self, snapshot: Snapshot, images: dict[str, StateFile], wait: bool) -> bool:
        """Each rank copies its own file. The place counts once all of them have."""
        all_sizes = self._group.exchange({n: image.layout.size for n, image in images.items()})
        sizes = {name: size for own in all_sizes for name, size in own.items()}
        if not (place := self._group.exchange(self._claim(snapshot, sizes, wait))[0]):
            return False
        return self._conclude(snapshot, self._group.exchange(self._fill(place, images, wait)))

    def _claim(self, snapshot: Snapshot, sizes: dict[str, int], wait: bool) -> SnapshotFiles | None:
        # The store's memory is out of reach for shards on other machines.
        in_memory = not self._is_sharded or self._attempt.plan.rank_info.machines == 1
        try:
            return self._store.claim(sizes, wait, in_memory)
        except OSError as error:
            self._store.give_up(snapshot, error)
            return None

    def _conclude(self, snapshot: Snapshot, outcomes: list[bool | OSError]) -> bool:
        if errors := [outcome for outcome in outcomes if isinstance(outcome, OSError)]:
            self._store.give_up(snapshot, errors[0])
        return all(outcome is True for outcome in outcomes)

    def _fill(
        self, place: SnapshotFiles, images: dict[str, StateFile], wait: bool
    ) -> bool | OSError:
        try:
            if not place.in_memory:
                for name, image in images.items():
                    image.write(place.files[name])
                return True
            buffers = {name: self._buffer(place.files[name]) for name in images}
        except OSError as error:
            return error
        if not wait and not all(buffer.warm for buffer in buffers.values()):
            return False
        for name, image in images.items():
            buffers[name].fill(image)
        return True

    def _buffer(self, path: Path) -> Buffer:
        if path in self._buffers and self._buffers[path].identity != identify(path):
            self._buffers.pop(path).close()
        if path not in self._buffers:
            self._buffers[path] = Buffer(path, self._attempt.device)
        return self._buffers[path]

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()


# When snapshots are taken, and making sure of the last one.

SHARE_OF_TIME = 0.01
_LOOK_AGAIN = 0.05  # seconds, after finding no free slot
# A stop waits for a validation that is shorter than this.
_SHORT_WAIT = 1.0
# Seconds for which the last save is retried: as long as the work at stake took, within bounds.
_PATIENCE = (15.0, 3600.0)


class Saver:
    def __init__(self, attempt: Attempt, state: State, logbook: MetricLog, lanes: Any) -> None:
        self._attempt, self._state, self._logbook = attempt, state, logbook
        self._store, self._status, self._position = attempt.store, attempt.status, attempt.position
        self._group, self._lanes = attempt.group, lanes
        self._capture = Capture(attempt, state)
        self.asked = False  # for a checkpoint at the next safe point
        self.moved = False  # whether the position is ahead of the last snapshot
        self.stopped_with: int | None = None
        self._snapshot_at = 0.0
        self._save_step = self._save_epoch = math.inf
        self._began = time.monotonic()
        # A snapshot of a pass's end. It is used only if a stop comes during validation.
        self._reserve: Snapshot | None = None
        self._pass_ended_at: float | None = None
        self._gap = math.inf  # from a pass's end to the next safe point, the last time

    def begin(self) -> None:
        """Training is about to begin or go on. State that cannot be stored is named now."""
        self._store.began(self._position.step, self._capture.size())
        self._status.began = True
        self.moved, self.stopped_with = False, None
        self._plan_next_save()

    def at_safe_point(self, pass_ended: bool = False) -> None:
        now = time.monotonic()
        if self._pass_ended_at is not None:
            self._gap, self._pass_ended_at, self._reserve = now - self._pass_ended_at, None, None
        if pass_ended:
            return self._at_end_of_pass(now)
        timed = self.moved and now >= self._snapshot_at and self._group.is_rank_zero
        stop, save = self._status.stop, self._is_save_due()
        if self._group.size > 1:  # What any rank wants, all do.
            wishes = self._group.exchange((stop, save, timed, self._lanes.buffers_differ))
            stop, save, timed, differ = map(max, zip(*wishes, strict=True))
            if differ:
                self._lanes.share_buffers()
        self.asked = save  # It stays due on every rank, whichever asked.
        if not (stop or save or timed):
            return self._logbook.flush_if_due(now)
        if not all(self._group.exchange(self.can_take())):
            return None
        self.take(save or bool(stop))
        return self._stop(stop) if stop else None

    def can_take(self) -> bool:
        return not self._state.tracked.hand_written.waiting()

    def _is_save_due(self) -> bool:
        position = self._position
        return self.asked or position.step >= self._save_step or position.epoch >= self._save_epoch

    def _at_end_of_pass(self, now: float) -> None:
        """A run that went on from here would skip the pass, and the script would miss the local
        variables that its steps set. So wait for the next safe point, unless that is far off."""
        self._pass_ended_at = now
        if all(self._group.exchange(self._gap > _SHORT_WAIT and self.can_take())):
            self._reserve = self._fill(wait=False)

    def during_validation(self, on_all_ranks: bool) -> None:
        """Validation starts over after a resume, so a stop goes back to just before it."""
        if not on_all_ranks and self._group.size > 1:
            return
        is_long = self._pass_ended_at and time.monotonic() - self._pass_ended_at > _SHORT_WAIT
        wish = (self._status.stop if is_long else 0, self._reserve is not None)
        stops, reserves = zip(*self._group.exchange(wish), strict=True)
        if self._reserve and all(reserves) and max(stops):
            self._store.publish(self._reserve, True)
            self.moved = self.asked = False
            self._stop(max(stops))

    def take(self, save: bool) -> None:
        """Take a snapshot. One that is to be saved waits for a slot; another is put off."""
        began = time.monotonic()
        snapshot = self._fill(wait=save)
        if save:
            self.asked = False
            self._plan_next_save()
        if snapshot:
            self._store.publish(snapshot, save)
            self.moved = False
        if snapshot and save:
            return  # It may have waited for the disk, which says nothing about the next one.
        now = time.monotonic()
        pause = max((now - began) * (1 / SHARE_OF_TIME - 1), 0 if snapshot else _LOOK_AGAIN)
        self._snapshot_at = now + min(pause, self._attempt.settings.save_every.seconds or math.inf)

    def take_if_due(self) -> None:
        """At a loop's end, or the script's: save whatever is not saved."""
        if any(self._group.exchange(self.moved or self.asked)):
            self.take(save=True)

    def take_waiting(self) -> None:
        """Take a snapshot now, waiting for a slot if need be."""
        if snapshot := self._fill(wait=True):
            self._store.publish(snapshot, self._is_save_due())

    def take_named(self, name: str) -> None:
        if not self._attempt.catching_up_to and (snapshot := self._fill(wait=True, name=name)):
            self._store.publish(snapshot, True)

    def _plan_next_save(self) -> None:
        every, position = self._attempt.settings.save_every, self._position
        if every.steps:
            self._save_step = (position.step // every.steps + 1) * every.steps
        if every.epochs:
            self._save_epoch = (position.epoch // every.epochs + 1) * every.epochs

    def _fill(self, wait: bool, name: str | None = None) -> Snapshot | None:
        """Copy the state into a place of the store's, without publishing it."""
        self._reserve = None
        self._logbook.flush()
        position = self._position
        at_epoch_end = position.step == position.epoch_began_at
        snapshot = Snapshot(
            position.step, position.epoch, time.time(), at_epoch_end, name, self._logbook.latest()
        )
        return snapshot if self._capture.take(snapshot, wait) else None

    def drain(self) -> str | None:
        """All ranks wait for the disk. Returns what is wrong if something is still not on it."""
        with self._status.during(Phase.SAVE):
            return self._group.exchange(self._store.flush())[0]

    def insist(self, retake: Callable[[], None] | None) -> None:
        """The last save: retry it for a while, and fail if the disk still refuses."""
        patience = min(max(_PATIENCE[0], time.monotonic() - self._began), _PATIENCE[1])
        deadline = time.monotonic() + patience
        if trouble := self.drain():
            self._attempt.say(
                f"{trouble}. Retrying for {format_duration(patience)}: make room now."
            )
        while trouble:
            if time.monotonic() > deadline and self._group.is_rank_zero:
                raise CheckpointError(
                    f"The last save failed: {trouble}. Older checkpoints are whole. "
                    "Mend the disk, and the same command goes on from the newest of them."
                )
            time.sleep(0.5)
            if retake:  # There may have been no memory to hold the state.
                retake()
            trouble = self.drain()

    def _stop(self, code: int) -> None:
        self.insist(self.take_if_due)
        self.stopped_with = code
        raise SystemExit(code)

    def close(self) -> None:
        self._capture.close()
