"""Machine 0 of several. It holds the run's folder, and carries out each attempt with the others.

Each attempt is one round of the rendezvous. The others have no say in what follows a failure:
they report how their part has ended, and come to the next round.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from onward.config.settings import Settings
from onward.errors import UsageError
from onward.protocol.messages import ResumePoint
from onward.runs.paths import step_name
from onward.supervisor.agent import Agent
from onward.supervisor.cluster.admission import charter_of
from onward.supervisor.cluster.members import Members
from onward.supervisor.cluster.messages import DOOR, LEADER, Assignment, Card, Orders, Report
from onward.supervisor.cluster.round import PAUSE, Round
from onward.supervisor.failures import Outcome
from onward.supervisor.group import WorkerGroup
from onward.supervisor.network import listen, resolve
from onward.supervisor.open_run import OpenRun
from onward.supervisor.ranks import process_count, roster_of
from onward.supervisor.task import Program

# With a range: seconds to wait for more machines once there are enough. At first they start apart.
_FIRST_CALL, _LAST_CALL = 10.0, 4.0
_QUIET_WAIT = 5.0  # A wait for machines that is shorter than this is not worth a line.
_MOST_BROKEN = 10
_DISK_PAUSE = 0.5
_FAREWELL = 1.0  # The store stays for so long after the run's end, for all to read of it.


class Leader:
    def __init__(self, worker_group: WorkerGroup, settings: Settings, host: str, port: int) -> None:
        self._worker_group, self._nodes = worker_group, settings.nodes
        self._address = resolve(host)[1]
        self._agent = Agent(worker_group.reaper, host, port, listen(host, port))
        self._round: Round[Orders, Report] | None = None
        self._numbers: list[int] = []  # of the machines in the last attempt
        self._generation = ""
        self._broken = 0  # rounds in a row that ended before the machines had met

    def attempt(
        self,
        open_run: OpenRun,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        on_began: Callable[[], None],
    ) -> Outcome:
        if cold:
            self._generation = uuid.uuid4().hex
        open_run.store.flush_async()  # The others can read only what is on disk.
        round_ = self._open_round(open_run)
        if not (cards := self._gather(open_run, round_)) or not (
            plan := self._plan_on_disk(open_run)
        ):
            return Outcome(again=True)
        rank_layout = roster_of(cards, 0, self._agent.host, self._agent.port)
        # So that the lanes, which follow from it, do not depend on who happens to be there.
        open_run.full_size = (
            rank_layout.size + (self._nodes[1] - len(cards)) * rank_layout.local_size
        )
        self._tell_of(cards, open_run, plan)
        number = open_run.folder.journal.attempts + 1
        assignment = Assignment(
            program,
            accepted,
            open_run.environment(),
            plan,
            number,
            self._generation,
            open_run.so_far(),
        )
        members = Members(round_, cards, self._worker_group, open_run)
        round_.post(members=tuple(self._numbers), assignment=assignment)
        own = self._worker_group.attempt(
            open_run, program, accepted, rank_layout, cold, members, on_began
        )
        return members.conclude(own)

    def _open_round(self, open_run: OpenRun) -> Round[Orders, Report]:
        if self._round:
            self._round.close()
        last_call = _LAST_CALL if self._numbers else _FIRST_CALL
        self._round = Round(self._agent, Orders(charter_of(open_run.folder), last_call))
        self._round.speak_as(LEADER)
        self._round.listen_to([DOOR])
        card = Card(0, process_count(self._worker_group.settings(open_run)), self._address)
        self._round.join(card, self._nodes, last_call)
        return self._round

    def _gather(self, open_run: OpenRun, round_: Round[Orders, Report]) -> list[Card] | None:
        """None if the run is to stop, or the round has broken."""
        say_at: float | None = time.monotonic() + _QUIET_WAIT
        while not round_.members:
            if caller := round_.heard.get(DOOR):
                if caller.stop:
                    self._worker_group.stopper.begin(open_run, caller.stop.on(caller.machine))
                elif not self._numbers:  # A run that is under way does not end for a latecomer.
                    raise UsageError(f"Machine {caller.machine} cannot take part: {caller.refusal}")
            if self._worker_group.stopper.code(open_run):
                return None
            if round_.is_lost:
                self._broken += 1
                if self._broken >= _MOST_BROKEN:
                    raise self._agent.trouble()
                return None
            if say_at and time.monotonic() > say_at:
                say_at, (least, most) = None, self._nodes
                self._worker_group.say(
                    f"waiting for {least}{f' to {most}' * (most > least)} machines to meet at "
                    f"{self._agent.host}, port {self._agent.port}"
                )
            self._worker_group.heed_ctrl_z()
            time.sleep(PAUSE)
        self._broken = 0
        return round_.members

    def _plan_on_disk(self, open_run: OpenRun) -> ResumePoint | None:
        """The plan, with a checkpoint in place of this machine's memory. None after a stop."""
        plan, has_told = open_run.plan(), False
        if not plan.saved or not plan.saved.in_memory:
            return plan
        while trouble := open_run.store.flush():
            if not has_told:
                has_told = True
                self._worker_group.say(
                    f"{trouble}. The other machines wait for that save: make room now."
                )
            if self._worker_group.stopper.code(open_run):
                return None
            time.sleep(_DISK_PAUSE)
        folder = open_run.folder.paths.checkpoints / step_name(plan.saved.step)
        files = {name: folder / name for name in plan.saved.files}
        return replace(plan, saved=replace(plan.saved, files=files, in_memory=False))

    def _tell_of(self, cards: Sequence[Card], open_run: OpenRun, plan: ResumePoint) -> None:
        if (numbers := [card.machine for card in cards]) != self._numbers:
            self._numbers = numbers
            step = plan.saved.step if plan.saved else 0
            open_run.folder.journal.write("machines", step=step, machines=numbers)
            listed = ", ".join(map(str, numbers))
            self._worker_group.say(f"on {len(numbers)} of {self._nodes[1]} machines: {listed}")

    def announce_end(self, code: int, words: str) -> None:
        if self._round:
            self._round.post(exit_code=code, last_words=words, over=True)
            if self._round.flush(_FAREWELL) and not self._worker_group.stopper.is_urgent:
                time.sleep(_FAREWELL)

    def close(self) -> None:
        if self._round:
            self._round.close()
        self._agent.close()
