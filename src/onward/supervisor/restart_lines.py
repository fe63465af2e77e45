"""Tells the user of each restart: its cause, what it lost, and whether the redone steps matched."""

import time
from dataclasses import dataclass, replace

from onward.config.units import counted, format_duration
from onward.format import Event
from onward.protocol.self_check import SelfCheck
from onward.protocol.verdict import Verdict
from onward.store.snapshots import SnapshotFiles
from onward.supervisor.failures import Failure, FailureKind
from onward.supervisor.group import Observer, WorkerGroup
from onward.supervisor.open_run import OpenRun

_HOLD = 3.0  # seconds for which a restart's line waits for its verdict
_EXPLAINED = 2.0  # seconds lost, from which a restart's line says what has taken them
_WORTH_NAMING = 0.1  # of those seconds
_SLOW = 3.0  # seconds for a set-up or a first step, beyond which the user gets a hint
_FIRST_STEP_FACTOR = 5  # times a usual step
_SET_UP = "the set-up"


@dataclass(frozen=True)
class _PendingRestart:
    """A restart under way. It is reported once training goes on, when its cost is known."""

    failure: Failure
    cause: str
    resumed_at: int  # the step that it goes on from
    lost_since: float  # when the work that is lost began
    seconds_undone: float  # from then to the failure
    failed_at: float  # by `time.monotonic`
    usual_step: float  # seconds, in the attempt that has failed


class RestartReporter(Observer):
    """Journals and prints restarts, and has `SelfCheck` follow each attempt.

    A restart is *pending* from the failure until the next attempt trains. It is then journalled,
    and its line is *held* until the redone steps are through, so that it can end with the verdict.
    If those take long, the line is printed without, and the verdict gets a line of its own.
    """

    def __init__(self, worker_group: WorkerGroup, open_run: OpenRun) -> None:
        self._worker_group, self._open_run = worker_group, open_run
        self._check: SelfCheck | None = None  # made late, as the script may name another folder
        self._folder = open_run.folder  # that the check and a pending restart are for
        self._pending: _PendingRestart | None = None
        self._held: str | None = None
        self._held_until = 0.0
        self._has_hinted = self._has_hinted_at_step = False
        self._first_step: tuple[float, float] | None = None  # when it began, and a usual one's time
        self._working_since = time.time()

    def restarting(self, failure: Failure, cause: str, saved: SnapshotFiles | None) -> None:
        """Note that the run is about to go on from `saved`."""
        now, lost_since = time.time(), max(saved.time if saved else 0.0, self._working_since)
        usual_step = (now - self._working_since) / max(failure.steps_made, 1)
        step, undone = saved.step if saved else 0, now - lost_since
        self._pending = _PendingRestart(
            failure, cause, step, lost_since, undone, time.monotonic(), usual_step
        )
        # There may be no moment at which it trains again, or none for a long time.
        if not failure.training or failure.kind is FailureKind.MACHINE_LOST:
            self._journal_restart()
            self._print(None)

    def began(self) -> None:
        point = self._open_run.resume_point()
        saved = point.saved
        if saved and not self._pending:
            self._worker_group.say(f"going on from step {saved.step}")
        if self._pending:  # Several machines know what they go on from only once they have met.
            self._pending = replace(self._pending, resumed_at=saved.step if saved else 0)
        self._hint_at_slow_set_up()
        if self._pending:
            self._first_step = time.monotonic(), self._pending.usual_step
        self._journal_restart(has_begun=True)
        self._working_since = time.time()
        status, ranks = self._worker_group.workers[0].status, self._worker_group.rank_layout.size
        check = self._check or SelfCheck(self._open_run.folder, status, len(point.decisions))
        self._check = check
        if not check.is_following:  # A loop that is entered again begins again.
            verdict = check.begin(saved.step if saved else 0, ranks)
            if not check.is_comparing:
                self._print(verdict)

    def tick(self) -> None:
        if self._folder is not self._open_run.folder:  # The script has gone on to another run.
            self.attempt_ended(None)
            self.close(is_stopped=False)
            self._folder, self._check = self._open_run.folder, None
        verdict = self._check.poll() if self._check else None
        if verdict or time.monotonic() > self._held_until:
            self._print(verdict)
        self._hint_at_slow_first_step()

    def attempt_ended(self, failure: Failure | None) -> None:
        """Print what is still unsaid about the attempt, with as much as it has redone."""
        is_planned, is_spoilt = (
            bool(failure and failure.planned),
            bool(failure and failure.suspect_until),
        )
        self._first_step = None
        self._journal_restart()  # unless the attempt came to its training, and so has
        self._print(self._check.end(is_planned, is_spoilt) if self._check else None)

    def close(self, is_stopped: bool) -> None:
        if self._check:
            self._check.close(is_stopped)

    def _time_taken(self, restart: _PendingRestart) -> dict[str, float]:
        """Split the seconds that a restart has lost by what has taken them."""
        worker, now = self._worker_group.workers[0], time.monotonic()
        loop_at = max(worker.status.loop_at or now, restart.failed_at)
        joined_at = min(max(worker.joined_at, restart.failed_at), loop_at)
        if worker.starts_late and worker.was_forked:  # It joins only at the end of its set-up.
            joined_at = restart.failed_at
        start = "the fork" if worker.was_forked else "the launch and its imports"
        return {
            "the work since the last snapshot": restart.seconds_undone,
            start: joined_at - restart.failed_at,
            _SET_UP: loop_at - joined_at,
            "restoring the state": now - loop_at,
        }

    def _hint_at_slow_set_up(self) -> None:
        """Say once what has kept a restart from skipping a long set-up, if something has."""
        obstacle = self._worker_group.workers[0].obstacle
        if not (self._pending and obstacle) or self._has_hinted:
            return
        if self._time_taken(self._pending)[_SET_UP] > _SLOW:
            self._has_hinted = True
            self._worker_group.say(
                f"the set-up runs again at each restart, as {obstacle}. If you can, do that later."
            )

    def _hint_at_slow_first_step(self) -> None:
        """Say once that a restart has cost more than its line has told, which ends at the loop."""
        if not (self._first_step and self._worker_group.workers[0].status.steps_here):
            return
        (began, usual), self._first_step = self._first_step, None
        took = time.monotonic() - began
        if took > max(_SLOW, _FIRST_STEP_FACTOR * usual) and not self._has_hinted_at_step:
            self._has_hinted_at_step = True
            self._worker_group.say(
                f"the first step after the restart took {format_duration(took)}: a new process "
                "has to compile its graphs and fill its loaders again"
            )

    def _journal_restart(self, has_begun: bool = False) -> None:
        """Journal the pending restart, if there is one, and hold its line."""
        restart, self._pending = self._pending, None
        if not restart:
            return
        failure, folder = restart.failure, self._folder
        seconds, steps = time.time() - restart.lost_since, max(failure.step - restart.resumed_at, 0)
        self._working_since = time.time()
        folder.update(restarts=folder.record.restarts + 1)
        folder.journal.write(
            Event.RESTART, step=restart.resumed_at, steps_lost=steps, seconds_lost=round(seconds, 3)
        )
        where = f" at step {failure.step}" if failure.training else ""
        lost = f"{counted(steps, 'step')} and " if failure.training else ""
        self._held = f"restart{where}: {restart.cause}; lost {lost}{format_duration(seconds)}"
        if has_begun and seconds >= _EXPLAINED:
            parts = self._time_taken(restart).items()
            named = [
                f"{format_duration(s)} for {n}" for n, s in parts if s > _WORTH_NAMING * seconds
            ]
            self._held += f" ({', '.join(named)})"
        self._held_until = time.monotonic() + _HOLD

    def _print(self, verdict: Verdict | None) -> None:
        """Print the held line and the verdict, whichever there are."""
        line, self._held = self._held, None
        if line:
            self._worker_group.say(f"{line}; {verdict.text}" if verdict else line)
        elif verdict:
            self._worker_group.say(verdict.line)
