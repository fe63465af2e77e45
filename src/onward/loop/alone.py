"""A run with no supervisor: the script's own process holds the folder and the keeper."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from onward.config.layers import load_layers
from onward.errors import FAILED, INTERRUPTED, STOPPED, OnwardError, announce
from onward.loop.crash import explain
from onward.loop.engine import Engine
from onward.protocol.board import Board
from onward.protocol.messages import STOP_SIGNALS, Plan, Welcome
from onward.protocol.pulse import Pulse
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.store.keeper import Keeper


class Alone:
    def __init__(self, keywords: Mapping[str, Any]) -> None:
        launch = _this_launch()
        self._folder = RunFolder(launch.make_folder(keywords), launch, announce)
        self.keeper = Keeper(self._folder)
        self.board = Board()
        self._pulse = Pulse(self._folder, self.board)
        self._engine: Engine | None = None
        self._pid = os.getpid()
        self._crashed = False
        self._handlers: dict[signal.Signals, Any] = {}
        self._timer: threading.Timer | None = None
        try:
            self._folder.adopt(keywords, threads=torch.get_num_threads())
            self._folder.journal.write("attempt", pid=self._pid)
            self.plan = Plan(self.keeper.newest(), list(self._folder.journal.lessons))
        except BaseException:
            self._release("failed")
            raise
        settings, threads = self._folder.settings, self._folder.record.fixed["threads"]
        self.welcome = Welcome(self._folder.paths.root, settings, launch.config, threads)

    def attend(self, engine: Engine) -> None:
        """Do for this engine what a supervisor would, apart from restarting it."""
        self._engine = engine
        engine.loops.on_stretch.append(self._mind_signals)
        if seconds := self._folder.settings.time_limit:
            self._timer = threading.Timer(seconds, setattr, (self.board, "stop", STOPPED))
            self._timer.daemon = True
            self._timer.start()
        announce(f"run folder {self._folder.paths.root}")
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
        self.keeper.close()
        self._pulse.close()
        self._folder.close(state)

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


def _this_launch() -> Launch:
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    # Not for `python -m tool`, such as a notebook's kernel, or for input that is piped in.
    is_script = file and not getattr(main, "__spec__", None) and file.endswith(".py")
    script = Path(os.path.abspath(file)) if file and is_script else None
    words = [str(script), *sys.argv[1:]] if script else []
    command = Command("script" if script else "interactive", words, os.getcwd())
    return Launch(command, script, load_layers(script).tree)
