"""Keeps `run.json` up to date while a run is live, and looks out for `onward stop`."""

import threading
import time

from onward.errors import STOPPED
from onward.format import Activity
from onward.protocol.in_flight import InFlightNote
from onward.protocol.status import Phase, WorkerStatus
from onward.runs.folder import RunFolder
from onward.store.snapshots import SnapshotStore

# The division of time is sampled, which costs the training loop nothing.
_SAMPLE_EVERY = 0.05
_WRITE_EVERY = 3.0
_LOOK_EVERY = 0.25
_LONGEST_SAMPLE = 1.0  # A job that is suspended spends no time.

_ACTIVITIES = {
    Phase.STEP: Activity.TRAINING,
    Phase.VALIDATION: Activity.VALIDATION,
    Phase.SAVE: Activity.SAVING,
}


class StatusWriter:
    """Samples rank 0's status page on a thread, and writes its position and times to `run.json`.

    It also passes a request of `onward stop`, which is a file in the run folder, on to that page,
    and has the store look whether the folder and its checkpoints are still there. With no
    supervisor to restart it, a script that may keep the old path of a moved folder is stopped.
    """

    def __init__(
        self, folder: RunFolder, store: SnapshotStore, status: WorkerStatus, supervised: bool
    ) -> None:
        self._folder, self._store, self._status = folder, store, status
        self._supervised, self._moves = supervised, 0
        self._seconds = dict(folder.record.seconds)
        self._furthest = folder.record.step
        self._has_begun = False
        self.stop_requested = False
        self._in_flight = InFlightNote(folder)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="onward-status", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        sampled_at = written_at = looked_at = time.monotonic()
        while not self._ended.wait(_SAMPLE_EVERY):
            now, activity = time.monotonic(), self._activity()
            spent = min(now - sampled_at, _LONGEST_SAMPLE)
            self._seconds[activity], sampled_at = self._seconds.get(activity, 0) + spent, now
            self._in_flight.update(self._status)
            if now >= looked_at + _LOOK_EVERY:
                looked_at = now
                self._look_after_folder()
                if self._folder.take_stop_request():
                    self.stop_requested = True
                    self._status.stop = self._status.stop or STOPPED
            if now >= written_at + _WRITE_EVERY:
                written_at = now
                self.write()

    def _look_after_folder(self) -> None:
        self._store.save_if_lost()
        seen, self._moves = self._moves, self._folder.moves
        if self._moves > seen and self._status.knows_dir and not self._supervised:
            self._status.stop = self._status.stop or STOPPED
            self._folder.say(
                "stopping, as the script may still hold the old run.dir; "
                f"go on with onward.start(dir={str(self._folder.paths.root)!r})"
            )

    def _activity(self) -> str:
        """Return the key under `seconds` in `run.json` that the present moment counts for."""
        status = self._status
        if status.phase == Phase.STARTUP or status.is_passing:
            return Activity.RESTARTING if self._has_begun else Activity.STARTING
        self._has_begun = True
        if status.step < self._furthest and status.in_loop:
            return Activity.REPEATED
        self._furthest = max(self._furthest, status.step)
        if status.phase == Phase.STEP and status.waiting:
            return Activity.DATA
        return _ACTIVITIES.get(Phase(status.phase), Activity.OTHER)

    def write(self) -> None:
        """Bring `run.json` up to date now."""
        status = self._status
        seconds = {activity: round(spent, 2) for activity, spent in self._seconds.copy().items()}
        position = {
            "step": status.step,
            "epoch": status.epoch,
            "last_step": status.last_step or None,
        }
        has_position = status.phase != Phase.STARTUP and (status.step or status.in_loop)
        is_own = has_position and not status.is_passing
        self._folder.update(seconds=seconds, **(position if is_own else {}))

    def close(self) -> None:
        self._ended.set()
        self._thread.join()
        self._in_flight.close()
        self.write()
