"""A run with no supervisor: the script's own process holds the folder and the store."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from onward.config.layers import load_layers
from onward.config.settings import Settings
from onward.errors import FAILED, INTERRUPTED, STOPPED, OnwardError, announce
from onward.protocol.messages import STOP_SIGNALS, RankInfo, ResumePoint, RunInfo
from onward.protocol.status import WorkerStatus
from onward.protocol.status_writer import StatusWriter
from onward.protocol.store_api import NonZeroRankStore, Store
from onward.runs.folder import RunFolder
from onward.runs.journal import append_event
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import Command
from onward.store.snapshots import Poisoned, SnapshotStore
from onward.tensors.distributed.group import Group
from onward.worker.crash import explain
from onward.worker.engine import Engine

# What a script that has no supervisor can tell about how it was launched.


def this_launch() -> Launch:
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    # Not for `python -m tool`, such as a notebook's kernel, or for input that is piped in.
    is_script = file and not getattr(main, "__spec__", None) and file.endswith(".py")
    script = Path(os.path.abspath(file)) if file and is_script else None
    words = [str(script), *sys.argv[1:]] if script else []
    command = Command("script" if script else "interactive", words, os.getcwd())
    return Launch(command, script, load_layers(script).tree)


def torchrun_rank_info() -> RankInfo:
    """This process's place as torchrun, or a launcher like it, has set it; else it is alone."""
    variables = os.environ
    size = int(variables.get("WORLD_SIZE", 1))
    if size == 1 or "RANK" not in variables or "MASTER_ADDR" not in variables:
        return RankInfo()
    local_size = int(variables.get("LOCAL_WORLD_SIZE", 1))
    local_rank = int(variables.get("LOCAL_RANK", 0))
    return RankInfo(int(variables["RANK"]), size, local_rank, -(-size // local_size), "env://")


def warn_of_launch_settings(settings: Settings, rank_info: RankInfo) -> None:
    wants_more = (
        settings.nproc not in (None, rank_info.size) or settings.gpus or settings.nodes[1] > 1
    )
    if wants_more and rank_info.size == 1:
        announce("nproc, gpus and nodes take effect under `onward run`; this is one process")


# A run with no supervisor: the script's own process holds the folder and the store.


class Standalone:
    """Under torchrun, rank 0 holds the folder for all."""

    def __init__(self, launch: Launch, keywords: Mapping[str, Any], group: Group) -> None:
        self.status = WorkerStatus()
        self._engine: Engine | None = None
        self._pid = os.getpid()
        self._crashed = False
        self._handlers: dict[signal.Signals, Any] = {}
        self._timer: threading.Timer | None = None
        self.store: Store
        self._held: tuple[RunFolder, SnapshotStore, StatusWriter] | None = None
        opened: tuple[RunInfo, ResumePoint] | OnwardError | None = None
        try:
            opened = self._open(launch, keywords, group.size) if group.is_rank_zero else None
        except OnwardError as error:
            self._release("failed")
            opened = error
        opened = group.exchange(opened)[0]
        if not isinstance(opened, tuple):
            raise opened or OnwardError("Rank 0 has not opened the run.")
        self.run_info, self.plan = opened
        if not group.is_rank_zero:
            journal = RunPaths(self.run_info.dir).journal
            self.store = NonZeroRankStore(partial(append_event, journal))

    def _open(
        self, launch: Launch, keywords: Mapping[str, Any], ranks: int
    ) -> tuple[RunInfo, ResumePoint]:
        folder = RunFolder(launch.make_folder(keywords), launch, announce)
        self.store = store = SnapshotStore(folder)
        self._held = folder, store, StatusWriter(folder, self.status)
        folder.adopt(keywords, ranks, torch.get_num_threads())
        folder.journal.write("attempt", pid=self._pid)
        threads = folder.record.fixed["threads"]
        run_info = RunInfo(folder.paths.root, folder.settings, launch.config, threads)
        return run_info, ResumePoint(self.store.newest(), list(folder.journal.decisions))

    def attend(self, engine: Engine) -> None:
        """Do for this engine what a supervisor would, apart from restarting it."""
        self._engine = engine
        engine.loops.on_stretch.append(self._mind_signals)
        if seconds := self.run_info.settings.time_limit:
            self._timer = threading.Timer(seconds, setattr, (self.status, "stop", STOPPED))
            self._timer.daemon = True
            self._timer.start()
        engine.attempt.say(f"run folder {self.run_info.dir}")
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
        if number == signal.SIGINT and self.status.stop == INTERRUPTED:
            raise KeyboardInterrupt
        self.status.stop = STOP_SIGNALS[signal.Signals(number)]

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
                    self.store.flush()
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
            folder, store, status_writer = self._held
            store.close()
            status_writer.close()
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


def explain_errors(current: Callable[[], Standalone | None]) -> None:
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
