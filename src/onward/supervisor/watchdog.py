"""Notices workers that have stopped showing signs of life, and collects their stacks."""

import contextlib
import ctypes
import math
import os
import re
import signal
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import psutil

from onward.config.units import format_duration
from onward.protocol.messages import LAST_STACKS_SIGNAL, STACKS_SIGNAL
from onward.protocol.status import Phase
from onward.supervisor.worker import Worker

# A phase may take so many times as long as it ever has, and at least the floor.
_MARGIN = 10
_FLOOR = 30.0
_FLOOR_IF_UNKNOWN = {Phase.STEP: 300.0, Phase.VALIDATION: 300.0, Phase.SAVE: 300.0}
_FLOOR_OF_SCRIPT = 1800.0  # The script's own code may do anything, and need not repeat itself.
_KNOWN_AFTER = 3  # steps, or batches of validation
_BUSY_FACTOR = 5  # A worker that computes may be merely slow; one that sleeps is likely stuck.
_RETRY_FACTOR = 4  # If the same step was killed before, perhaps it needs that long.
_LONGEST_TICK = 1.0  # Time in which the supervisor did not run either, as after Ctrl-Z, is no hang.
_STACKS_PATIENCE = 1.0  # A child that is no fork of the worker writes nothing.

_DEBUGGER = re.compile(r'File "[^"]*(/bdb\.py|/pdb\.py|/pydevd[^"]*|/pudb/[^"]*)"')
_COMPILER = re.compile(r'File "[^"]*/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py"')
# The innermost frame of a rank that only waits for the others. DDP does that in the backward pass.
_COLLECTIVE = re.compile(
    r'Current thread.*\n  File "[^"]*/'
    r"(torch/(distributed/|futures/|autograd/graph)|onward/tensors/distributed/)"
)

_PHASE_NAMES = {
    Phase.STARTUP: "during start-up",
    Phase.STEP: "in a step",
    Phase.VALIDATION: "in validation",
    Phase.SAVE: "in a save",
    Phase.SCRIPT: "between steps",
    Phase.DONE: "while exiting",
}


def learned_limit(phase: Phase, longest: float, is_known: bool, busy: bool, hangs: int) -> float:
    """Return how many seconds of silence a phase may take, when there is no `--hang-timeout`.

    `longest` is its longest silence that ended well. `is_known` says that the attempt is past its
    warm-up, `busy` that the workers use the CPU, and `hangs` how often this step has hung.
    """
    floor = _FLOOR_IF_UNKNOWN.get(phase, _FLOOR_OF_SCRIPT)
    if phase in _FLOOR_IF_UNKNOWN and is_known:
        floor = _FLOOR
    limit = max(floor * (_BUSY_FACTOR if busy else 1), _MARGIN * longest)
    return float(limit * _RETRY_FACTOR**hangs)


@dataclass(frozen=True)
class Hang:
    """A silence that has lasted too long, with the stacks of all workers."""

    worker: Worker  # the one most likely at fault
    cause: str
    stacks: str
    only_waits: bool  # for another rank, as far as can be told


class Watchdog:
    """Times the silence of a machine's workers, and decides when it is a hang.

    A sign of life is a new heartbeat or phase, or any output from a program that has not joined.
    Ranks wait for each other, so one rank's sign counts for all. The worker group calls `tick`
    several times a second, which sets `is_overdue` once the silence passes the limit. It then calls
    `examine`, which reads the stacks and either returns a `Hang` or, for a debugger or a compiler,
    excuses the silence and times it anew.

    `reset` begins an attempt. The longest silences and the steps that have hung are kept, as the
    limits are learnt from them.
    """

    def __init__(self) -> None:
        self._longest: dict[Phase, float] = defaultdict(float)
        self._hangs: Counter[int] = Counter()  # by step
        self.reset()

    def reset(self) -> None:
        """Begin to time a new attempt."""
        self._sign: object = None
        self._phases: set[Phase] = set()
        self._silence = 0.0
        self._excused = self.is_overdue = False
        self._ticked_at = time.monotonic()
        self._cpu: tuple[float, float] | None = None  # a silence, and the CPU time used by then

    def tick(self, workers: list[Worker], timeout: float | None, saving: bool) -> None:
        """Look for a sign of life, and set `is_overdue`.

        `timeout` is `--hang-timeout`. While the store is `saving`, waiting for it is no hang.
        """
        self.is_overdue = False
        now = time.monotonic()
        self._silence += min(now - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = now
        if (sign := _sign_of_life(workers)) != self._sign:
            if not self._excused:
                for phase in self._phases:
                    self._longest[phase] = max(self._longest[phase], self._silence)
            self._sign, self._phases = sign, {Phase(worker.status.phase) for worker in workers}
            self._silence, self._excused, self._cpu = 0.0, False, None
        elif saving and Phase.SAVE in self._phases:
            self._silence = 0.0
        else:
            self.is_overdue = self._silence > self._limit(workers, timeout)

    def _limit(self, workers: list[Worker], timeout: float | None) -> float:
        """Return the longest silence that any of the workers is allowed."""
        limit = max(self._limit_of(worker, timeout, busy=False) for worker in workers)
        if self._silence > limit / 2 and self._is_busy(workers):
            return max(self._limit_of(worker, timeout, busy=True) for worker in workers)
        return limit

    def _limit_of(self, worker: Worker, timeout: float | None, busy: bool) -> float:
        status, phase = worker.status, Phase(worker.status.phase)
        if timeout == math.inf or not (timeout or worker.will_join):
            return math.inf
        is_starting = phase == Phase.STARTUP and (worker.will_join or worker.may_fit)
        if timeout is not None and not is_starting:
            # A limit that suits a step may be less than Python needs to shut down.
            return max(timeout, _FLOOR) if phase == Phase.DONE else timeout
        # The first steps of an attempt warm up and compile, whatever earlier ones have shown.
        done = status.validated_here if phase == Phase.VALIDATION else status.steps_here
        hangs = self._hangs[status.step]
        return learned_limit(phase, self._longest[phase], done >= _KNOWN_AFTER, busy, hangs)

    def _is_busy(self, workers: list[Worker]) -> bool:
        """Tell whether the workers have used a tenth of a core since this was first asked.

        A wait for a GPU spins, and so does not count.
        """
        used = 0.0
        computing = [worker for worker in workers if not worker.status.awaits_device]
        for process in (process for worker in computing for process in worker.processes()):
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:4])
        self._cpu = self._cpu or (self._silence, used)
        return used - self._cpu[1] > 0.1 * (self._silence - self._cpu[0])

    def is_held(self, workers: list[Worker], seconds: float) -> bool:
        """Tell whether all have been silent for so long, and one is in state D or stopped.

        No signal reaches such a worker, so a stop does not wait for the hang limit.
        """
        held = (psutil.STATUS_DISK_SLEEP, psutil.STATUS_STOPPED)
        return self._silence > seconds and any(_status(worker) in held for worker in workers)

    def examine(self, workers: list[Worker]) -> Hang | None:
        """Dump overdue workers' stacks and name the one at fault. None if they are excused."""
        statuses = [_status(worker) for worker in workers]
        if {None, psutil.STATUS_TRACING_STOP} & set(statuses):  # just exited, or held by gdb
            return None
        stopped = [w for w, s in zip(workers, statuses, strict=True) if s == psutil.STATUS_STOPPED]
        waited = format_duration(self._silence)
        if stopped:
            waited += ", stopped by a signal"
        if not all(worker.pid for worker in workers):
            return Hang([*stopped, *workers][0], f"hang: no output for {waited}", "", not stopped)
        # Children go first: a stopped worker ends as it answers, and they with it.
        children = {worker: _child_stacks(worker) for worker in workers if stopped}
        stacks = {worker: _main_stacks(worker, worker in stopped) for worker in workers}
        is_excused = any(_DEBUGGER.search(s) or _COMPILER.search(s) for s in stacks.values())
        # One that has moved on meanwhile may have left a debugger a moment ago.
        if not stopped and (is_excused or _sign_of_life(workers) != self._sign):
            self._silence, self._excused = 0.0, True
            return None
        children = children or {worker: _child_stacks(worker) for worker in workers}
        not_waiting = [worker for worker in workers if not _COLLECTIVE.search(stacks[worker])]
        # A device may itself be waiting for that of a rank which is stuck in its own code.
        on_host = [worker for worker in not_waiting if not worker.status.awaits_device]
        culprit = [*stopped, *on_host, *not_waiting, *workers][0]
        self._hangs[culprit.status.step] += 1
        cause = f"hang {_PHASE_NAMES[Phase(culprit.status.phase)]}: no sign of life for {waited}"
        if culprit.status.awaits_device:
            cause += ", in a wait for the GPU"
        report = "".join(stacks[worker] + children[worker] for worker in workers)
        return Hang(culprit, cause, report, only_waits=not (stopped or on_host))


def _sign_of_life(workers: list[Worker]) -> object:
    """Return a value that changes as long as any worker is alive."""
    return [(w.status.heartbeat, w.status.phase) if w.pid else w.relay.heard_at for w in workers]


def _status(worker: Worker) -> str | None:
    with contextlib.suppress(psutil.Error, IndexError):
        return worker.processes()[0].status()
    return None


def _main_stacks(worker: Worker, is_stopped: bool) -> str:
    """Dump the stacks of a worker's main process.

    A stopped one has to be woken to answer. It then ends, or it would train on.
    """
    number = LAST_STACKS_SIGNAL if is_stopped else STACKS_SIGNAL
    return "".join(
        _dump_stacks(worker, p, f"rank {worker.rank}", number) for p in worker.processes()[:1]
    )


def _child_stacks(worker: Worker) -> str:
    """Dump the stacks of a worker's children, such as loader workers. Non-forks die of it."""
    return "".join(
        _dump_stacks(worker, p, "its child", STACKS_SIGNAL) for p in worker.processes()[1:]
    )


def _dump_stacks(worker: Worker, process: psutil.Process, role: str, number: int) -> str:
    worker.clear_stacks()
    with contextlib.suppress(ProcessLookupError):
        _signal_main_thread(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)  # A stopped process answers first thing.
    text, deadline = "", time.monotonic() + _STACKS_PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.02)
        text, before = worker.stacks(), text
        if text and text == before:
            break
    worker.clear_stacks()
    return f"Process {process.pid}, {role}:\n{text or 'no answer'}\n"


def _signal_main_thread(pid: int, number: int) -> None:
    """Signal the main thread itself, which could else run on while another takes the signal."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, int(number))
    else:
        os.kill(pid, number)
