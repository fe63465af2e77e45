"""The workers of one machine, and watching one attempt of theirs to its end."""

import os
import queue
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from onward.config.settings import Settings
from onward.errors import INTERRUPTED, STOPPED
from onward.protocol.messages import REGROUP, ConfigRequest, Join, StartRequest
from onward.protocol.status import Phase
from onward.protocol.store_api import Began
from onward.store.free_memory import kernel_kills
from onward.supervisor.diagnosis import Ending, outcome_of
from onward.supervisor.failures import Failure, Outcome
from onward.supervisor.open_run import RunView
from onward.supervisor.output import Display, ProgressReport, Relay
from onward.supervisor.peers import SECONDHAND_WAIT, Peers
from onward.supervisor.ranks import RankLayout, gpu_environment, process_count
from onward.supervisor.reaper import OrphanReaper
from onward.supervisor.stopping import Signals, Stop, Stopper
from onward.supervisor.task import Program
from onward.supervisor.watchdog import Watchdog
from onward.supervisor.worker import Events, Exit, Worker

_TICK = 0.1


class _WrongCrew(Exception):
    """The script's own settings ask for other processes than those that were launched."""


class WorkerGroup:
    def __init__(self, display: Display) -> None:
        self._display = display
        self._events: Events = queue.SimpleQueue()
        self._told_of_cold = False
        self._watchdog = Watchdog()
        self.rank_layout = RankLayout(1, 1)
        self._peers = Peers()
        self._script_settings: Settings | None = None  # if they ask for other processes
        self._unwelcomed: dict[Worker, StartRequest] = {}
        self._is_regrouping = False
        self._gpus: dict[str, str] = {}
        self._done: dict[Worker, int] = {}  # those that have ended well, while others go on
        self.signals = Signals(wake=lambda: self._events.put(None))
        self.reaper = OrphanReaper()
        self.workers: list[Worker] = []
        self.stopper = Stopper(self.workers, self.signals, self.say)
        self._resize(1)

    def _resize(self, size: int) -> None:
        while len(self.workers) > size:
            (worker := self.workers.pop()).close()
            worker.relay.close()
        while len(self.workers) < size:
            relay = Relay(self._display)
            self.workers.append(Worker(len(self.workers), self._events, relay, self.reaper))

    def say(self, text: str) -> None:
        self.print(f"onward: {text}")

    def print(self, text: str) -> None:
        """Show text on standard error, after all that the workers have written, and log it."""
        for worker in self.workers:
            worker.relay.settle()
        data = f"{text}\n".encode(errors="replace")
        self.workers[0].relay.record(data)
        self._display.write(2, data)

    def record(self, failure: Failure) -> None:
        """Put a failure's report into the log of its rank, if that is one of this machine."""
        for worker in self.workers:
            if worker.rank == failure.rank and failure.report and not failure.planned:
                worker.relay.record(f"{failure.report}\n".encode(errors="replace"))

    def settings(self, open_run: RunView) -> Settings:
        """Those that decide on the processes."""
        return self._script_settings or open_run.settings

    def attempt(
        self,
        open_run: RunView,
        program: Program,
        accepted: frozenset[int],
        rank_layout: RankLayout,
        cold: bool,
        peers: Peers,
        on_began: Callable[[], None],
    ) -> Outcome:
        """Run this machine's part of one attempt. Nothing of it is left running afterwards."""
        kills, self._peers, self._is_regrouping = kernel_kills(), peers, False
        self._start(open_run, program, rank_layout, cold)
        open_run.plan()  # It may have to verify a checkpoint, which overlaps with the start.
        try:
            ending = self._watch(open_run, accepted, on_began)
        except _WrongCrew:
            return Outcome(again=True)
        stop = self.stopper.code(open_run)
        if self._is_regrouping and ending.how == REGROUP:
            return Outcome(stop=stop, again=True)
        return outcome_of(ending, accepted, stop, kernel_kills() > kills)

    def _start(
        self, open_run: RunView, program: Program, rank_layout: RankLayout, cold: bool
    ) -> None:
        gpus = gpu_environment(self.settings(open_run))
        # A script may have read its rank from the environment before the point of the fork.
        is_same = rank_layout.ranks == self.rank_layout.ranks and gpus == self._gpus
        warm = is_same and not cold and all(worker.is_warm for worker in self.workers)
        if not warm:
            self.end_programs()
            self._resize(rank_layout.local_size)
        self.rank_layout, self._gpus = rank_layout, gpus
        self._done.clear()
        self._unwelcomed.clear()
        self._watchdog.reset()
        open_run.begin_attempt(warm)
        for local_rank, worker in enumerate(self.workers):
            worker.rank = rank_layout.first_rank + local_rank
            if worker.status.stop == REGROUP:
                worker.status.stop = 0
        self._open_logs(open_run)
        for local_rank, worker in enumerate(self.workers):
            if warm:
                worker.open_attempt(open_run.store)
                continue
            variables = open_run.environment() | gpus | rank_layout.environment(local_rank)
            if rank_layout.local_size > 1 and not program.uses_onward:  # as under torchrun
                variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
            worker.launch(program, variables)

    def _open_logs(self, open_run: RunView) -> None:
        for worker in self.workers:
            worker.relay.log_to(open_run.log(worker.rank))

    def _watch(
        self, open_run: RunView, accepted: frozenset[int], on_began: Callable[[], None]
    ) -> Ending:
        try:
            while True:
                if event := self._next_event(_TICK):
                    worker, message = event
                    if isinstance(message, Exit):
                        if ending := self._on_exit(worker, message.code, open_run, accepted):
                            return ending
                    elif isinstance(message, Began):
                        on_began()
                    else:
                        self._answer(worker, message, open_run)
                if ending := self._tick(open_run):
                    return ending
        finally:
            self._display.show(None)
            for worker in self.workers:  # All at once, as each takes a while to die.
                worker.kill_attempt()
            for worker in self.workers:
                worker.end_attempt()
            self._drop_events()

    def _next_event(self, timeout: float) -> tuple[Worker, object] | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def _on_exit(
        self, worker: Worker, code: int, open_run: RunView, accepted: frozenset[int]
    ) -> Ending | None:
        """None if the attempt goes on without this worker."""
        if len(self.workers) == 1:
            return Ending(worker, code)
        worker.end_attempt()
        if code in (STOPPED, INTERRUPTED) and not self.stopper.code(open_run):
            self.stopper.begin(open_run, Stop(code, f"rank {worker.rank}"))
        stop = self.stopper.stop
        is_whole = code in accepted and (worker.status.phase == Phase.DONE or not worker.pid)
        is_asked = stop and (code == stop.code or not worker.pid)
        if is_whole or is_asked or (self._is_regrouping and code == REGROUP):
            self._done[worker] = code
            first = self.workers[0]
            return (
                Ending(first, self._done[first]) if len(self._done) == len(self.workers) else None
            )
        return self._first_to_fail(Ending(worker, code))

    def _first_to_fail(self, ending: Ending) -> Ending:
        """A rank that dies takes the others' connections along, and they may be heard of sooner."""
        candidate, deadline = ending, time.monotonic() + SECONDHAND_WAIT
        while (crash := candidate.worker.crash) and crash.caused_by_peer:
            if time.monotonic() > deadline or (self._peers.tick() and self._events.empty()):
                return ending
            if (event := self._next_event(_TICK)) and isinstance(event[1], Exit):
                event[0].end_attempt()
                candidate = Ending(event[0], event[1].code)
        return candidate

    def _answer(self, worker: Worker, message: object, open_run: RunView) -> None:
        if isinstance(message, StartRequest):
            settings = open_run.settings_with(message.keywords)
            wanted = process_count(settings), gpu_environment(settings)
            if wanted != (len(self.workers), self._gpus):
                self._script_settings = settings
                raise _WrongCrew
            self._unwelcomed[worker] = message
        elif isinstance(message, ConfigRequest):
            worker.answer_hello(open_run.preview())
        elif isinstance(message, Join):
            rank_info = self.rank_layout.rank_info(self.workers.index(worker))
            worker.answer_join(replace(open_run.plan(), rank_info=rank_info))

    def _run_info(self, open_run: RunView) -> None:
        for worker, start_request in list(self._unwelcomed.items()):
            if not (run_info := open_run.run_info(start_request, self.rank_layout.size)):
                return
            del self._unwelcomed[worker]
            self._open_logs(open_run)
            if start_request.cold and not self._told_of_cold:
                self._told_of_cold = True
                self.say(f"restarts will be cold, and so slower: {start_request.cold}")
            worker.can_fork = not start_request.cold
            worker.answer_hello(run_info)
            worker.open_attempt(open_run.store)

    def _tick(self, open_run: RunView) -> Ending | None:
        self._run_info(open_run)
        self.heed_ctrl_z()
        if self.stopper.code(open_run) and self.stopper.is_past_waiting(open_run.settings.grace):
            return Ending(self.workers[0], None)
        if self._peers.tick() and self._events.empty():
            return Ending(self.workers[0], None)
        self._watchdog.tick(self._running(), open_run.settings.hang_timeout, open_run.is_saving)
        is_stuck = self.is_overdue and self._peers.are_overdue
        if is_stuck and (hang := self._watchdog.examine(self._running())):
            self._peers.examine()
            return Ending(hang.worker, hang)
        if self.workers[0].began:
            status, metrics = self.workers[0].status, open_run.latest_metrics
            progress = ProgressReport(status.step, status.last_step or None, status.epoch, metrics)
            if line := self._display.show(progress):
                self.workers[0].relay.record(f"{line}\n".encode(errors="replace"))
        return None

    def _running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker not in self._done]

    @property
    def is_overdue(self) -> bool:
        return self._watchdog.is_overdue

    def examine(self) -> Outcome:
        """This machine's share in a hang that all have seen."""
        if hang := self._watchdog.examine(self._running()):
            return outcome_of(Ending(hang.worker, hang), frozenset(), None, False)
        return Outcome()

    def expect_regroup(self) -> None:
        self._is_regrouping = True

    def ask_to_regroup(self) -> None:
        """All ranks save at their next safe point and leave, as they do for a stop."""
        status = self.workers[0].status
        status.stop = status.stop or REGROUP

    def heed_ctrl_z(self) -> None:
        if self.signals.suspend:
            self._display.show(None)
            self._signal_all(signal.SIGSTOP)
            self.signals.sleep_until_continued()
            self._signal_all(signal.SIGCONT)

    def _signal_all(self, number: int) -> None:
        for worker in self.workers:
            worker.signal(number)

    def _drop_events(self) -> None:
        while not self._events.empty():
            self._events.get()

    def end_programs(self) -> None:
        for worker in self.workers:
            worker.end_program()
        self.reaper.end_strays()
        self._drop_events()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
            worker.relay.close()
        self.reaper.close()
        self.signals.close()
