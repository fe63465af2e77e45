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
from onward.protocol.messages import Plan
from onward.runs.paths import step_name
from onward.supervisor.agent import Agent
from onward.supervisor.cluster.admission import charter_of
from onward.supervisor.cluster.members import Members
from onward.supervisor.cluster.notices import DOOR, LEADER, Assignment, Card, Orders, Report
from onward.supervisor.cluster.round import PAUSE, Round
from onward.supervisor.crew import Crew
from onward.supervisor.home import Home
from onward.supervisor.network import listen, resolve
from onward.supervisor.outcome import Outcome
from onward.supervisor.roster import process_count, roster_of
from onward.supervisor.task import Program

# With a range: seconds to wait for more machines once there are enough. At first they start apart.
_FIRST_CALL, _LAST_CALL = 10.0, 4.0
_QUIET_WAIT = 5.0  # A wait for machines that is shorter than this is not worth a line.
_MOST_BROKEN = 10
_DISK_PAUSE = 0.5
_FAREWELL = 1.0  # The store stays for so long after the run's end, for all to read of it.


class Leader:
    def __init__(self, crew: Crew, settings: Settings, host: str, port: int) -> None:
        self._crew, self._nodes = crew, settings.nodes
        self._address = resolve(host)[1]
        self._agent = Agent(crew.guardian, host, port, listen(host, port))
        self._round: Round[Orders, Report] | None = None
        self._numbers: list[int] = []  # of the machines in the last attempt
        self._generation = ""
        self._broken = 0  # rounds in a row that ended before the machines had met

    def attempt(
        self,
        home: Home,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        on_began: Callable[[], None],
    ) -> Outcome:
        if cold:
            self._generation = uuid.uuid4().hex
        home.keeper.hurry()  # The others can read only what is on disk.
        round_ = self._open_round(home)
        if not (cards := self._gather(home, round_)) or not (plan := self._plan_on_disk(home)):
            return Outcome(again=True)
        roster = roster_of(cards, 0, self._agent.host, self._agent.port)
        # So that the lanes, which follow from it, do not depend on who happens to be there.
        home.full_size = roster.size + (self._nodes[1] - len(cards)) * roster.local_size
        self._tell_of(cards, home, plan)
        number = home.folder.journal.attempts + 1
        assignment = Assignment(
            program, accepted, home.environment(), plan, number, self._generation, home.so_far()
        )
        members = Members(round_, cards, self._crew, home)
        round_.post(members=tuple(self._numbers), assignment=assignment)
        own = self._crew.attempt(home, program, accepted, roster, cold, members, on_began)
        return members.conclude(own)

    def _open_round(self, home: Home) -> Round[Orders, Report]:
        if self._round:
            self._round.close()
        last_call = _LAST_CALL if self._numbers else _FIRST_CALL
        self._round = Round(self._agent, Orders(charter_of(home.folder), last_call))
        self._round.speak_as(LEADER)
        self._round.listen_to([DOOR])
        card = Card(0, process_count(self._crew.settings(home)), self._address)
        self._round.join(card, self._nodes, last_call)
        return self._round

    def _gather(self, home: Home, round_: Round[Orders, Report]) -> list[Card] | None:
        """None if the run is to stop, or the round has broken."""
        say_at: float | None = time.monotonic() + _QUIET_WAIT
        while not round_.members:
            if caller := round_.heard.get(DOOR):
                if caller.stop:
                    self._crew.stopper.begin(home, caller.stop.on(caller.machine))
                elif not self._numbers:  # A run that is under way does not end for a latecomer.
                    raise UsageError(f"Machine {caller.machine} cannot take part: {caller.refusal}")
            if self._crew.stopper.code(home):
                return None
            if round_.is_lost:
                self._broken += 1
                if self._broken >= _MOST_BROKEN:
                    raise self._agent.trouble()
                return None
            if say_at and time.monotonic() > say_at:
                say_at, (least, most) = None, self._nodes
                self._crew.say(
                    f"waiting for {least}{f' to {most}' * (most > least)} machines to meet at "
                    f"{self._agent.host}, port {self._agent.port}"
                )
            self._crew.heed_ctrl_z()
            time.sleep(PAUSE)
        self._broken = 0
        return round_.members

    def _plan_on_disk(self, home: Home) -> Plan | None:
        """The plan, with a checkpoint in place of this machine's memory. None after a stop."""
        plan, has_told = home.plan(), False
        if not plan.saved or not plan.saved.in_memory:
            return plan
        while trouble := home.keeper.drain():
            if not has_told:
                has_told = True
                self._crew.say(f"{trouble}. The other machines wait for that save: make room now.")
            if self._crew.stopper.code(home):
                return None
            time.sleep(_DISK_PAUSE)
        folder = home.folder.paths.checkpoints / step_name(plan.saved.step)
        files = {name: folder / name for name in plan.saved.files}
        return replace(plan, saved=replace(plan.saved, files=files, in_memory=False))

    def _tell_of(self, cards: Sequence[Card], home: Home, plan: Plan) -> None:
        if (numbers := [card.machine for card in cards]) != self._numbers:
            self._numbers = numbers
            step = plan.saved.step if plan.saved else 0
            home.folder.journal.write("machines", step=step, machines=numbers)
            listed = ", ".join(map(str, numbers))
            self._crew.say(f"on {len(numbers)} of {self._nodes[1]} machines: {listed}")

    def announce_end(self, code: int, words: str) -> None:
        if self._round:
            self._round.post(exit_code=code, last_words=words, over=True)
            if self._round.flush(_FAREWELL) and not self._crew.stopper.is_urgent:
                time.sleep(_FAREWELL)

    def close(self) -> None:
        if self._round:
            self._round.close()
        self._agent.close()
