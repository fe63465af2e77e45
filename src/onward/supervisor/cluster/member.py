"""A machine other than 0. It runs its part of each attempt, and exits with the run's code."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from onward.config.settings import Settings, flag
from onward.config.tree import changes
from onward.errors import OnwardError, UsageError
from onward.protocol.messages import RunInfo
from onward.runs.launch import Launch
from onward.supervisor.agent import Agent
from onward.supervisor.cluster import admission
from onward.supervisor.cluster.messages import (
    DOOR,
    LEADER,
    Assignment,
    Card,
    Charter,
    Orders,
    Report,
)
from onward.supervisor.cluster.remote_run import OWN_SETTINGS, RemoteRun
from onward.supervisor.cluster.round import PAUSE, Round
from onward.supervisor.failures import Failure, Outcome
from onward.supervisor.group import WorkerGroup
from onward.supervisor.network import resolve
from onward.supervisor.peers import Peers
from onward.supervisor.ranks import RankLayout, process_count, roster_of

T = TypeVar("T")

_QUIET_WAIT = 5.0  # A wait that is shorter than this is not worth a line.
_STORAGE_PATIENCE = 5.0  # for shared storage to show what machine 0 has written
_DOOR_PATIENCE = 3.0  # to reach machine 0 with the reason for leaving
_ROUND_PAUSE = 0.2


class _RoundOver(Exception):
    """Machine 0 has begun another round, or is out of reach."""


class _Leave(Exception):
    def __init__(self, exit_code: int, words: str) -> None:
        self.exit_code, self.words = exit_code, words


class Member(Peers):
    def __init__(self, worker_group: WorkerGroup, launch: Launch, host: str, port: int) -> None:
        self._worker_group, self._launch = worker_group, launch
        self._settings = Settings.of(launch.given({}))
        self._number = self._settings.node_rank or 0
        self._address = resolve(host)[1]
        self._agent = Agent(worker_group.reaper, host, port, None)
        self._charter: Charter | None = None  # the last one that was checked
        self._generation: str | None = None
        self._say_at: float | None = time.monotonic() + _QUIET_WAIT

    def serve(self) -> int:
        with contextlib.closing(self._agent):
            while True:
                self._round: Round[Report, Orders] = Round(self._agent, Report(self._number))
                self._open_run, self._is_in = RemoteRun(self._launch, self._round), False
                try:
                    with contextlib.suppress(_RoundOver):
                        self._take_part()
                    self._look_at_disk()
                except _Leave as leave:
                    self._worker_group.say(leave.words)
                    return leave.exit_code
                finally:
                    self._round.close()
                time.sleep(_ROUND_PAUSE)

    def _take_part(self) -> None:
        """One round. It always ends by an exception."""
        round_ = self._round
        round_.listen_to([LEADER])
        try:
            rank_layout = self._enter()
        except UsageError as error:
            self._leave_word(refusal=str(error))
            raise
        round_.speak_as(str(self._number))
        self._is_in = True
        outcome = self._attempt(self._wait(lambda: self._orders.assignment), rank_layout)
        round_.post(outcome=round_.notice.outcome or outcome)
        self._say_at = time.monotonic() + _QUIET_WAIT
        if self._is_cut_off and not (self._orders.over or self._orders.hung):
            self._worker_group.say("lost contact with machine 0")
        self._wait(lambda: None)

    def _enter(self) -> RankLayout:
        # If it has this number among its members, it has yet to notice that this one was gone.
        self._wait(lambda: self._open_run.orders and self._number not in self._orders.members)
        self._check(self._orders.charter)
        card = Card(
            self._number, process_count(self._worker_group.settings(self._open_run)), self._address
        )
        self._round.join(card, self._settings.nodes, self._orders.last_call)
        cards = self._wait(lambda: self._round.members)
        return roster_of(cards, self._number, self._agent.host, self._agent.port)

    def _check(self, charter: Charter) -> None:
        admission.check_command(charter, self._launch.command, self._settings)
        deadline = time.monotonic() + _STORAGE_PATIENCE
        while trouble := admission.storage_trouble(charter, self._number):
            if time.monotonic() > deadline:
                raise UsageError(trouble)
            time.sleep(_ROUND_PAUSE)
        self._adopt(charter)

    def _adopt(self, charter: Charter) -> None:
        if not self._charter or self._charter.root != charter.root:
            self._worker_group.say(f"run folder {charter.root}")
        self._charter = charter

    def _attempt(self, assignment: Assignment, rank_layout: RankLayout) -> Outcome:
        cold, self._generation = assignment.generation != self._generation, assignment.generation
        if cold:
            self._tell_differences(assignment.preview)
        here = admission.site_of(self._launch.command)
        program = admission.moved(assignment.program, self._orders.charter.site, here)
        try:
            outcome = self._worker_group.attempt(
                self._open_run, program, assignment.accepted, rank_layout, cold, self, lambda: None
            )
        except OnwardError as error:
            cause = f"On machine {self._number}: {error}"
            return Outcome(failure=Failure(cause, 0, (), exit_code=error.exit_code))
        if outcome.failure and not outcome.failure.caused_by_peer:
            self._worker_group.record(outcome.failure)
        return outcome

    def _tell_differences(self, theirs: RunInfo) -> None:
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
    def _orders(self) -> Orders:
        return self._round.heard[LEADER]

    @property
    def _is_cut_off(self) -> bool:
        return self._round.is_lost or bool(self._open_run.orders and self._round.is_silent(LEADER))

    # While the workers run

    def tick(self) -> bool:
        orders = self._orders
        self._pass_on_stop()
        self._adopt(orders.charter)  # The script may have chosen another folder.
        if orders.regroup:
            self._worker_group.expect_regroup()
        self._round.post(regroup=orders.regroup, overdue=self._worker_group.is_overdue)
        if orders.hung and not self._round.notice.outcome:
            self._round.post(outcome=self._worker_group.examine())
        return orders.over or self._is_cut_off

    @property
    def are_overdue(self) -> bool:
        """Only machine 0 knows of all."""
        return False

    def _pass_on_stop(self) -> None:
        stopper, orders = self._worker_group.stopper, self._open_run.orders
        if orders and orders.stop:
            stopper.begin(self._open_run, orders.stop)
        elif stopper.code(self._open_run):
            self._round.post(stop=stopper.stop)

    # While they do not

    def _wait(self, condition: Callable[[], T | None]) -> T:
        while True:
            is_cut_off, orders = self._is_cut_off, self._open_run.orders
            if orders and orders.exit_code is not None:
                raise _Leave(orders.exit_code, orders.last_words)
            self._pass_on_stop()
            stop = self._worker_group.stopper.stop
            if stop and (is_cut_off or not self._is_in or self._worker_group.stopper.is_urgent):
                self._leave_word()
                raise _Leave(stop.code, "stopped")
            if is_cut_off:
                raise _RoundOver
            if value := condition():
                return value
            if not self._is_in and self._say_at and time.monotonic() > self._say_at:
                self._say_at = None
                self._worker_group.say(
                    f"waiting to join machine 0 at {self._agent.host}, port {self._agent.port}"
                )
            self._worker_group.heed_ctrl_z()
            time.sleep(PAUSE)

    def _leave_word(self, **changes: object) -> None:
        self._round.post(**changes)
        if not self._is_in:
            self._round.speak_as(DOOR)
        self._round.flush(_DOOR_PATIENCE)

    def _look_at_disk(self) -> None:
        if self._charter and (code := admission.exit_code_on_disk(self._charter)) is not None:
            raise _Leave(code, f"the run has ended meanwhile: {self._charter.root}")
