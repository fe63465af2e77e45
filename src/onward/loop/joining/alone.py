"""A run with no supervisor: the script's own process holds the folder and the keeper."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, cast

import torch

from onward.errors import FAILED, INTERRUPTED, STOPPED, OnwardError, announce
from onward.frameworks.distributed.group import Group
from onward.loop.engine import Engine
from onward.loop.joining.crash import explain
from onward.loop.joining.follower import Follower
from onward.protocol.board import Board
from onward.protocol.messages import STOP_SIGNALS, Plan, Welcome
from onward.protocol.pulse import Pulse
from onward.runs.folder import RunFolder
from onward.runs.journal import append_event
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.store.keeper import Keeper, Poisoned


class Alone:
    """Under torchrun, rank 0 holds the folder for all."""

    def __init__(self, launch: Launch, keywords: Mapping[str, Any], group: Group) -> None:
        self.board = Board()
        self._engine: Engine | None = None
        self._pid = os.getpid()
        self._crashed = False
        self._handlers: dict[signal.Signals, Any] = {}
        self._timer: threading.Timer | None = None
        self._held: tuple[RunFolder, Pulse] | None = None
        opened: tuple[Welcome, Plan] | OnwardError | None = None
        try:
            opened = self._open(launch, keywords, group.size) if group.leads else None
        except OnwardError as error:
            self._release("failed")
            opened = error
        opened = group.exchange(opened)[0]
        if not isinstance(opened, tuple):
            raise opened or OnwardError("Rank 0 has not opened the run.")
        self.welcome, self.plan = opened
        if not group.leads:
            journal = RunPaths(self.welcome.dir).journal
            self.keeper = cast(Keeper, Follower(partial(append_event, journal)))

    def _open(
        self, launch: Launch, keywords: Mapping[str, Any], ranks: int
    ) -> tuple[Welcome, Plan]:
        folder = RunFolder(launch.make_folder(keywords), launch, announce)
        self.keeper = Keeper(folder)
        self._held = folder, Pulse(folder, self.board)
        folder.adopt(keywords, ranks, torch.get_num_threads())
        folder.journal.write("attempt", pid=self._pid)
        threads = folder.record.fixed["threads"]
        welcome = Welcome(folder.paths.root, folder.settings, launch.config, threads)
        return welcome, Plan(self.keeper.newest(), list(folder.journal.lessons))

    def attend(self, engine: Engine) -> None:
        """Do for this engine what a supervisor would, apart from restarting it."""
        self._engine = engine
        engine.loops.on_stretch.append(self._mind_signals)
        if seconds := self.welcome.settings.time_limit:
            self._timer = threading.Timer(seconds, setattr, (self.board, "stop", STOPPED))
            self._timer.daemon = True
            self._timer.start()
        engine.attempt.say(f"run folder {self.welcome.dir}")
        atexit.register(self._at_exit)

    def _mind_signals(self) -> None:
        """Only during a loop: elsewhere no safe point would come, and Ctrl-C has to work."""
        in_loop = bool(self._engine and self._engine.clock.in_loop)
        if threading.current_thread() is not threading.main_thread():
            return
        if in_loop and not self._handlers:
            self._handlers = {n: signal.signal(n, self._ask_to_stop) for n in STOP_SIGNALS}
        elif not in_loop:
            while self._handlers:
                number, handler = self._handlers.popitem()
                signal.signal(number, handler or signal.SIG_DFL)

    def _ask_to_stop(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.board.stop == INTERRUPTED:
            raise KeyboardInterrupt
        self.board.stop = STOP_SIGNALS[signal.Signals(number)]

    def report(self, error: BaseException) -> str:
        """The script is ending with this error."""
        self._crashed = True
        engine = self._engine
        training = bool(engine and engine.tracked.frozen)
        return explain(error, training, bool(engine and engine.attempt.catching_up_to)).report

    def close(self) -> None:
        """Make the last save and free the folder. Raises if that save fails."""
        atexit.unregister(self._at_exit)
        engine, self._engine = self._engine, None
        state = "failed"
        try:
            if engine and self._crashed:
                with contextlib.suppress(Poisoned):
                    self.keeper.drain()
            elif engine:
                engine.finish(also_torn=False)
                is_whole = not engine.loops.torn
                state = (
                    "stopped" if engine.saver.stopped_with else "finished" if is_whole else state
                )
        finally:
            if engine:
                engine.close()
            self._mind_signals()
            self._release(state)

    def _release(self, state: str) -> None:
        if self._timer:
            self._timer.cancel()
        if self._held:
            folder, pulse = self._held
            self.keeper.close()
            pulse.close()
            folder.close(state)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            self.close()
        except OnwardError as error:
            if not self._crashed:
                announce(str(error))
                _exit_now(FAILED)


def explain_errors(current: Callable[[], Alone | None]) -> None:
    """Let an uncaught error read as it would under the supervisor, and end with the same code."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        alone = current()
        report = alone.report(error) if alone else explain(error, False, False).report
        if not isinstance(error, OnwardError) and earlier is not sys.__excepthook__:
            earlier(kind, error, trace)
        else:
            print(report, file=sys.stderr)
        if isinstance(error, OnwardError) and not hasattr(sys, "ps1") and not sys.flags.inspect:
            raise SystemExit(error.exit_code)

    sys.excepthook = hook


def _exit_now(code: int) -> None:
    """An exit handler has no other way to set the exit code."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
