"""The other machines during one attempt, as machine 0 watches them."""

import time
from collections.abc import Sequence

from onward.supervisor.cluster.admission import charter_of
from onward.supervisor.cluster.messages import Card, Orders, Report
from onward.supervisor.cluster.round import PAUSE, Round
from onward.supervisor.failures import Failure, FailureKind, Outcome, combine
from onward.supervisor.group import WorkerGroup
from onward.supervisor.open_run import OpenRun
from onward.supervisor.peers import SECONDHAND_WAIT, Peers

# Seconds for a machine to answer an order, after which it counts as lost although it shows life.
_PATIENCE = 120.0


class Members(Peers):
    def __init__(
        self,
        round_: Round[Orders, Report],
        cards: Sequence[Card],
        worker_group: WorkerGroup,
        open_run: OpenRun,
    ) -> None:
        self._round, self._worker_group, self._open_run = round_, worker_group, open_run
        self._numbers = [card.machine for card in cards if card.machine]
        self._outcomes: dict[int, Outcome] = {}  # in the order in which they were heard of
        self._lost: list[int] = []
        self._has_asked = False  # to regroup
        self._troubled_at: float | None = None  # when the first failure was heard of
        round_.listen_to(map(str, self._numbers))

    def _reports(self) -> list[Report]:
        return [self._round.heard.get(str(number), Report(number)) for number in self._numbers]

    @property
    def _pending(self) -> list[int]:
        return [n for n in self._numbers if n not in self._outcomes and n not in self._lost]

    def tick(self) -> bool:
        round_, open_run, stopper = self._round, self._open_run, self._worker_group.stopper
        for report in self._reports():
            self._take_notes(report)
            if report.stop and not stopper.stop:
                stopper.begin(open_run, stop := report.stop.on(report.machine))
                round_.post(stop=stop)
            if report.outcome:
                self._outcomes.setdefault(report.machine, report.outcome)
        if stopper.code(open_run) and stopper.stop and not round_.notice.stop:
            round_.post(stop=stopper.stop.on(0))
        self._lost += [n for n in self._pending if round_.is_lost or round_.is_silent(str(n))]
        round_.post(charter=charter_of(open_run.folder), run_info=open_run.welcomed)
        self._let_in()
        return bool(self._lost) or self._is_spoilt()

    def _take_notes(self, report: Report) -> None:
        """The journal has one writer: appends from several machines can mix on shared storage."""
        for number, event, facts in report.notes:
            if number > (noted := self._round.notice.noted).get(report.machine, 0):
                self._open_run.store.log_event(event, facts)
                self._round.post(noted=noted | {report.machine: number})

    def _let_in(self) -> None:
        """All have to know first, or they would take the workers' exit for a failure."""
        worker_group, round_ = self._worker_group, self._round
        if round_.waiting and not round_.notice.regroup and worker_group.workers[0].began:
            worker_group.expect_regroup()
            round_.post(regroup=True)
        if round_.notice.regroup and all(report.regroup for report in self._reports()):
            worker_group.ask_to_regroup()
            if not self._has_asked:
                self._has_asked = True
                worker_group.say("another machine is there, and is let in at the next safe point")

    def _is_spoilt(self) -> bool:
        """Whether the attempt cannot go on, and there is no better cause to wait for."""
        outcomes = self._outcomes.values()
        if any(outcome.again for outcome in outcomes) and not self._round.notice.regroup:
            return True
        if not (failures := [outcome.failure for outcome in outcomes if outcome.failure]):
            return False
        self._troubled_at = self._troubled_at or time.monotonic()
        is_explained = not all(failure.caused_by_peer for failure in failures)
        return is_explained or time.monotonic() - self._troubled_at > SECONDHAND_WAIT

    @property
    def are_overdue(self) -> bool:
        return all(report.overdue or report.outcome for report in self._reports())

    def examine(self) -> None:
        self._round.post(hung=True)
        self._wait_for_outcomes()

    def conclude(self, own: Outcome) -> Outcome:
        """Wait for the attempt to end on every machine, now that it has on this one."""
        self._outcomes[0] = own
        if self._round.notice.hung:  # If no rank stands out, the first is named.
            self._outcomes = dict(sorted(self._outcomes.items()))
        while not self.tick() and self._pending and not self._worker_group.stopper.is_urgent:
            if self.are_overdue:
                self.examine()
            time.sleep(PAUSE)
        self._round.post(over=True)
        self._wait_for_outcomes()
        return combine(list(self._outcomes.values()), self._loss())

    def _wait_for_outcomes(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._pending and not self._worker_group.stopper.is_urgent:
            time.sleep(PAUSE)
            self.tick()
            if time.monotonic() > deadline:
                self._lost += self._pending

    def _loss(self) -> Failure | None:
        if not self._lost:
            return None
        first, listed = self._worker_group.workers[0], ", ".join(map(str, sorted(self._lost)))
        cause = f"lost contact with machine{'s' * (len(self._lost) > 1)} {listed}"
        return Failure(cause, first.status.step, (), FailureKind.MACHINE_LOST, training=first.began)
