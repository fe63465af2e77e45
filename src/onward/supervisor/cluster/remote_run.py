"""What a machine other than 0 has in place of a `OpenRun`: the word of machine 0."""

import itertools
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from onward.config.settings import Settings
from onward.protocol.messages import ResumePoint, RunInfo, StartRequest
from onward.protocol.store_api import NonZeroRankStore
from onward.runs.journal import DECISIONS
from onward.runs.launch import Launch
from onward.runs.lines import Entry
from onward.runs.paths import RunPaths
from onward.supervisor.cluster.messages import LEADER, Assignment, Orders, Report
from onward.supervisor.cluster.round import PAUSE, Round

# The settings that describe a machine. All others are the run's, and so machine 0's.
OWN_SETTINGS = ("device", "nproc", "gpus", "node_rank", "host", "port", "time_limit", "memory_cap")


class RemoteRun:
    """For one round."""

    stop_requested = False  # Machine 0 looks out for `onward stop`.
    is_saving = False
    latest_metrics: Mapping[str, object] = MappingProxyType({})

    def __init__(self, launch: Launch, round_: Round[Report, Orders]) -> None:
        self._launch, self._round = launch, round_
        self._own = self.settings_with({})
        self.store = NonZeroRankStore(RemoteJournal(round_).log_event)

    @property
    def orders(self) -> Orders | None:
        return self._round.heard.get(LEADER)

    @property
    def _assignment(self) -> Assignment:
        assert self.orders and self.orders.assignment
        return self.orders.assignment

    @property
    def settings(self) -> Settings:
        if not self.orders or not self.orders.assignment:
            return self._own
        return self._for_here(self.orders.run_info or self._assignment.preview, self._own).settings

    def settings_with(self, keywords: Mapping[str, object]) -> Settings:
        return Settings.of(self._launch.given(keywords))

    def environment(self) -> dict[str, str]:
        return self._assignment.environment

    def begin_attempt(self, warm: bool) -> None:
        """Machine 0 journals it."""

    def flush_async(self) -> None:
        """Do nothing: machine 0 saves when it hears of the stop."""

    def log(self, rank: int) -> Path:
        assert self.orders
        return RunPaths(self.orders.charter.root).log(self._assignment.attempt, rank)

    def plan(self) -> ResumePoint:
        return self._assignment.plan

    def preview(self) -> RunInfo:
        return self._for_here(self._assignment.preview, self._own)

    def run_info(self, start_request: StartRequest, ranks: int) -> RunInfo | None:
        """None until the script has called `start` on machine 0 too."""
        run_info = self.orders.run_info if self.orders else None
        return run_info and self._for_here(run_info, self.settings_with(start_request.keywords))

    def _for_here(self, run_info: RunInfo, own: Settings) -> RunInfo:
        kept = {name: getattr(own, name) for name in OWN_SETTINGS}
        return replace(run_info, settings=replace(run_info.settings, **kept))


class RemoteJournal:
    """Sends events to machine 0, which alone writes the journal."""

    def __init__(self, round_: Round[Report, Orders]) -> None:
        self._round = round_
        self._numbers, self._lock = itertools.count(1), threading.Lock()

    def log_event(self, event: str, facts: Entry) -> None:
        """A decision is on disk when this returns."""
        with self._lock:
            number = next(self._numbers)
            unread = [note for note in self._round.notice.notes if note[0] > self._noted()]
            self._round.post(notes=(*unread, (number, event, facts)))
        while event in DECISIONS and self._noted() < number:
            if self._round.is_lost or self._round.is_silent(LEADER):
                raise ConnectionError("lost contact with machine 0")
            time.sleep(PAUSE)

    def _noted(self) -> int:
        return self._round.heard[LEADER].noted.get(self._round.notice.machine, 0)
