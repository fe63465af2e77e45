"""The workers of one machine, and watching one attempt of theirs to its end."""

import os
import queue
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from onward.config.settings import Settings
from onward.errors import INTERRUPTED, STOPPED
from onward.protocol.board import Phase
from onward.protocol.messages import STOP_SIGNALS, Hello, Inquiry, Join
from onward.supervisor.display import Display, Status
from onward.supervisor.guardian import Guardian
from onward.supervisor.home import Home
from onward.supervisor.relay import Relay
from onward.supervisor.roster import Roster, gpu_environment, process_count
from onward.supervisor.signals import Signals
from onward.supervisor.task import Program
from onward.supervisor.watchdog import Hang, Watchdog
from onward.supervisor.worker import Began, Events, Exit, Worker

_TICK = 0.1
# Outside its loops a script has nothing unsaved. After a stop, it gets this long to end by itself.
_LAST_WORDS = 1.0
# How long to look for the rank that failed first, when one has only lost its connection.
_SECONDHAND_WAIT = 2.0


@dataclass(frozen=True)
class Ending:
    """The worker that ended an attempt: by an exit code or a hang, or None if we stopped it."""

    worker: Worker
    how: int | Hang | None


class WrongCrew(Exception):
    """The script's own settings ask for other processes than those that were launched."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings


class Crew:
    def __init__(self, display: Display) -> None:
        self._display = display
        self._events: Events = queue.SimpleQueue()
        self._began_at = time.monotonic()
        self._stop_code: int | None = None
        self._stopped_at = 0.0
        self._told_of_cold = False
        self._watchdog = Watchdog()
        self._roster = Roster(1, 1)
        self._gpus: dict[str, str] = {}
        self._done: dict[Worker, int] = {}  # those that have ended well, while others go on
        self.signals = Signals(wake=lambda: self._events.put(None))
        self._guardian = Guardian()
        self.workers: list[Worker] = []
        self._resize(1)

    def _resize(self, size: int) -> None:
        while len(self.workers) > size:
            (worker := self.workers.pop()).close()
            worker.relay.close()
        while len(self.workers) < size:
            relay = Relay(self._display)
            self.workers.append(Worker(len(self.workers), self._events, relay, self._guardian))

    def say(self, text: str) -> None:
        self.print(f"onward: {text}")

    def print(self, text: str) -> None:
        """Show text on standard error, after all that the workers have written, and log it."""
        for worker in self.workers:
            worker.relay.settle()
        data = f"{text}\n".encode(errors="replace")
        self.workers[0].relay.record(data)
        self._display.write(2, data)

    def start(
        self, home: Home, program: Program, roster: Roster, gpus: dict[str, str], cold: bool
    ) -> None:
        is_same = (roster.local_size, gpus) == (len(self.workers), self._gpus)
        warm = is_same and not cold and all(worker.is_warm for worker in self.workers)
        if not warm:
            self.end_programs()
            self._resize(roster.local_size)
        self._roster, self._gpus = roster, gpus
        self._done.clear()
        self._watchdog.reset()
        home.begin_attempt(warm)
        for local_rank, worker in enumerate(self.workers):
            worker.rank = roster.first_rank + local_rank
        self._open_logs(home)
        for local_rank, worker in enumerate(self.workers):
            if warm:
                worker.open_attempt(home.keeper)
                continue
            variables = home.environment() | gpus | roster.environment(local_rank)
            if roster.local_size > 1 and not program.uses_onward:  # as under torchrun
                variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
            worker.launch(program, variables)

    def _open_logs(self, home: Home) -> None:
        for worker in self.workers:
            worker.relay.log_to(home.folder.paths.log(home.folder.journal.attempts, worker.rank))

    def watch(self, home: Home, accepted: frozenset[int], on_began: Callable[[], None]) -> Ending:
        """Serve the workers until the attempt is over. Nothing of it is left running then."""
        try:
            while True:
                if event := self._next_event(_TICK):
                    worker, message = event
                    if isinstance(message, Exit):
                        if ending := self._on_exit(worker, message.code, home, accepted):
                            return ending
                    elif isinstance(message, Began):
                        on_began()
                    else:
                        self._answer(worker, message, home)
                if ending := self._tick(home):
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
        self, worker: Worker, code: int, home: Home, accepted: frozenset[int]
    ) -> Ending | None:
        """None if the attempt goes on without this worker."""
        if len(self.workers) == 1:
            return Ending(worker, code)
        worker.end_attempt()
        if code in (STOPPED, INTERRUPTED) and not self.stop_code(home):
            self._stop(home, code, f"rank {worker.rank}")
        is_whole = code in accepted and (worker.board.phase == Phase.DONE or not worker.pid)
        if is_whole or (self._stop_code and (code == self._stop_code or not worker.pid)):
            self._done[worker] = code
            first = self.workers[0]
            return (
                Ending(first, self._done[first]) if len(self._done) == len(self.workers) else None
            )
        return self._first_to_fail(Ending(worker, code))

    def _first_to_fail(self, ending: Ending) -> Ending:
        """A rank that dies takes the others' connections along, and they may be heard of sooner."""
        candidate, deadline = ending, time.monotonic() + _SECONDHAND_WAIT
        while (crash := candidate.worker.crash) and crash.secondhand:
            if (left := deadline - time.monotonic()) <= 0:
                return ending
            if (event := self._next_event(left)) and isinstance(event[1], Exit):
                event[0].end_attempt()
                candidate = Ending(event[0], event[1].code)
        return candidate

    def _answer(self, worker: Worker, message: object, home: Home) -> None:
        if isinstance(message, Hello):
            settings = home.settings_with(message.keywords)
            wanted = process_count(settings), gpu_environment(settings)
            if wanted != (len(self.workers), self._gpus):
                raise WrongCrew(settings)
            welcome = home.welcome(message, self._roster.size)
            self._open_logs(home)
            if message.cold and not self._told_of_cold:
                self._told_of_cold = True
                self.say(f"restarts will be cold, and so slower: {message.cold}")
            worker.can_fork = not message.cold
            worker.answer_hello(welcome)
            worker.open_attempt(home.keeper)
        elif isinstance(message, Inquiry):
            worker.answer_hello(home.preview())
        elif isinstance(message, Join):
            team = self._roster.team(self.workers.index(worker))
            worker.answer_join(replace(home.plan(), team=team))

    def _tick(self, home: Home) -> Ending | None:
        if self.signals.suspend:
            self._display.show(None)
            self._signal_all(signal.SIGSTOP)
            self.signals.sleep_until_continued()
            self._signal_all(signal.SIGCONT)
        if self.stop_code(home) and self._is_past_waiting(home):
            return Ending(self.workers[0], None)
        running = [worker for worker in self.workers if worker not in self._done]
        if hang := self._watchdog.tick(
            running, home.folder.settings.hang_timeout, home.keeper.busy
        ):
            return Ending(hang.worker, hang)
        if self.workers[0].began:
            board, metrics = self.workers[0].board, home.folder.metrics.latest
            status = Status(board.step, board.last_step or None, board.epoch, metrics)
            if line := self._display.show(status):
                self.workers[0].relay.record(f"{line}\n".encode(errors="replace"))
        return None

    def stop_code(self, home: Home) -> int | None:
        """The exit code, once anything has asked for a stop. The first call passes the word on."""
        if self._stop_code:
            return self._stop_code
        limit = home.folder.settings.time_limit
        if self.signals.stop:
            self._stop(home, self.signals.exit_code or STOPPED, self.signals.stop.name)
        elif code := max(worker.board.stop for worker in self.workers):
            self._stop(home, code, "onward stop" if home.pulse.stop_requested else "a signal")
        elif limit and time.monotonic() - self._began_at >= limit:
            self._stop(home, STOPPED, "the time limit")
        return self._stop_code

    def _stop(self, home: Home, code: int, reason: str) -> None:
        self._stop_code, self._stopped_at = code, time.monotonic()
        for worker in self.workers:
            worker.board.stop = code
            if not worker.pid:
                asked = self.signals.stop
                worker.signal(asked if asked in STOP_SIGNALS else signal.SIGTERM)
        home.keeper.hurry()  # in case a SIGKILL follows before the next safe point
        advice = "; a second Ctrl-C ends it at once" * (code == INTERRUPTED)
        self.say(f"stopping for {'Ctrl-C' if code == INTERRUPTED else reason}{advice}")

    def _is_past_waiting(self, home: Home) -> bool:
        waited = time.monotonic() - self._stopped_at
        if self.signals.interrupts > 1:
            return True
        if any(w.board.in_loop or w.board.phase == Phase.SAVE for w in self.workers):
            return False
        has_joined = all(worker.pid or worker.can_fork for worker in self.workers)
        return waited > (_LAST_WORDS if has_joined else home.folder.settings.grace)

    def _signal_all(self, number: int) -> None:
        for worker in self.workers:
            worker.signal(number)

    def _drop_events(self) -> None:
        while not self._events.empty():
            self._events.get()

    def end_programs(self) -> None:
        for worker in self.workers:
            worker.end_program()
        self._drop_events()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
            worker.relay.close()
        self._guardian.close()
        self.signals.close()
