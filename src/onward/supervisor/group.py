"""Starts the workers of one machine, and watches one attempt of theirs to its end."""

import contextlib
import os
import queue
import re
import shutil
import signal
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from onward.config.settings import Settings
from onward.config.units import format_duration
from onward.errors import INTERRUPTED, STOPPED, printable_lines
from onward.protocol.messages import REGROUP, ConfigRequest, Forking, ForkOffer, Join, StartRequest
from onward.protocol.status import Phase, shared_file
from onward.protocol.store_api import Began
from onward.protocol.target import split_target
from onward.store.free_memory import available_memory, pause_for
from onward.supervisor.agent import RendezvousAgent
from onward.supervisor.diagnosis import Ending, outcome_of
from onward.supervisor.failures import AttemptOutcome, Failure, MemoryEvidence
from onward.supervisor.memory_kills import MemoryWatch
from onward.supervisor.open_run import OpenRun, RunView
from onward.supervisor.output import Display, ProgressReport, Relay
from onward.supervisor.ranks import LOOPBACK, RankLayout, gpu_environment, listen, process_count
from onward.supervisor.reaper import OrphanReaper
from onward.supervisor.stopping import Signals, Stopper, StopRequest
from onward.supervisor.task import Program
from onward.supervisor.watchdog import Watchdog
from onward.supervisor.worker import Events, Exit, Worker

# Seconds to look for the rank that failed first, when one has only lost its connection.
ROOT_CAUSE_WAIT = 2.0
_TICK = 0.1  # seconds between looks at the workers, if nothing is heard from them
_SHARE_FOR_WEIGHING = 0.01  # of the time, as it takes a while to measure a large template
_OWN_PORT = re.compile(rb"""MASTER_PORT["']\] *=[^=]|tcp://""")
# Seconds for which a killed worker is waited for: before the state is put on disk, in all after a
# stop, and in all otherwise.
_SLOW_DEATH, _HURRIED_DEATH, _LONGEST_DEATH = 1.0, 3.0, 60.0
# Seconds for which the last output waits for its reader: after a stop, and otherwise.
_HURRIED_OUTPUT, _LAST_OUTPUT = 2.0, 30.0


class Peers:
    """What a worker group needs of the other machines while it watches its own workers.

    This base class stands for none. `cluster` has one subclass for machine 0 and one for the rest.
    """

    def tick(self) -> bool:
        """Exchange news, and return whether something elsewhere has ended the attempt."""
        return False

    @property
    def are_overdue(self) -> bool:
        """Whether their workers are silent too. Ranks wait for each other, so a hang stops all."""
        return True

    def examine(self) -> None:
        """Have them dump their stacks before we kill our workers, which would unblock theirs."""


class Observer:
    """Follows the attempts of a worker group. This base class does nothing with what it hears."""

    def began(self) -> None:
        """Hear that rank 0 has loaded its state, and is about to train."""

    def tick(self) -> None:
        """Look at the workers. This is called several times a second while they run."""


class _WrongLayout(Exception):
    """The script's own settings ask for other processes than those that were launched."""


class WorkerGroup:
    """Owns this machine's workers, one for each local rank, from attempt to attempt.

    `attempt` has three parts. `_start` has each worker fork (a warm start) or launches its program
    anew (a cold one). `_watch` answers the workers' messages and looks out for exits, stops and
    hangs, until one of those ends the attempt; it then kills whatever is left. `outcome_of` says
    what that ending means. The workers succeed or fail together, and whether to restart is not
    decided here.

    The workers' reader threads put what they hear on one queue, and only the main thread acts on
    it. Between attempts, no process runs but the templates, which wait to fork.
    """

    def __init__(self, display: Display) -> None:
        self._display = display
        self._events: Events = queue.SimpleQueue()
        self._has_warned_of_cold = False
        self._watchdog = Watchdog()
        self._memory = MemoryWatch()
        self._weigh_templates_at = 0.0
        self.rank_layout = RankLayout(1, 1)
        self._peers = Peers()
        self._script_settings: Settings | None = None  # if they ask for other processes
        self._start_requests: dict[Worker, StartRequest] = {}  # not yet answered
        self._is_regrouping = False
        self._moves = 0  # of the run folder, as far as they have been acted on
        self._holds_old_dir = False  # whether this attempt has read `run.dir` before a move
        self._step_of_move = -1  # at which the workers were last restarted for one
        self._gpus: dict[str, str] = {}
        self._done: dict[Worker, int] = {}  # those that have ended well, while others go on
        self.signals = Signals(wake=lambda: self._events.put(None))
        self.reaper = OrphanReaper()
        self.workers: list[Worker] = []
        self.stopper = Stopper(self.workers, self.signals, self.say)
        self._resize(1)

    def _resize(self, size: int) -> None:
        while len(self.workers) > size:
            worker = self.workers.pop()
            worker.close()
            worker.relay.close()
        while len(self.workers) < size:
            relay = Relay(self._display)
            self.workers.append(Worker(len(self.workers), self._events, relay, self.reaper))

    def say(self, text: str) -> None:
        """Show a line of Onward's own."""
        self.print(f"onward: {text}")

    def print(self, text: str) -> None:
        """Show text on standard error, after all that the workers have written, and log it."""
        for worker in self.workers:
            worker.relay.flush()
        data = f"{printable_lines(text)}\n".encode(errors="replace")
        self.workers[0].relay.record(data)
        self._display.write(2, data)

    def log_report(self, failure: Failure) -> None:
        """Put a failure's report into the log of its rank, if that is one of this machine."""
        for worker in self.workers:
            if worker.rank == failure.rank and failure.report and not failure.planned:
                worker.relay.record(f"{failure.report}\n".encode(errors="replace"))

    def settings(self, open_run: RunView) -> Settings:
        """Return the settings that decide on the number of processes and their GPUs."""
        return self._script_settings or open_run.settings

    def attempt(
        self,
        open_run: RunView,
        program: Program,
        accepted: frozenset[int],
        rank_layout: RankLayout,
        cold: bool,
        peers: Peers,
        observer: Observer,
    ) -> AttemptOutcome:
        """Run this machine's part of one attempt. Nothing of it is left running afterwards.

        `accepted` are the exit codes that mean success.
        """
        self._peers, self._is_regrouping = peers, False
        self._memory = MemoryWatch()
        self._start(open_run, program, rank_layout, cold)
        open_run.resume_point()  # A checkpoint can be verified while the workers start.
        try:
            ending = self._watch(open_run, accepted, observer)
        except _WrongLayout:
            return AttemptOutcome(again=True)
        stop = self.stopper.poll(open_run)
        if self._is_regrouping and ending.how == REGROUP:
            return AttemptOutcome(stop=stop, again=True)
        return outcome_of(ending, accepted, stop, self._memory.evidence())

    def _start(
        self, open_run: RunView, program: Program, rank_layout: RankLayout, cold: bool
    ) -> None:
        """Start the workers: by a fork if all can and nothing has changed, else by a launch."""
        gpus = gpu_environment(self.settings(open_run))
        # A script may have read its rank from the environment before the point of the fork.
        is_same = rank_layout.ranks == self.rank_layout.ranks and gpus == self._gpus
        cold = cold or _latest_fork(open_run) == Forking.COLD
        warm = is_same and not cold and all(worker.is_warm for worker in self.workers)
        if not warm:
            self.end_programs()
            self._resize(rank_layout.local_size)
        self.rank_layout, self._gpus = rank_layout, gpus
        self._limit_forking(open_run)
        self._choose_templates()
        self._holds_old_dir = False
        self._done.clear()
        self._start_requests.clear()
        self._watchdog.reset()
        open_run.begin_attempt(warm)
        for local_rank, worker in enumerate(self.workers):
            worker.rank = rank_layout.first_rank + local_rank
            if worker.status.stop == REGROUP:
                worker.status.stop = 0
        self._open_logs(open_run)
        for local_rank, worker in enumerate(self.workers):
            if warm:
                worker.restart(open_run.store)
                continue
            variables = open_run.environment() | gpus | rank_layout.environment(local_rank)
            if rank_layout.local_size > 1 and not program.uses_onward:  # as under torchrun
                variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
            worker.launch(program, variables)

    def _limit_forking(self, open_run: RunView) -> None:
        """Tell the workers how late they may fork, and free the templates that are later."""
        forking = _latest_fork(open_run)
        for worker in self.workers:
            worker.status.forking = forking
            if forking < Forking.WARM:
                worker.retire_template()

    def _choose_templates(self) -> None:
        """Keep the late templates only if all ranks can go on from theirs.

        A rank that repeated its set-up alone might rewrite files that the others are reading.
        """
        is_alone = self.rank_layout.size == 1
        if self._holds_old_dir or not all(w.is_set_up_intact(is_alone) for w in self.workers):
            for worker in self.workers:
                worker.retire_template()

    def _free_templates_if_memory_is_short(self) -> None:
        if (now := time.monotonic()) < self._weigh_templates_at:
            return
        free = available_memory() // len(self.workers)
        self._weigh_templates_at = now + pause_for(free)
        if any(w.template and w.template.is_too_large(free) for w in self.workers):
            for worker in self.workers:
                worker.retire_template("memory is too short to keep a copy of the set-up")
        self._weigh_templates_at += (time.monotonic() - now) / _SHARE_FOR_WEIGHING

    def _open_logs(self, open_run: RunView) -> None:
        for worker in self.workers:
            worker.relay.log_to(open_run.log(worker.rank))

    def _watch(self, open_run: RunView, accepted: frozenset[int], observer: Observer) -> Ending:
        """Handle the workers' messages until something ends the attempt, then kill the rest."""
        try:
            while True:
                if event := self._next_event(_TICK):
                    worker, message = event
                    if isinstance(message, Exit):
                        if ending := self._on_exit(worker, message.code, open_run, accepted):
                            return ending
                    elif isinstance(message, Began):
                        observer.began()
                    else:
                        self._answer(worker, message, open_run)
                self._answer_start_requests(open_run, observer)
                observer.tick()
                if ending := self._tick(open_run):
                    return ending
        finally:
            self._display.show(None)
            self._end_attempts(self.workers, open_run)
            self._drop_events()

    def _end_attempts(self, workers: list[Worker], open_run: RunView) -> None:
        """Kill these workers' attempts, and wait for their end.

        One that is slow to die may be stuck in a driver, and its machine about to fail. So the
        state goes to disk first, and in the end the worker is left behind.
        """
        for worker in workers:  # All at once, as each takes a while to die.
            worker.kill_attempt()
        killed_at = time.monotonic()
        while stuck := [worker for worker in workers if not worker.wait_for_death(_TICK)]:
            if (waited := time.monotonic() - killed_at) < _SLOW_DEATH:
                continue
            open_run.flush_async()
            for worker in stuck:  # A template that someone has stopped reports no end.
                worker.signal(signal.SIGCONT)
            if waited > (_HURRIED_DEATH if self.stopper.poll(open_run) else _LONGEST_DEATH):
                ranks = ", ".join(str(worker.rank) for worker in stuck)
                self.say(
                    f"rank {ranks} has not ended {format_duration(waited)} after SIGKILL, and is "
                    "left behind. It may be stuck in a driver or a file system."
                )
                break
        for worker in workers:
            worker.end_attempt()

    def _next_event(self, timeout: float) -> tuple[Worker, object] | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def _on_exit(
        self, worker: Worker, code: int, open_run: RunView, accepted: frozenset[int]
    ) -> Ending | None:
        """Return the ending that a worker's exit makes, or None if the others are to go on."""
        if len(self.workers) == 1:
            return Ending(worker, code)
        if worker in self._done:  # This is the end of its template.
            return None
        self._end_attempts([worker], open_run)
        if code in (STOPPED, INTERRUPTED) and not self.stopper.poll(open_run):
            self.stopper.begin(open_run, StopRequest(code, f"rank {worker.rank}"))
        stop = self.stopper.stop
        is_complete = code in accepted and (worker.status.phase == Phase.DONE or not worker.pid)
        is_asked = stop and (code == stop.code or not worker.pid)
        if is_complete or is_asked or (self._is_regrouping and code == REGROUP):
            self._done[worker] = code
            if len(self._done) < len(self.workers):
                return None
            return Ending(self.workers[0], self._done[self.workers[0]])
        return self._first_to_fail(Ending(worker, code), open_run)

    def _first_to_fail(self, ending: Ending, open_run: RunView) -> Ending:
        """Find the rank that caused a failure, if this one has only lost its connection.

        A rank that dies takes the others' connections along, and their exits may arrive first.
        """
        candidate, deadline = ending, time.monotonic() + ROOT_CAUSE_WAIT
        while (crash := candidate.worker.crash) and crash.caused_by_peer:
            if time.monotonic() > deadline or (self._peers.tick() and self._events.empty()):
                return ending
            if (event := self._next_event(_TICK)) and isinstance(event[1], Exit):
                self._end_attempts([event[0]], open_run)
                candidate = Ending(event[0], event[1].code)
        return candidate

    def _answer(self, worker: Worker, message: object, open_run: RunView) -> None:
        """Answer a worker's message. A `StartRequest` is kept until its answer is known."""
        if isinstance(message, StartRequest):
            settings = open_run.settings_with(message.keywords)
            wanted = process_count(settings), gpu_environment(settings)
            if wanted != (len(self.workers), self._gpus):
                self._script_settings = settings
                raise _WrongLayout
            self._start_requests[worker] = message
        elif isinstance(message, ForkOffer):
            if message.cold and not self._has_warned_of_cold:
                self._has_warned_of_cold = True
                self.say(f"restarts will be cold, and so slower: {message.cold}")
            worker.accept_offer(message, open_run.store)
        elif isinstance(message, ConfigRequest):
            worker.answer_control(open_run.preview())
        elif isinstance(message, Join):
            rank_info = self.rank_layout.rank_info(self.workers.index(worker))
            worker.answer_join(replace(open_run.resume_point(), rank_info=rank_info))

    def _answer_start_requests(self, open_run: RunView, observer: Observer) -> None:
        """Let the scripts that wait in `onward.start` go on, once the run's settings are known.

        It waits for all ranks, so that none is still in the run before. Rank 0 says which is next.
        """
        if len(self._start_requests) < len(self._running()):
            return
        first = next(iter(self._start_requests.values()))
        first = self._start_requests.get(self.workers[0], first)
        for worker in self._running():
            start_request = replace(
                self._start_requests[worker],
                seeds=first.seeds,
                place=first.place,
                previous=first.previous,
            )
            if not (run_info := open_run.run_info(start_request, self.rank_layout.size)):
                return
            del self._start_requests[worker]
            observer.tick()  # before the status page is cleared for another run
            self._open_logs(open_run)
            self._limit_forking(open_run)
            worker.answer_start(run_info, open_run.store)

    def _tick(self, open_run: RunView) -> Ending | None:
        """Look out for what sends no message: a stop, a failure elsewhere, or a hang."""
        self.handle_ctrl_z()
        if self._must_restart_for_move(open_run):
            return Ending(self.workers[0], None)
        self._memory.tick()
        self._free_templates_if_memory_is_short()
        if self.stopper.poll(open_run) and self.stopper.is_past_waiting(open_run.settings.grace):
            return Ending(self.workers[0], None)
        if self._peers.tick() and self._events.empty():
            return Ending(self.workers[0], None)
        self._watchdog.tick(self._running(), open_run.settings.hang_timeout, open_run.is_saving)
        if self.stopper.stop and self._watchdog.is_held(self._running(), open_run.settings.grace):
            return Ending(self.workers[0], None)
        is_stuck = self.is_overdue and self._peers.are_overdue
        if is_stuck and (hang := self._watchdog.examine(self._running())):
            self._peers.examine()
            return Ending(hang.worker, hang)
        self._show_progress(open_run)
        return None

    def _must_restart_for_move(self, open_run: RunView) -> bool:
        """Keep the workers from writing under the old name of a run folder that has been moved.

        Onward's own writes follow the folder. A script that has read `run.dir` gets the new name by
        a restart. Where that would not help, the run is stopped.
        """
        if self._moves != open_run.moves:
            self._moves = open_run.moves
            self._open_logs(open_run)
            self._holds_old_dir = any(worker.status.knows_dir for worker in self.workers)
            if open_run.has_lent_path or self.rank_layout.size > len(self.workers):
                self.stopper.begin(open_run, StopRequest(STOPPED, "the move of its folder"))
        status = self.workers[0].status
        # Not after the loop, nor twice at one step: the script itself may be renaming the folder.
        is_further = status.in_loop and status.step > self._step_of_move
        if not self._holds_old_dir or not is_further or self.stopper.stop:
            return False
        self._step_of_move = status.step
        self.say("restarting, as the script may still hold the old run.dir")
        return True

    def _show_progress(self, open_run: RunView) -> None:
        first = self.workers[0]
        if not first.began:
            return
        status, metrics = first.status, open_run.latest_metrics
        progress = ProgressReport(status.step, status.last_step or None, status.epoch, metrics)
        if line := self._display.show(progress):
            first.relay.record(f"{line}\n".encode(errors="replace"))

    def processes(self) -> list[psutil.Process]:
        """List the processes of the attempt. Any thread may call this."""
        return [process for worker in self.workers.copy() for process in worker.processes()]

    def _running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker not in self._done]

    @property
    def is_overdue(self) -> bool:
        """Whether this machine's workers have been silent for longer than the watchdog allows."""
        return self._watchdog.is_overdue

    def examine(self) -> AttemptOutcome:
        """Dump the workers' stacks, and return this machine's share in a hang of all machines."""
        if hang := self._watchdog.examine(self._running()):
            return outcome_of(Ending(hang.worker, hang), frozenset(), None, MemoryEvidence.NONE)
        return AttemptOutcome()

    def expect_regroup(self) -> None:
        """Take an exit with `REGROUP` for a change of machines from now on, not a failure."""
        self._is_regrouping = True

    def ask_to_regroup(self) -> None:
        """Ask all ranks to save at their next safe point and exit, as they do for a stop."""
        status = self.workers[0].status
        status.stop = status.stop or REGROUP

    def handle_ctrl_z(self) -> None:
        """Suspend the workers and this process after a Ctrl-Z, until the shell continues it."""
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
        """Kill every process of the workers, so that the next start is cold."""
        for worker in self.workers:
            worker.end_program()
        self.reaper.end_strays()
        self._drop_events()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
            worker.relay.close()
        self.reaper.close()
        self._wait_for_reader()
        self.signals.close()

    def _wait_for_reader(self) -> None:
        """Let the last output go out, unless its reader has stalled."""
        began = time.monotonic()
        while not self._display.wait(_TICK):
            is_hurried = self.stopper.stop or self.signals.stop
            if time.monotonic() - began > (_HURRIED_OUTPUT if is_hurried else _LAST_OUTPUT):
                self._display.write(2, b"onward: the last output was not read; it is in logs/\n")
                self._display.wait(_TICK)
                return


def _latest_fork(open_run: RunView) -> Forking:
    settings = open_run.settings
    of_use = Forking.WARM if settings.max_restarts else Forking.EARLY
    return min(Forking[settings.restart.upper()], open_run.forking, of_use)


class SingleMachine:
    """Carries out attempts when this machine is the only one, as `Coordinator` does for several."""

    def __init__(self, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self._store: _LoopbackStore | None = None

    def attempt(
        self,
        open_run: OpenRun,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        observer: Observer,
    ) -> AttemptOutcome:
        """Lay out the ranks and run one attempt. See `WorkerGroup.attempt`."""
        with contextlib.ExitStack() as stack:
            rank_layout = self._rank_layout(self._worker_group.settings(open_run), program, stack)
            return self._worker_group.attempt(
                open_run, program, accepted, rank_layout, cold, self._store or Peers(), observer
            )

    def _rank_layout(
        self, settings: Settings, program: Program, stack: contextlib.ExitStack
    ) -> RankLayout:
        """Give the ranks a fresh store to meet at, which lasts as long as `stack`."""
        size, store_file = process_count(settings), shared_file()
        stack.callback(os.close, store_file)
        rank_layout = RankLayout(size, size, address=f"file:///proc/{os.getpid()}/fd/{store_file}")
        if size == 1:
            return rank_layout
        if self._store or _can_use_our_store(program):
            if not self._store:
                self._store = _LoopbackStore(self._worker_group.reaper, settings.port)
            stack.callback(self._store.end_round)
            if not program.uses_onward:
                self._store.begin_round()
            rank_layout = replace(rank_layout, port=self._store.port, has_store=True)
        else:
            with listen(LOOPBACK, settings.port) as probe:
                rank_layout = replace(rank_layout, port=probe.getsockname()[1])
        if sys.platform != "linux":
            return replace(rank_layout, address=f"tcp://{LOOPBACK}:{rank_layout.port}")
        return rank_layout

    def close(self) -> None:
        if self._store:
            self._store.close()
            self._store = None


class _LoopbackStore(Peers):
    """Hosts the `TCPStore` of `env://` on loopback, where rank 0 would open it on every interface.

    Onward's own ranks meet through a file. So the agent, which costs an import of torch, is
    launched for a script only when it comes for the store after all.
    """

    def __init__(self, reaper: OrphanReaper, port: int | None) -> None:
        self._reaper, self._listener = reaper, listen(LOOPBACK, port)
        self.port: int = self._listener.getsockname()[1]
        self._agent: RendezvousAgent | None = None
        self._round: Connection | None = None

    def tick(self) -> bool:
        if not self._round and wait([self._listener], 0):
            self.begin_round()
        return False

    def begin_round(self) -> None:
        self._agent = self._agent or RendezvousAgent(self._reaper, self._listener)
        self._round = self._agent.open_round()

    def end_round(self) -> None:
        if self._round:
            self._round.close()
            self._round = None

    def close(self) -> None:
        (self._agent or self._listener).close()


def _can_use_our_store(program: Program) -> bool:
    """Decide whether to host the `TCPStore` of a program on one machine.

    Another Python may have another torch, which need not understand ours. And a script with
    Onward's loop that chooses a port of its own would wait there in vain.
    """
    found = shutil.which(program.words[0], path=program.environment.get("PATH"))
    if not (found and Path(found).absolute().parent == Path(sys.executable).parent):
        return False
    scripts = (Path(program.cwd, split_target(word)[0]) for word in program.words)
    script = next((path for path in scripts if path.suffix == ".py" and os.path.isfile(path)), None)
    return not (program.uses_onward and script and _OWN_PORT.search(script.read_bytes()))
