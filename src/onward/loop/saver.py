"""When snapshots are taken, and making sure of the last one."""

import math
import time
from collections.abc import Callable

from onward.config.units import format_duration
from onward.errors import CheckpointError
from onward.loop.attempt import Attempt
from onward.loop.capture import Capture
from onward.loop.compute.lanes import LaneRunner
from onward.loop.logbook import Logbook
from onward.loop.state import State
from onward.protocol.board import Phase
from onward.store.slots import Snapshot

SHARE_OF_TIME = 0.01
_LOOK_AGAIN = 0.05  # seconds, after finding no free slot
# A stop waits for a validation that is shorter than this.
_SHORT_WAIT = 1.0
# Seconds for which the last save is retried: as long as the work at stake took, within bounds.
_PATIENCE = (15.0, 3600.0)


class Saver:
    def __init__(self, attempt: Attempt, state: State, logbook: Logbook, lanes: LaneRunner) -> None:
        self._attempt, self._state, self._logbook = attempt, state, logbook
        self._keeper, self._board, self._position = attempt.keeper, attempt.board, attempt.position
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
        self._keeper.began(self._position.step, self._capture.size())
        self._board.began = True
        self.moved, self.stopped_with = False, None
        self._plan_next_save()

    def at_safe_point(self, pass_ended: bool = False) -> None:
        now = time.monotonic()
        if self._pass_ended_at is not None:
            self._gap, self._pass_ended_at, self._reserve = now - self._pass_ended_at, None, None
        if pass_ended:
            return self._at_end_of_pass(now)
        timed = self.moved and now >= self._snapshot_at and self._group.leads
        stop, save = self._board.stop, self._is_save_due()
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
        wish = (self._board.stop if is_long else 0, self._reserve is not None)
        stops, reserves = zip(*self._group.exchange(wish), strict=True)
        if self._reserve and all(reserves) and max(stops):
            self._keeper.publish(self._reserve, True)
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
            self._keeper.publish(snapshot, save)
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
            self._keeper.publish(snapshot, self._is_save_due())

    def take_named(self, name: str) -> None:
        if not self._attempt.catching_up_to and (snapshot := self._fill(wait=True, name=name)):
            self._keeper.publish(snapshot, True)

    def _plan_next_save(self) -> None:
        every, position = self._attempt.settings.save_every, self._position
        if every.steps:
            self._save_step = (position.step // every.steps + 1) * every.steps
        if every.epochs:
            self._save_epoch = (position.epoch // every.epochs + 1) * every.epochs

    def _fill(self, wait: bool, name: str | None = None) -> Snapshot | None:
        """Copy the state into a place of the keeper's, without publishing it."""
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
        with self._board.during(Phase.SAVE):
            return self._group.exchange(self._keeper.drain())[0]

    def insist(self, retake: Callable[[], None] | None) -> None:
        """The last save: retry it for a while, and fail if the disk still refuses."""
        patience = min(max(_PATIENCE[0], time.monotonic() - self._began), _PATIENCE[1])
        deadline = time.monotonic() + patience
        if trouble := self.drain():
            self._attempt.say(
                f"{trouble}. Retrying for {format_duration(patience)}: make room now."
            )
        while trouble:
            if time.monotonic() > deadline and self._group.leads:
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
