"""Taking snapshots: when one is due, copying the state, and making sure of the last save."""

import math
import time
from dataclasses import dataclass

from onward.config.units import format_duration
from onward.errors import INTERRUPTED, CheckpointError
from onward.loop.attempt import Attempt
from onward.loop.capture import Capture, Filled
from onward.loop.metrics import MetricLog
from onward.loop.pacing import Pacing
from onward.loop.state import State
from onward.protocol.status import Phase
from onward.runs.source_watch import IMPORTS
from onward.store.slots import Snapshot
from onward.tensors.host_copy import Stopwatch, can_pin

_LOOK_AGAIN = 0.05  # seconds, after finding no free slot
# A stop waits for a validation that is shorter than this.
_SHORT_WAIT = 1.0
# Seconds for which the last save is retried: as long as the work at stake took, within bounds.
_PATIENCE = (15.0, 3600.0)


@dataclass
class _Pending:
    """An extra snapshot whose copy from a device is under way."""

    filled: Filled
    stopwatch: Stopwatch | None  # around its start
    seconds: float  # the same by the host's clock

    def cost(self) -> float:
        """Return the seconds that it has cost the training, once the copy is done."""
        filled, on_device = self.filled, self.stopwatch.seconds() if self.stopwatch else None
        start = (self.seconds if on_device is None else on_device) - filled.seconds_pinning
        return max(start, filled.seconds_to_launch) + filled.seconds_at_fence


class Snapshots:
    """Decides at each safe point whether to take a snapshot, save a checkpoint, or stop.

    A snapshot is *filled* (the state is copied into a slot of the store) and then *published*.
    `Pacing` spaces them. One that is due to be saved waits for a free
    slot; any other is put off. The ranks exchange their wishes, so that all act together.

    A snapshot that nothing waits for is an *extra* one. Its copy from a device goes on beside the
    next step, and it is *pending* until a safe point finds that done. The store may yet find it
    torn, so no stop and no save relies on one.
    """

    def __init__(self, attempt: Attempt, state: State, metrics: MetricLog) -> None:
        self._attempt, self._state, self._metrics = attempt, state, metrics
        self._store, self._status, self._position = attempt.store, attempt.status, attempt.position
        self._group = attempt.group
        self._capture = Capture(attempt, state)
        self._sources_watched = 0
        self._only_at_epochs = attempt.settings.resume_at == "epoch"
        self.save_requested = False  # a checkpoint at the next safe point
        self.stopped_with: int | None = None  # the exit code, once a stop has been carried out
        self._revision = 0  # of the position in the newest snapshot
        self._snapshot_at = 0.0
        self._pacing, self._pacing_of_tries = Pacing(), Pacing()  # A try finds no free slot.
        self._save_step = self._save_epoch = math.inf
        self._last_chance: int | None = None  # a step
        self._began = time.monotonic()
        self._reserve: Filled | None = None  # filled but not published; see `_at_end_of_pass`
        self._pending: _Pending | None = None
        self._pass_ended_at: float | None = None
        self._gap = math.inf  # from a pass's end to the next safe point, the last time

    def begin(self, is_restart: bool) -> None:
        """Tell the store that training begins or goes on. Raises for unstorable state.

        A restart does not measure the state: the launch has, and that takes as long as restoring.
        """
        self._store.began(self._position.step, 0 if is_restart else self._capture.size())
        self._status.began, self._last_chance = True, self._attempt.resume_point.save_at
        self._revision, self.stopped_with = self._position.revision, None
        self._pacing, self._pacing_of_tries = Pacing(), Pacing()
        self._plan_next_save()

    def at_safe_point(self, pass_ended: bool) -> None:
        """Take a snapshot if one is due, and raise `SystemExit` after it if a stop is asked for."""
        if self._pending:
            self._publish_pending(wait=False)
        now = time.monotonic()
        if self._pass_ended_at is not None:
            self._gap, self._pass_ended_at, self._reserve = now - self._pass_ended_at, None, None
        if pass_ended:
            return self._at_end_of_pass(now)
        timed = now >= self._snapshot_at and self._is_stale() and self._group.is_rank_zero
        stop, save = self._status.stop, self._is_save_due()
        if self._group.size > 1:  # What any rank wants, all do.
            wish = (stop, save, timed, self._state.buffers_differ)
            wishes = self._group.exchange(wish, "a safe point")
            stop, save, timed, buffers_differ = map(max, zip(*wishes, strict=True))
            if buffers_differ:
                self._state.share_buffers()
        self.save_requested = save  # It stays due on every rank, whichever asked.
        if not (stop or save or timed):
            return self._metrics.flush_if_due(now)
        if self._only_at_epochs and self._position.within:
            return self._stop_in_epoch(stop) if stop else self._metrics.flush_if_due(now)
        if not all(self._group.exchange(self.can_take(), "a safe point")):
            return None
        self._take(save or bool(stop))
        return self._stop(stop) if stop else None

    def own_size(self) -> int:
        """Return the bytes of this rank's state as it is now. The other ranks need not call it."""
        return self._capture.own_size()

    def can_take(self) -> bool:
        """Tell whether a run could go on from here.

        It could not while gradients wait for an optimizer step, or batches for an update.
        """
        hand_written, is_in_pass = self._state.tracked.hand_written, self._position.within
        if is_in_pass and self._only_at_epochs:
            return False
        has_not_trained = hand_written.optimizers and not hand_written.stepped
        if is_in_pass and has_not_trained and self._state.script.is_gathering():
            return False
        return not hand_written.waiting()

    def during_validation(self, on_all_ranks: bool) -> None:
        """Stop in a long validation, if asked to, with the state from just before it."""
        if not on_all_ranks and self._group.size > 1:
            return
        if self._pending:
            self._publish_pending(wait=False)
        is_long = self._pass_ended_at and time.monotonic() - self._pass_ended_at > _SHORT_WAIT
        wish = (self._status.stop if is_long else 0, self._reserve is not None)
        stops, reserves = zip(*self._group.exchange(wish, "an evaluation"), strict=True)
        if self._reserve and all(reserves) and max(stops):
            self._capture.publish(self._reserve, True)
            self._revision, self.save_requested = self._position.revision, False
            self._stop(max(stops))

    def publish_reserve(self) -> None:
        """Save the end of the last pass, as the run has failed for good in what follows it."""
        reserve, self._reserve = self._reserve, None
        if reserve and reserve.snapshot.step == self._position.step:
            self._capture.publish(reserve, True)

    def settle(self) -> None:
        """Finish a pending snapshot without the other ranks, as the loop or the attempt ends."""
        if self._pending and self._capture.salvage(self._pending.filled):
            self._finish_pending(self._pending)

    def request_save(self) -> None:
        """Ask for a checkpoint at the next safe point."""
        if not self._attempt.is_resuming:
            self.save_requested = True

    def save_if_stale(self) -> None:
        """Save whatever is not saved, at a loop's end or the script's."""
        is_wanted = self._is_stale() or self.save_requested
        if any(self._group.exchange(is_wanted, "the save at the end of a loop")):
            self._take(save=True)

    def take_waiting(self) -> None:
        """Take a snapshot now, waiting for a slot if need be."""
        if filled := self._fill(wait=True):
            self._capture.publish(filled, self._is_save_due())

    def save_named(self, name: str) -> None:
        """Capture the state at once, as a checkpoint that no run goes on from."""
        if not self._attempt.is_resuming and (filled := self._fill(wait=True, name=name)):
            self._capture.publish(filled, True)

    def flush(self) -> str | None:
        """Wait for the disk, on all ranks. Returns what is wrong if something is not on it."""
        with self._status.during(Phase.SAVE):
            return self._group.exchange(self._store.flush(), "the wait for the disk")[0]

    def retry_final_save(self, retake: bool) -> None:
        """Retry the last save for a while, and raise if the disk still refuses it.

        With `retake` the state is captured again, as there may have been no memory to hold it.
        """
        patience = min(max(_PATIENCE[0], time.monotonic() - self._began), _PATIENCE[1])
        deadline = time.monotonic() + patience
        if trouble := self.flush():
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
            if retake:
                self.save_if_stale()
            trouble = self.flush()

    def close(self) -> None:
        self.settle()
        self._capture.close()

    def _is_stale(self) -> bool:
        return self._position.revision != self._revision

    def _is_save_due(self) -> bool:
        position = self._position
        is_planned = position.step >= self._save_step or position.epoch >= self._save_epoch
        return self.save_requested or is_planned

    def _at_end_of_pass(self, now: float) -> None:
        """Fill a reserve snapshot, for a stop in a long validation or a failure for good.

        A resume from here would skip the pass, and leave the variables that its steps set unset.
        So the next safe point is the better one, unless it is far off.
        """
        self._pass_ended_at = now
        is_last_chance = self._position.step == self._last_chance and self._is_stale()
        is_wanted = (is_last_chance or self._gap > _SHORT_WAIT) and self.can_take()
        if not all(self._group.exchange(is_wanted, "the end of a pass")):
            return
        if is_last_chance:
            self._take(save=True)
            return
        # A validation that cannot work fails the first time, and there may be no second attempt.
        can_restart = self._attempt.supervised and self._attempt.settings.max_restarts
        self._reserve = self._fill(wait=self._gap == math.inf and not can_restart)

    def _take(self, save: bool) -> None:
        began, is_extra = time.monotonic(), not (save or self._only_at_epochs)
        device = self._attempt.device
        stopwatch = Stopwatch(device) if is_extra and can_pin(device) else None
        filled = self._fill(wait=not is_extra, is_extra=is_extra)
        if save:
            self.save_requested = False
            self._plan_next_save()
        if filled and not filled.is_under_way:
            self._capture.publish(filled, save)
        if filled and not is_extra:
            self._revision = self._position.revision
        if filled and (save or filled.is_on_disk):
            return  # It may have waited for the disk, which says nothing about the next one.
        seconds = time.monotonic() - began
        if not filled:
            self._plan_next_snapshot(seconds, is_taken=False)
        elif not filled.is_under_way:
            self._plan_next_snapshot(seconds - filled.seconds_pinning)  # That happens only once.
        else:
            if stopwatch:
                stopwatch.stop()
            self._pending, self._snapshot_at = _Pending(filled, stopwatch, seconds), math.inf

    def _publish_pending(self, wait: bool) -> None:
        if self._pending and self._capture.is_over(self._pending.filled, wait):
            self._finish_pending(self._pending)

    def _finish_pending(self, pending: _Pending) -> None:
        self._pending, cost = None, pending.seconds
        if not pending.filled.is_dropped:
            self._capture.publish(pending.filled, False)
            cost = pending.cost()
        self._plan_next_snapshot(cost)

    def _plan_next_snapshot(self, cost: float, is_taken: bool = True) -> None:
        pacing, least = (self._pacing, 0) if is_taken else (self._pacing_of_tries, _LOOK_AGAIN)
        pause = max(pacing.pause_after(cost, self._attempt.resume_point.interruptions), least)
        longest = self._attempt.settings.save_every.seconds or math.inf
        self._snapshot_at = time.monotonic() + min(pause, longest)

    def _plan_next_save(self) -> None:
        every, position = self._attempt.settings.save_every, self._position
        self._save_step = math.inf
        if every.steps:
            self._save_step = (position.step // every.steps + 1) * every.steps
        if every.epochs:
            self._save_epoch = (position.epoch // every.epochs + 1) * every.epochs
        if self._last_chance is not None and position.step < self._last_chance:
            self._save_step = min(self._save_step, self._last_chance)

    def _fill(self, wait: bool, name: str | None = None, is_extra: bool = False) -> Filled | None:
        """Copy the state into the store without publishing it. None if there is no room now."""
        if self._pending and name:  # Rank 0 may be alone in asking for this one.
            self.settle()
        elif self._pending:
            self._publish_pending(wait=True)
        self._reserve = None
        rows = self._metrics.take_rows()
        if files := IMPORTS.files()[self._sources_watched :]:
            self._sources_watched += len(files)
            self._store.watch_sources(files)
        position = self._position
        at_epoch_end = position.step == position.epoch_began_at
        snapshot = Snapshot(
            position.step, position.epoch, time.time(), at_epoch_end, name, self._metrics.latest()
        )
        try:
            return self._capture.take(snapshot, wait, is_extra)
        finally:
            if rows:  # Only now, or the claim would wait for them to be written.
                self._store.log(rows)

    def _stop_in_epoch(self, code: int) -> None:
        """Stop with the newest snapshot, which under `--resume-at epoch` is of an epoch's top."""
        self._attempt.say("the steps of this epoch will be repeated, as --resume-at is epoch")
        self._stop(code, retake=False)

    def _stop(self, code: int, retake: bool = True) -> None:
        self.retry_final_save(retake)
        self.stopped_with = code
        exit = self._attempt.end_with(SystemExit(code))
        if code == INTERRUPTED and not self._attempt.host:
            step = self._position.step
            self._attempt.say(f"stopped and saved at step {step}; run the loop again to go on")
            raise KeyboardInterrupt  # as in any other cell
        raise exit
