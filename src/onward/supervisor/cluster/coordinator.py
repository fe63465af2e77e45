"""Carries out each attempt on several machines, from machine 0, which holds the run folder."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from onward.config.settings import Settings
from onward.errors import OnwardError, UsageError
from onward.format import Event
from onward.protocol.messages import ResumePoint
from onward.runs.paths import STATE_FILE, step_name
from onward.store.shard_slots import ShardSlots, SnapshotId
from onward.store.slots import affordable_slots
from onward.store.snapshots import SnapshotFiles
from onward.supervisor.agent import RendezvousAgent
from onward.supervisor.cluster.admission import rank_layout_of, requirements_of
from onward.supervisor.cluster.authentication import Credentials
from onward.supervisor.cluster.gate import Gate
from onward.supervisor.cluster.messages import (
    COORDINATOR_KEY,
    PENDING_KEY,
    Assignment,
    CoordinatorState,
    MemberState,
    NodeInfo,
)
from onward.supervisor.cluster.rendezvous import Rendezvous
from onward.supervisor.cluster.round import POLL_INTERVAL, Round
from onward.supervisor.failures import AttemptOutcome, Failure, FailureKind, combine
from onward.supervisor.group import ROOT_CAUSE_WAIT, Observer, Peers, WorkerGroup
from onward.supervisor.open_run import OpenRun
from onward.supervisor.ranks import LOOPBACK, listen, process_count, resolve
from onward.supervisor.task import Program

# With a range: seconds to wait for more machines once there are enough. At first they start apart.
_FIRST_CALL, _LAST_CALL = 10.0, 4.0
_QUIET_WAIT = 5.0  # A wait for machines that is shorter than this is not worth a line.
_MOST_BROKEN = 10  # rounds in a row, before the rendezvous is given up
_DISK_PAUSE = 0.5
_LINGER = 1.0  # The gate stays for so long after the run's end, for all to read of it.
# Seconds for a machine to report its outcome, after which it is lost even if it shows life.
_OUTCOME_PATIENCE = 120.0


class Coordinator:
    """Gathers the machines for each attempt, assigns it to them, and combines their outcomes.

    Each attempt is one round of the rendezvous. The other machines have no say in what follows a
    failure: they report how their part has ended, and come to the next round.

    An attempt goes on from one of three places:

    - A snapshot that is whole in this machine's store. The others fetch it through the gate.
    - A *spread* one, of which each machine's `ShardSlots` has the files of its own ranks. The
      others fetch only rank 0's file, which has all that is not sharded.
    - A checkpoint, if it is newer, if a machine is gone with its shards, or if one has no memory
      for what it would fetch.
    """

    def __init__(self, worker_group: WorkerGroup, settings: Settings, host: str, port: int) -> None:
        self._worker_group, self._nodes = worker_group, settings.nodes
        self._address = resolve(host)[1]
        self._host, self._port = host, port
        outside, inside = listen(host, port), listen(LOOPBACK, None)
        self._gate = Gate(outside, inside.getsockname()[1], worker_group.say)
        self._agent = RendezvousAgent(worker_group.reaper, inside)
        self._round: Round[CoordinatorState, MemberState] | None = None
        self._numbers: list[int] = []  # of the machines in the last attempt
        self._shards = ShardSlots()
        self._spread: SnapshotId | None = None  # the newest that all machines of that attempt hold
        self._layout: list[tuple[int, int]] = []  # those machines, each with its processes
        self._generation = ""
        self._broken = 0  # rounds in a row that ended before the machines had met

    def attempt(
        self,
        open_run: OpenRun,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        observer: Observer,
    ) -> AttemptOutcome:
        """Run one attempt on all machines. See `WorkerGroup.attempt`."""
        if cold:
            self._generation = uuid.uuid4().hex
        with self._agent.open_round() as store:
            return self._attempt(store, open_run, program, accepted, cold, observer)

    def _attempt(
        self,
        store: Connection,
        open_run: OpenRun,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        observer: Observer,
    ) -> AttemptOutcome:
        round_ = self._open_round(open_run)
        node_infos = self._gather(open_run, round_, store)
        if not node_infos:
            return AttemptOutcome(again=True)
        spread = self._confirm_spread(open_run, node_infos)
        resume_point: ResumePoint | None = open_run.resume_point()
        offered = _to_fetch(open_run.resume_point().saved, spread)
        if not (offered and _have_room(node_infos, offered)):
            resume_point, offered = self._resume_point_on_disk(open_run), {}
        if not resume_point:
            return AttemptOutcome(again=True)
        rank_layout = rank_layout_of(node_infos, 0, self._host, self._port, self._gate.secret)
        # So that the lanes, which follow from it, do not depend on who happens to be there.
        open_run.full_size = (
            rank_layout.size + (self._nodes[1] - len(node_infos)) * rank_layout.local_size
        )
        self._report_machines(node_infos, open_run, resume_point)
        self._gate.offered = offered
        number = open_run.folder.journal.attempts + 1
        assignment = Assignment(
            program,
            accepted,
            open_run.environment(),
            resume_point,
            number,
            self._generation,
            open_run.current_run_info(),
            _sizes(offered),
            spread,
        )
        members = MemberPeers(
            round_, self._gate, node_infos, self._worker_group, open_run, self._shards
        )
        round_.post(members=tuple(self._numbers), assignment=assignment)
        own = self._worker_group.attempt(
            open_run, program, accepted, rank_layout, cold, members, observer
        )
        outcome = members.conclude(own)
        common = self._shards.held().intersection(*members.held())
        self._spread = max(common, key=lambda name: (name.step, name.time), default=None)
        self._keep_spread(open_run)
        return outcome

    def _keep_spread(self, open_run: OpenRun) -> None:
        """Let the run go on from the spread snapshot, if there is one, and drop all others."""
        name, files = self._spread, self._shards.go_on_from(self._spread)
        open_run.spread = SnapshotFiles(files, True, name.step, name.time) if name else None

    def _confirm_spread(
        self, open_run: OpenRun, node_infos: Sequence[NodeInfo]
    ) -> SnapshotId | None:
        """Return the spread snapshot if the attempt goes on from it with these machines.

        They have to be the same as before, and still hold it, with room for rank 0's file.
        """
        before, self._layout = self._layout, [(n.machine, n.processes) for n in node_infos]
        if not self._spread or open_run.resume_point().saved is not open_run.spread:
            return None
        is_held = all(self._spread in node.held for node in node_infos[1:])
        has_room = _have_room(node_infos, _to_fetch(open_run.spread, self._spread))
        if not (before == self._layout and is_held and has_room):
            self._spread = None
            self._keep_spread(open_run)
            open_run.refresh_resume_point()
            self._worker_group.say(
                "not every machine can go on from the snapshot in memory, "
                "so the run goes back to its newest checkpoint"
            )
        return self._spread

    def _open_round(self, open_run: OpenRun) -> Round[CoordinatorState, MemberState]:
        """End the last round, post what it takes to join a new one, and join it."""
        if self._round:
            self._round.close()
        self._gate.attend(open_run.folder.paths.root)
        self._gate.begin_round(
            Rendezvous(self._nodes, _LAST_CALL if self._numbers else _FIRST_CALL)
        )
        state = CoordinatorState(requirements_of(open_run.folder))
        credentials, workers = Credentials(0, self._gate.secret), self._worker_group.processes
        self._round = Round(self._host, self._port, credentials, state, workers)
        self._round.post_as(COORDINATOR_KEY)
        self._round.subscribe([PENDING_KEY])
        node = NodeInfo(0, process_count(self._worker_group.settings(open_run)), self._address)
        self._round.join(node)
        return self._round

    def _gather(
        self, open_run: OpenRun, round_: Round[CoordinatorState, MemberState], store: Connection
    ) -> list[NodeInfo] | None:
        """Wait for enough machines and the store. Return None on a stop, or if either breaks."""
        say_at: float | None = time.monotonic() + _QUIET_WAIT
        while not (round_.members and store.poll()):
            self._gate.attend(open_run.folder.paths.root)
            if newcomer := round_.received.get(PENDING_KEY):
                if newcomer.stop:
                    self._worker_group.stopper.begin(open_run, newcomer.stop.on(newcomer.machine))
                elif not self._numbers:  # A run that is under way does not end for a latecomer.
                    raise UsageError(
                        f"Machine {newcomer.machine} cannot take part: {newcomer.refusal}"
                    )
            if self._worker_group.stopper.poll(open_run):
                return None
            if round_.is_lost:
                place = f"port {self._port} of {self._host}"
                self._count_broken(OnwardError(f"Machine 0 cannot reach its own {place}."))
                return None
            if say_at and not round_.members and time.monotonic() > say_at:
                say_at = None
                open_run.store.flush_async()  # The wait may be long, and this machine the next.
                least, most = self._nodes
                count = f"{least} to {most}" if most > least else str(least)
                self._worker_group.say(
                    f"waiting for {count} machines to meet at {self._host}, port {self._port}"
                )
            self._worker_group.handle_ctrl_z()
            time.sleep(POLL_INTERVAL)
        try:
            store.recv()
        except (EOFError, OSError):
            self._count_broken(self._agent.trouble())
            return None
        self._broken = 0
        return round_.members

    def _count_broken(self, trouble: OnwardError) -> None:
        self._broken += 1
        if self._broken >= _MOST_BROKEN:
            raise trouble

    def _resume_point_on_disk(self, open_run: OpenRun) -> ResumePoint | None:
        """Wait until the state to go on from is a checkpoint. Return None on a stop."""
        resume_point, has_told = open_run.resume_point(), False
        if not resume_point.saved:
            return resume_point
        if not resume_point.saved.in_memory:
            return replace(resume_point, saved=resume_point.saved.by_name())
        while trouble := open_run.store.flush():
            if not has_told:
                has_told = True
                self._worker_group.say(
                    f"{trouble}. The other machines wait for that save: make room now."
                )
            if self._worker_group.stopper.poll(open_run):
                return None
            time.sleep(_DISK_PAUSE)
        folder = open_run.folder.paths.checkpoints / step_name(resume_point.saved.step)
        files = {name: folder / name for name in resume_point.saved.files}
        # It stays `in_memory`, by which all ranks alike tell a restart from a launch.
        return replace(resume_point, saved=replace(resume_point.saved, files=files))

    def _report_machines(
        self, node_infos: Sequence[NodeInfo], open_run: OpenRun, resume_point: ResumePoint
    ) -> None:
        """Journal and print which machines take part, if that has changed."""
        if (numbers := [node.machine for node in node_infos]) != self._numbers:
            self._numbers = numbers
            step = resume_point.saved.step if resume_point.saved else 0
            open_run.folder.journal.write(Event.MACHINES, step=step, machines=numbers)
            listed = ", ".join(map(str, numbers))
            self._worker_group.say(f"on {len(numbers)} of {self._nodes[1]} machines: {listed}")

    def announce_end(self, code: int, summary: str) -> None:
        """Give the other machines the run's exit code, and the line to end with."""
        if self._round:
            self._round.post(exit_code=code, summary=summary, over=True)
            if self._round.flush(_LINGER) and not self._worker_group.stopper.is_urgent:
                time.sleep(_LINGER)

    def close(self) -> None:
        if self._round:
            self._round.close()
        self._gate.close()
        self._agent.close()


def _to_fetch(saved: SnapshotFiles | None, spread: SnapshotId | None) -> dict[str, Path]:
    """Return the files that the other machines need of this one's memory."""
    if not (saved and saved.in_memory):
        return {}
    return {STATE_FILE: saved.files[STATE_FILE]} if spread else saved.files


def _sizes(files: Mapping[str, Path]) -> dict[str, int]:
    return {name: path.stat().st_size for name, path in files.items()}


def _have_room(node_infos: Sequence[NodeInfo], files: Mapping[str, Path]) -> bool:
    size = sum(_sizes(files).values())
    return all(affordable_slots(size, node.free_memory) for node in node_infos[1:])


class MemberPeers(Peers):
    """Follows the other machines through one attempt, for machine 0's worker group."""

    def __init__(
        self,
        round_: Round[CoordinatorState, MemberState],
        gate: Gate,
        node_infos: Sequence[NodeInfo],
        worker_group: WorkerGroup,
        open_run: OpenRun,
        shards: ShardSlots,
    ) -> None:
        self._round, self._worker_group, self._open_run = round_, worker_group, open_run
        self._gate, self._shards = gate, shards
        self._numbers = [node.machine for node in node_infos if node.machine]
        self._outcomes: dict[int, AttemptOutcome] = {}  # in the order in which they were heard of
        self._lost: list[int] = []
        self._has_asked = False  # to regroup
        self._first_failure_at: float | None = None  # when the first failure was heard of
        round_.subscribe(map(str, self._numbers))

    def _member_states(self) -> list[MemberState]:
        return [
            self._round.received.get(str(number), MemberState(number)) for number in self._numbers
        ]

    @property
    def _pending(self) -> list[int]:
        """The machines that have neither reported an outcome nor been lost."""
        return [n for n in self._numbers if n not in self._outcomes and n not in self._lost]

    def tick(self) -> bool:
        round_, open_run, stopper = self._round, self._open_run, self._worker_group.stopper
        self._gate.attend(open_run.folder.paths.root)  # The script may have chosen another folder.
        open_run.store.shards = self._shards  # That has a store of its own.
        for member in self._member_states():
            self._journal_events(member)
            if member.stop and not stopper.stop:
                stopper.begin(open_run, stop := member.stop.on(member.machine))
                round_.post(stop=stop)
            if member.outcome:
                self._outcomes.setdefault(member.machine, member.outcome)
        if stopper.poll(open_run) and stopper.stop and not round_.own_state.stop:
            round_.post(stop=stopper.stop.on(0))
        self._lost += [n for n in self._pending if round_.is_lost or round_.is_silent(str(n))]
        round_.post(
            requirements=requirements_of(open_run.folder), run_info=open_run.settled_run_info
        )
        self._admit_newcomers()
        return bool(self._lost) or self._has_failed()

    def _journal_events(self, member: MemberState) -> None:
        """Journal a machine's new events. Appends by several could mix on shared storage."""
        for number, event, facts in member.events:
            if number > (journalled := self._round.own_state.journalled).get(member.machine, 0):
                self._open_run.store.log_event(event, facts)
                self._round.post(journalled=journalled | {member.machine: number})

    def _admit_newcomers(self) -> None:
        """End the attempt at a safe point if another machine waits to join.

        All machines have to know first, or they would take their workers' exit for a failure.
        """
        worker_group, round_ = self._worker_group, self._round
        if round_.waiting and not round_.own_state.regroup and worker_group.workers[0].began:
            worker_group.expect_regroup()
            round_.post(regroup=True)
        if round_.own_state.regroup and all(member.regroup for member in self._member_states()):
            worker_group.ask_to_regroup()
            if not self._has_asked:
                self._has_asked = True
                worker_group.say("another machine is there, and is let in at the next safe point")

    def _has_failed(self) -> bool:
        """Tell whether the attempt cannot go on, and there is no better cause to wait for."""
        outcomes = self._outcomes.values()
        if any(outcome.again for outcome in outcomes) and not self._round.own_state.regroup:
            return True
        if not (failures := [outcome.failure for outcome in outcomes if outcome.failure]):
            return False
        self._first_failure_at = self._first_failure_at or time.monotonic()
        is_explained = not all(failure.caused_by_peer for failure in failures)
        return is_explained or time.monotonic() - self._first_failure_at > ROOT_CAUSE_WAIT

    @property
    def are_overdue(self) -> bool:
        return all(member.overdue or member.outcome for member in self._member_states())

    def examine(self) -> None:
        self._round.post(hung=True)
        self._wait_for_outcomes()

    def conclude(self, own: AttemptOutcome) -> AttemptOutcome:
        """Wait for the attempt to end on every machine, now that it has on this one."""
        self._outcomes[0] = own
        if self._round.own_state.hung:  # If no rank stands out, the first is named.
            self._outcomes = dict(sorted(self._outcomes.items()))
        while not self.tick() and self._pending and not self._worker_group.stopper.is_urgent:
            if self.are_overdue:
                self.examine()
            time.sleep(POLL_INTERVAL)
        self._round.post(over=True)
        self._wait_for_outcomes()
        if self._lost:
            self._open_run.store.flush_async()
        return combine(list(self._outcomes.values()), self._loss())

    def held(self) -> list[frozenset[SnapshotId]]:
        """List the snapshots that each machine has reported with its outcome."""
        return [member.held for member in self._member_states()]

    def _wait_for_outcomes(self) -> None:
        deadline = time.monotonic() + _OUTCOME_PATIENCE
        while self._pending and not self._worker_group.stopper.is_urgent:
            time.sleep(POLL_INTERVAL)
            self.tick()
            if time.monotonic() > deadline:
                self._lost += self._pending

    def _loss(self) -> Failure | None:
        """Return the failure for the machines that were lost, if any were."""
        if not self._lost:
            return None
        first, listed = self._worker_group.workers[0], ", ".join(map(str, sorted(self._lost)))
        machines = "machines" if len(self._lost) > 1 else "machine"
        cause = f"lost contact with {machines} {listed}"
        return Failure(cause, first.status.step, (), FailureKind.MACHINE_LOST, training=first.began)
