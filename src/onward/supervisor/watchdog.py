"""Notices a worker that has stopped showing signs of life."""

import contextlib
import math
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import psutil

from onward.config.units import format_duration
from onward.protocol.board import Phase
from onward.supervisor.stacks import ask_for_stacks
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

_DEBUGGER = re.compile(r'File "[^"]*(/bdb\.py|/pdb\.py|/pydevd[^"]*|/pudb/[^"]*)"')
_COMPILER = re.compile(r'File "[^"]*/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py"')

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
    cause: str
    stacks: str


class Watchdog:
    """Watches one worker. What it learns lasts from attempt to attempt."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._longest: dict[Phase, float] = defaultdict(float)
        self._hangs: Counter[int] = Counter()  # by step
        self.reset()

    def reset(self) -> None:
        self._sign: object = None
        self._phase = Phase.STARTUP
        self._silence = 0.0
        self._excused = False
        self._ticked_at = time.monotonic()
        self._cpu: tuple[float, float] | None = None  # a silence, and the CPU time used by then

    def tick(self, timeout: float | None, saving: bool) -> Hang | None:
        """`timeout` is `--hang-timeout`. With `saving`, the worker may be waiting for the disk."""
        worker, now = self._worker, time.monotonic()
        self._silence += min(now - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = now
        # A program that has not joined can show life only by its output.
        sign = (worker.board.beat, worker.board.phase) if worker.pid else worker.relay.heard_at
        if sign != self._sign:
            if not self._excused:
                self._longest[self._phase] = max(self._longest[self._phase], self._silence)
            self._sign, self._phase = sign, Phase(worker.board.phase)
            self._silence, self._excused, self._cpu = 0.0, False, None
        elif saving and self._phase == Phase.SAVE:
            self._silence = 0.0
        elif self._silence > self._limit(timeout):
            return self._examine()
        return None

    def _limit(self, timeout: float | None) -> float:
        worker, phase = self._worker, self._phase
        is_starting = phase == Phase.STARTUP and worker.will_join
        if timeout == math.inf or not (timeout or worker.will_join):
            return math.inf
        if timeout is not None and not is_starting:
            return timeout
        # The first turns of an attempt warm up and compile, whatever earlier ones have shown.
        turns = (
            worker.board.validated_here if phase == Phase.VALIDATION else worker.board.steps_here
        )
        facts = (phase, self._longest[phase], turns >= _KNOWN_AFTER)
        hangs = self._hangs[worker.board.step]
        limit = learned_limit(*facts, busy=False, hangs=hangs)
        if self._silence > limit / 2 and self._is_busy():
            return learned_limit(*facts, busy=True, hangs=hangs)
        return limit

    def _is_busy(self) -> bool:
        """Whether the worker has used a fair share of a core since this was first asked."""
        used = 0.0
        for process in self._worker.processes():
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:4])
        self._cpu = self._cpu or (self._silence, used)
        return used - self._cpu[1] > 0.1 * (self._silence - self._cpu[0])

    def _examine(self) -> Hang | None:
        worker, waited = self._worker, format_duration(self._silence)
        processes = worker.processes()
        status = None
        with contextlib.suppress(psutil.Error, IndexError):
            status = processes[0].status()
        if status in (None, psutil.STATUS_TRACING_STOP):  # It has just exited, or gdb holds it.
            return None
        stopped = ", stopped by a signal" * (status == psutil.STATUS_STOPPED)
        if not worker.pid:
            return Hang(f"hang: no output for {waited}{stopped}", "")
        stacks = ask_for_stacks(worker, processes[0], "the worker")
        if not stopped and (_DEBUGGER.search(stacks) or _COMPILER.search(stacks)):
            self._silence, self._excused = 0.0, True
            return None
        stacks += "".join(ask_for_stacks(worker, child, "its child") for child in processes[1:])
        self._hangs[worker.board.step] += 1
        return Hang(f"hang {_WORDS[self._phase]}: no sign of life for {waited}{stopped}", stacks)
