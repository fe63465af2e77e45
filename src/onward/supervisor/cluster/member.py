"""Runs a machine other than 0: its part of each attempt that the coordinator assigns."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from onward.config.settings import Settings, flag
from onward.config.tree import changes
from onward.errors import OnwardError, UsageError
from onward.protocol.messages import Forking, ResumePoint, RunInfo, StartRequest
from onward.protocol.store_api import NonZeroRankStore
from onward.runs.journal import DECISIONS
from onward.runs.launch import Launch
from onward.runs.lines import Entry
from onward.runs.paths import RunPaths
from onward.store.free_memory import available_memory
from onward.store.memory_files import HAS_MEMORY_FILES
from onward.store.shard_slots import ShardSlots
from onward.supervisor.cluster import admission
from onward.supervisor.cluster.authentication import STORAGE_PATIENCE, Credentials
from onward.supervisor.cluster.messages import (
    COORDINATOR_KEY,
    PENDING_KEY,
    Assignment,
    CoordinatorState,
    JoinRequirements,
    MemberState,
    NodeInfo,
)
from onward.supervisor.cluster.round import POLL_INTERVAL, Round
from onward.supervisor.cluster.transfer import Transfer
from onward.supervisor.failures import AttemptOutcome, Failure
from onward.supervisor.group import Observer, Peers, WorkerGroup
from onward.supervisor.ranks import RankLayout, process_count, resolve

T = TypeVar("T")

_QUIET_WAIT = 5.0  # A wait that is shorter than this is not worth a line.
_EXIT_PATIENCE = 3.0  # to reach machine 0 with the reason for leaving
_ROUND_PAUSE = 0.2
# The settings that describe a machine. All others are the run's, and so machine 0's.
OWN_SETTINGS = ("device", "nproc", "gpus", "node_rank", "host", "port", "time_limit", "memory_cap")


class _RoundOver(Exception):
    """Machine 0 has begun another round, or is out of reach."""


class _Leave(Exception):
    """Ends this machine's launch with an exit code and a line for the user."""

    def __init__(self, exit_code: int, summary: str) -> None:
        self.exit_code, self.summary = exit_code, summary


class Member(Peers):
    """Takes part in one round of the rendezvous after another, until the run ends.

    In each round it checks that it may join, meets the others, waits for an `Assignment`, fetches
    what it lacks of the snapshot, runs its workers, and posts their outcome. The round is over when
    machine 0 begins another or falls silent. While the workers run, this is their group's `Peers`.
    """

    def __init__(self, worker_group: WorkerGroup, launch: Launch, host: str, port: int) -> None:
        self._worker_group, self._launch = worker_group, launch
        launch.export_secrets()
        self._settings = Settings.of(launch.given({}))
        self._number = self._settings.node_rank or 0
        self._address = resolve(host)[1]
        self._host, self._port, self._credentials = host, port, Credentials(self._number)
        self._requirements: JoinRequirements | None = None  # the last one that was checked
        self._generation: str | None = None
        self._shards = ShardSlots()
        self._transfer: Transfer | None = None  # until the workers have loaded its files
        self._say_at: float | None = time.monotonic() + _QUIET_WAIT

    def serve(self) -> int:
        """Take part until the run ends or this machine is stopped, and return the exit code."""
        while True:
            self._round: Round[MemberState, CoordinatorState] = Round(
                self._host,
                self._port,
                self._credentials,
                MemberState(self._number),
                self._worker_group.processes,
            )
            self._open_run = RemoteRun(self._launch, self._round, self._shards)
            self._has_joined = False
            try:
                with contextlib.suppress(_RoundOver):
                    self._take_part()
                self._exit_if_run_has_ended()
            except _Leave as leave:
                self._worker_group.say(leave.summary)
                return leave.exit_code
            finally:
                self._round.close()
                self._free_fetched()
            if self._round.refusal:
                raise self._round.refusal
            time.sleep(_ROUND_PAUSE)

    def _take_part(self) -> None:
        """Go through one round. It always ends by an exception: mostly `_RoundOver` or `_Leave`."""
        round_ = self._round
        round_.subscribe([COORDINATOR_KEY])
        try:
            rank_layout = self._enter()
        except UsageError as error:
            self._post_before_exit(refusal=str(error))
            raise
        round_.post_as(str(self._number))
        self._has_joined = True
        outcome = self._attempt(self._wait(lambda: self._coordinator.assignment), rank_layout)
        round_.post(outcome=round_.own_state.outcome or outcome, held=self._shards.held())
        self._say_at = time.monotonic() + _QUIET_WAIT
        if self._is_cut_off and not (self._coordinator.over or self._coordinator.hung):
            self._worker_group.say("lost contact with machine 0")
        self._wait(lambda: None)

    def _enter(self) -> RankLayout:
        """Join the rendezvous, and return this machine's ranks once all have met."""
        # If it has this number among its members, it has yet to notice that this one was gone.
        self._wait(
            lambda: self._open_run.coordinator and self._number not in self._coordinator.members
        )
        self._check(self._coordinator.requirements)
        processes = process_count(self._worker_group.settings(self._open_run))
        free = available_memory() if HAS_MEMORY_FILES else 0
        node = NodeInfo(self._number, processes, self._address, free, self._shards.held())
        self._round.join(node)
        node_infos = self._wait(lambda: self._round.members)
        return admission.rank_layout_of(
            node_infos, self._number, self._host, self._port, self._credentials.secret
        )

    def _check(self, requirements: JoinRequirements) -> None:
        """Raise unless this machine has machine 0's command and sees its run folder."""
        admission.check_command(requirements, self._launch.command, self._settings)
        deadline = time.monotonic() + STORAGE_PATIENCE
        while trouble := admission.storage_trouble(requirements, self._number):
            if time.monotonic() > deadline:
                raise UsageError(trouble)
            time.sleep(_ROUND_PAUSE)
        self._adopt(requirements)

    def _adopt(self, requirements: JoinRequirements) -> None:
        if not self._requirements or self._requirements.root != requirements.root:
            self._worker_group.say(f"run folder {requirements.root}")
        self._requirements = requirements

    def _attempt(self, assignment: Assignment, rank_layout: RankLayout) -> AttemptOutcome:
        try:
            self._open_run.files = self._gather_snapshot(assignment)
        except OSError as error:
            cause = f"machine {self._number} could not fetch the snapshot from machine 0: {error}"
            return AttemptOutcome(failure=Failure(cause, 0, (), caused_by_peer=True))
        cold, self._generation = assignment.generation != self._generation, assignment.generation
        if cold:
            self._report_differences(assignment.preview)
        here = admission.node_paths_of(self._launch.command)
        program = admission.relocate(
            assignment.program, self._coordinator.requirements.node_paths, here
        )
        try:
            outcome = self._worker_group.attempt(
                self._open_run, program, assignment.accepted, rank_layout, cold, self, Observer()
            )
        except OnwardError as error:
            cause = f"On machine {self._number}: {error}"
            return AttemptOutcome(failure=Failure(cause, 0, (), exit_code=error.exit_code))
        if outcome.failure and not outcome.failure.caused_by_peer:
            self._worker_group.log_report(outcome.failure)
        return outcome

    def _gather_snapshot(self, assignment: Assignment) -> dict[str, Path]:
        """Return the files in this machine's memory to go on from: its own, and machine 0's."""
        own = self._shards.go_on_from(assignment.spread)
        if not assignment.offered:
            return own
        address = resolve(self._host)[1], self._port
        self._transfer = transfer = Transfer(address, self._credentials, assignment.offered)
        self._wait(lambda: transfer.is_done or self._coordinator.over)
        if not transfer.is_done:
            raise ConnectionError("the attempt has ended")
        return own | transfer.files()

    def _free_fetched(self) -> None:
        if self._transfer:
            self._transfer.close()
            self._transfer = None

    def _report_differences(self, theirs: RunInfo) -> None:
        """Name the config keys and settings in which machine 0 overrules this one."""
        keys = [key for key, _, _ in changes(theirs.config, self._launch.config)]
        given = self._launch.given({}).keys() - {"dir", *OWN_SETTINGS}
        keys += [
            flag(name)
            for name in (setting.name for setting in fields(Settings))
            if name in given and getattr(theirs.settings, name) != getattr(self._settings, name)
        ]
        if (own := self._settings.dir) and Path(own).expanduser().resolve() != theirs.dir.resolve():
            keys.append(flag("dir"))
        if keys:
            self._worker_group.say(
                f"machine 0 has other values, which hold for all: {', '.join(keys)}"
            )

    @property
    def _coordinator(self) -> CoordinatorState:
        return self._round.received[COORDINATOR_KEY]

    @property
    def _is_cut_off(self) -> bool:
        return self._round.is_lost or bool(
            self._open_run.coordinator and self._round.is_silent(COORDINATOR_KEY)
        )

    # While the workers run

    def tick(self) -> bool:
        coordinator = self._coordinator
        self._pass_on_stop()
        self._adopt(coordinator.requirements)  # The script may have chosen another folder.
        if coordinator.regroup:
            self._worker_group.expect_regroup()
        self._round.post(regroup=coordinator.regroup, overdue=self._worker_group.is_overdue)
        if coordinator.hung and not self._round.own_state.outcome:
            self._round.post(outcome=self._worker_group.examine(), held=self._shards.held())
        if all(worker.began for worker in self._worker_group.workers):
            self._free_fetched()
        return coordinator.over or self._is_cut_off

    @property
    def are_overdue(self) -> bool:
        """Always False: only machine 0 hears from all, so it alone declares a hang."""
        return False

    def _pass_on_stop(self) -> None:
        stopper, coordinator = self._worker_group.stopper, self._open_run.coordinator
        if coordinator and coordinator.stop:
            stopper.begin(self._open_run, coordinator.stop)
        elif stopper.poll(self._open_run):
            self._round.post(stop=stopper.stop)

    # While no workers run

    def _wait(self, condition: Callable[[], T | None]) -> T:
        """Return the condition's first true value. Raise if the round or the run ends before."""
        while True:
            is_cut_off, coordinator = self._is_cut_off, self._open_run.coordinator
            if coordinator and coordinator.exit_code is not None:
                raise _Leave(coordinator.exit_code, coordinator.summary)
            self._pass_on_stop()
            stop = self._worker_group.stopper.stop
            if stop and (
                is_cut_off or not self._has_joined or self._worker_group.stopper.is_urgent
            ):
                self._post_before_exit()
                raise _Leave(stop.code, "stopped")
            if is_cut_off:
                raise _RoundOver
            if value := condition():
                return value
            if not self._has_joined and self._say_at and time.monotonic() > self._say_at:
                self._say_at = None
                self._worker_group.say(
                    f"waiting to join machine 0 at {self._host}, port {self._port}"
                )
            self._worker_group.handle_ctrl_z()
            time.sleep(POLL_INTERVAL)

    def _post_before_exit(self, **changes: object) -> None:
        """Try to let machine 0 know why this one is leaving."""
        self._round.post(**changes)
        if not self._has_joined:
            self._round.post_as(PENDING_KEY)
        self._round.flush(_EXIT_PATIENCE)

    def _exit_if_run_has_ended(self) -> None:
        """Leave if `run.json` says that the run ended while this machine was cut off."""
        if (
            self._requirements
            and (code := admission.exit_code_on_disk(self._requirements)) is not None
        ):
            raise _Leave(code, f"the run has ended meanwhile: {self._requirements.root}")


class RemoteRun:
    """The `RunView` of a machine other than 0, for one round: it repeats what machine 0 posts."""

    stop_requested = False  # Machine 0 looks out for `onward stop`,
    moves, has_lent_path = 0, False  # and for a move of the folder.
    has_lost_lease = False  # Only machine 0 keeps the mirror.
    is_saving = False
    latest_metrics: Mapping[str, object] = MappingProxyType({})

    def __init__(
        self, launch: Launch, round_: Round[MemberState, CoordinatorState], shards: ShardSlots
    ) -> None:
        self._launch, self._round = launch, round_
        self._own = self.settings_with({})
        self.store = NonZeroRankStore(RemoteJournal(round_).log_event, shards)
        self.files: dict[str, Path] = {}  # of the snapshot to go on from, if they are in memory

    @property
    def coordinator(self) -> CoordinatorState | None:
        return self._round.received.get(COORDINATOR_KEY)

    @property
    def _assignment(self) -> Assignment:
        assert self.coordinator and self.coordinator.assignment
        return self.coordinator.assignment

    @property
    def settings(self) -> Settings:
        if not self.coordinator or not self.coordinator.assignment:
            return self._own
        return self._for_here(
            self.coordinator.run_info or self._assignment.preview, self._own
        ).settings

    def settings_with(self, keywords: Mapping[str, object]) -> Settings:
        return Settings.of(self._launch.given(keywords))

    def environment(self) -> dict[str, str]:
        return self._assignment.environment

    def begin_attempt(self, warm: bool) -> None:
        """Do nothing: machine 0 journals it."""

    def flush_async(self) -> None:
        """Do nothing: machine 0 saves when it hears of the stop."""

    def log(self, rank: int) -> Path:
        assert self.coordinator
        return RunPaths(self.coordinator.requirements.root).log(self._assignment.attempt, rank)

    def resume_point(self) -> ResumePoint:
        point = self._assignment.resume_point
        if point.saved and self.files:
            return replace(point, saved=replace(point.saved, files=self.files))
        return point

    @property
    def forking(self) -> Forking:
        return self._assignment.resume_point.forking

    def preview(self) -> RunInfo:
        return self._for_here(self._assignment.preview, self._own)

    def run_info(self, start_request: StartRequest, ranks: int) -> RunInfo | None:
        """Return machine 0's answer, or None until the script has called `start` there too."""
        run_info = self.coordinator.run_info if self.coordinator else None
        return run_info and self._for_here(run_info, self.settings_with(start_request.keywords))

    def _for_here(self, run_info: RunInfo, own: Settings) -> RunInfo:
        """Put this machine's own settings over those of the run."""
        kept = {name: getattr(own, name) for name in OWN_SETTINGS}
        return replace(run_info, settings=replace(run_info.settings, **kept), link=None)


class RemoteJournal:
    """Sends events to machine 0, which alone writes the journal."""

    def __init__(self, round_: Round[MemberState, CoordinatorState]) -> None:
        self._round = round_
        self._numbers, self._lock = itertools.count(1), threading.Lock()

    def log_event(self, event: str, facts: Entry) -> None:
        """Post an event. For a decision, wait until machine 0 has it on disk."""
        with self._lock:
            number = next(self._numbers)
            unread = [
                entry for entry in self._round.own_state.events if entry[0] > self._journalled()
            ]
            self._round.post(events=(*unread, (number, event, facts)))
        while event in DECISIONS and self._journalled() < number:
            if self._round.is_lost or self._round.is_silent(COORDINATOR_KEY):
                raise ConnectionError("lost contact with machine 0")
            time.sleep(POLL_INTERVAL)

    def _journalled(self) -> int:
        return self._round.received[COORDINATOR_KEY].journalled.get(
            self._round.own_state.machine, 0
        )
