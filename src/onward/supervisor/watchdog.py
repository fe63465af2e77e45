"""Notices a worker that has stopped showing signs of life."""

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

# Asks a process of a worker's for the stacks of its threads.

_PATIENCE = 1.0  # A child that is no fork of the worker writes nothing.


def main_stacks(worker: Worker, is_stopped: bool) -> str:
    """A stopped worker has to be woken to answer. It then ends, or it would train on."""
    number = LAST_STACKS_SIGNAL if is_stopped else STACKS_SIGNAL
    return "".join(_ask(worker, p, f"rank {worker.rank}", number) for p in worker.processes()[:1])


def childrens_stacks(worker: Worker) -> str:
    """Those of loader workers, mostly. The signal ends any child that is not a fork."""
    return "".join(_ask(worker, p, "its child", STACKS_SIGNAL) for p in worker.processes()[1:])


def _ask(worker: Worker, process: psutil.Process, role: str, number: int) -> str:
    worker.clear_stacks()
    with contextlib.suppress(ProcessLookupError):
        _signal_main_thread(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)  # A stopped process answers first thing.
    text, deadline = "", time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.02)
        text, before = worker.stacks(), text
        if text and text == before:
            break
    worker.clear_stacks()
    return f"Process {process.pid}, {role}:\n{text or 'no answer'}\n"


def _signal_main_thread(pid: int, number: int) -> None:
    """Of a stopped process, any thread might take the signal while the main one runs on."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, int(number))
    else:
        os.kill(pid, number)


# Notices a worker that has stopped showing signs of life.

# A phase may take so many times as long as it ever has, and at least the floor.
_MARGIN = 10
_FLOOR = 30.0
_FLOOR_IF_UNKNOWN = {Phase.STEP: 300.0, Phase.VALIDATION: 300.0, Phase.SAVE: 300.0}
_FLOOR_OF_SCRIPT = 1800.0  # The script's own code may do anything, and need not repeat itself.
_KNOWN_AFTER = 3  # steps, or batches of validation
_BUSY_FACTOR = 5  # A worker that computes may be merely slow; one that sleeps is likely stuck.
_RETRY_FACTOR = 4  # If the same step was killed before, perhaps it needs that long.
_LONGEST_TICK = 1.0  # Time in which the supervisor did not run either, as after Ctrl-Z, is no hang.

_DEBUGGER = re.compile(r'File "[^"]*(/bdb\.py|/pdb\.py|/pydevd[^"]*|/pudb/[^"]*)"')
_COMPILER = re.compile(r'File "[^"]*/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py"')
# The innermost frame of a rank that only waits for the others. DDP does that in the backward pass.
_COLLECTIVE = re.compile(
    r'Current thread.*\n  File "[^"]*/(torch/(distributed/|futures/|autograd/graph)|ordered_sum)'
)

_WORDS = {
    Phase.STARTUP: "during start-up",
    Phase.STEP: "in a step",
    Phase.VALIDATION: "in validation",
    Phase.SAVE: "in a save",
    Phase.SCRIPT: "between steps",
    Phase.DONE: "while exiting",
}


def learned_limit(phase: Phase, longest: float, is_known: bool, busy: bool, hangs: int) -> float:
    """`longest` is the longest silence that ended well; `hangs`, how often this step has hung."""
    floor = _FLOOR_IF_UNKNOWN.get(phase, _FLOOR_OF_SCRIPT)
    if phase in _FLOOR_IF_UNKNOWN and is_known:
        floor = _FLOOR
    limit = max(floor * (_BUSY_FACTOR if busy else 1), _MARGIN * longest)
    return float(limit * _RETRY_FACTOR**hangs)


@dataclass(frozen=True)
class Hang:
    worker: Worker  # the one most likely at fault
    cause: str
    stacks: str
    only_waits: bool  # for another rank, as far as can be told


class Watchdog:
    """Watches the workers as one: ranks wait for each other, so any sign of life counts for all.

    What it learns lasts from attempt to attempt.
    """

    def __init__(self) -> None:
        self._longest: dict[Phase, float] = defaultdict(float)
        self._hangs: Counter[int] = Counter()  # by step
        self.reset()

    def reset(self) -> None:
        self._sign: object = None
        self._phases: set[Phase] = set()
        self._silence = 0.0
        self._excused = self.is_overdue = False
        self._ticked_at = time.monotonic()
        self._cpu: tuple[float, float] | None = None  # a silence, and the CPU time used by then

    def tick(self, workers: list[Worker], timeout: float | None, saving: bool) -> None:
        """Sets `is_overdue`. `timeout` is `--hang-timeout`; `saving`, whether the disk is busy."""
        self.is_overdue = False
        now = time.monotonic()
        self._silence += min(now - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = now
        if (sign := _sign_of_life(workers)) != self._sign:
            for phase in () if self._excused else self._phases:
                self._longest[phase] = max(self._longest[phase], self._silence)
            self._sign, self._phases = sign, {Phase(worker.status.phase) for worker in workers}
            self._silence, self._excused, self._cpu = 0.0, False, None
        elif saving and Phase.SAVE in self._phases:
            self._silence = 0.0
        else:
            self.is_overdue = self._silence > self._limit(workers, timeout)

    def _limit(self, workers: list[Worker], timeout: float | None) -> float:
        limit = max(self._limit_of(worker, timeout, busy=False) for worker in workers)
        if self._silence > limit / 2 and self._is_busy(workers):
            return max(self._limit_of(worker, timeout, busy=True) for worker in workers)
        return limit

    def _limit_of(self, worker: Worker, timeout: float | None, busy: bool) -> float:
        status, phase = worker.status, Phase(worker.status.phase)
        if timeout == math.inf or not (timeout or worker.will_join):
            return math.inf
        if timeout is not None and not (phase == Phase.STARTUP and worker.will_join):
            # A limit that suits a step may be less than Python needs to shut down.
            return max(timeout, _FLOOR) if phase == Phase.DONE else timeout
        # The first turns of an attempt warm up and compile, whatever earlier ones have shown.
        turns = status.validated_here if phase == Phase.VALIDATION else status.steps_here
        hangs = self._hangs[status.step]
        return learned_limit(phase, self._longest[phase], turns >= _KNOWN_AFTER, busy, hangs)

    def _is_busy(self, workers: list[Worker]) -> bool:
        """Whether the workers have used a fair share of a core since this was first asked."""
        used = 0.0
        for process in (process for worker in workers for process in worker.processes()):
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:4])
        self._cpu = self._cpu or (self._silence, used)
        return used - self._cpu[1] > 0.1 * (self._silence - self._cpu[0])

    def examine(self, workers: list[Worker]) -> Hang | None:
        """For workers that are overdue. None if they have a good reason."""
        statuses = [_status(worker) for worker in workers]
        if {None, psutil.STATUS_TRACING_STOP} & set(statuses):  # just exited, or held by gdb
            return None
        stopped = [w for w, s in zip(workers, statuses, strict=True) if s == psutil.STATUS_STOPPED]
        waited = format_duration(self._silence) + ", stopped by a signal" * bool(stopped)
        if not all(worker.pid for worker in workers):
            return Hang([*stopped, *workers][0], f"hang: no output for {waited}", "", not stopped)
        # Children go first: a stopped worker ends as it answers, and they with it.
        children = {worker: childrens_stacks(worker) for worker in workers if stopped}
        stacks = {worker: main_stacks(worker, worker in stopped) for worker in workers}
        is_excused = any(_DEBUGGER.search(s) or _COMPILER.search(s) for s in stacks.values())
        # One that has moved on meanwhile may have left a debugger a moment ago.
        if not stopped and (is_excused or _sign_of_life(workers) != self._sign):
            self._silence, self._excused = 0.0, True
            return None
        children = children or {worker: childrens_stacks(worker) for worker in workers}
        not_waiting = [worker for worker in workers if not _COLLECTIVE.search(stacks[worker])]
        culprit = [*stopped, *not_waiting, *workers][0]
        self._hangs[culprit.status.step] += 1
        cause = f"hang {_WORDS[Phase(culprit.status.phase)]}: no sign of life for {waited}"
        report = "".join(stacks[worker] + children[worker] for worker in workers)
        return Hang(culprit, cause, report, only_waits=not (stopped or not_waiting))


def _sign_of_life(workers: list[Worker]) -> object:
    """A program that has not joined can show life only by its output."""
    return [(w.status.heartbeat, w.status.phase) if w.pid else w.relay.heard_at for w in workers]


def _status(worker: Worker) -> str | None:
    with contextlib.suppress(psutil.Error, IndexError):
        return worker.processes()[0].status()
    return None
