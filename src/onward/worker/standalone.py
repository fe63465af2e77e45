"""A run with no supervisor: the script's own process holds the folder and the store."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch

from onward.config.layers import load_layers
from onward.config.settings import Settings
from onward.errors import (
    FAILED,
    FINISHED,
    STOPPED,
    OnwardError,
    UsageError,
    announce,
    describe,
    flush_output,
)
from onward.format import Event, Fixed, JobKind, RunState
from onward.loop.core import Core
from onward.loop.ending import finish_run, leave_run
from onward.loop.errors import Diverged
from onward.notify.notifier import Notifier
from onward.protocol.messages import RankInfo, ResumePoint, RunInfo
from onward.protocol.self_check import SelfCheck
from onward.protocol.status import WorkerStatus
from onward.protocol.status_writer import StatusWriter
from onward.protocol.store_api import NonZeroRankStore, Store
from onward.runs.folder import RunFolder
from onward.runs.handle import FolderHandle
from onward.runs.journal import append_event
from onward.runs.launch import Launch
from onward.runs.paths import SCRATCH_VARIABLE
from onward.runs.record import Command
from onward.runs.sweep import Place, Sweep
from onward.store.snapshots import Poisoned, SnapshotStore
from onward.tensors.distributed.group import Group
from onward.worker.crash import explain
from onward.worker.trials import Outcome, Trial, outcome_of

_CHECK_EVERY = 0.1  # seconds


def this_launch() -> Launch:
    """Describe how this process was launched, as far as it can tell."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    # Not for `python -m tool`, such as a notebook's kernel, or for input that is piped in.
    is_script = file and not getattr(main, "__spec__", None) and file.endswith(".py")
    script = Path(os.path.abspath(file)) if file and is_script else None
    words = [str(script), *sys.argv[1:]] if script else []
    command = Command(JobKind.SCRIPT if script else JobKind.INTERACTIVE, words, os.getcwd())
    return Launch(command, script, load_layers(script).tree)


def torchrun_rank_info() -> RankInfo:
    """Read this process's rank as torchrun, or a launcher like it, has set it."""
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


class _CheckThread:
    """Runs `SelfCheck` beside the training, for the steps that follow a killed launch's save."""

    def __init__(self, check: SelfCheck, status: WorkerStatus, step: int, ranks: int) -> None:
        self._check, self._status, self._step, self._ranks = check, status, step, ranks
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="onward-check", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        while not self._ended.wait(_CHECK_EVERY):
            self._look()

    def _look(self) -> None:
        verdict = None
        if self._status.began and not self._check.is_following:
            verdict = self._check.begin(self._step, self._ranks)
        if verdict := verdict or self._check.poll():
            announce(verdict.line)

    def close(self, state: str) -> None:
        self._ended.set()
        self._thread.join()
        self._look()
        if verdict := self._check.end():
            announce(verdict.line)
        self._check.close(is_stopped=state == RunState.STOPPED)


class Standalone:
    """Does what a supervisor would, apart from restarting: holds the folder and the store.

    Under torchrun, rank 0 holds them for all.
    """

    _runs = 0  # that this process has started

    def __init__(
        self, launch: Launch, keywords: Mapping[str, Any], group: Group, sweep: Sweep, place: Place
    ) -> None:
        Standalone._runs += 1
        self._sweep, self._place = sweep, place
        self.trials: list[Trial] = []  # that the run lies in
        self.is_script = launch.command.kind == JobKind.SCRIPT and not sys.flags.inspect
        self.status = WorkerStatus()
        self._core: Core | None = None
        self._pid = os.getpid()
        self._crashed = False
        self._error: BaseException | None = None  # that ends the run
        self._notifier: Notifier | None = None
        self._timer: threading.Timer | None = None
        self._check: _CheckThread | None = None
        self.store: Store
        self._held: tuple[RunFolder, SnapshotStore, StatusWriter] | None = None
        opened: tuple[RunInfo, ResumePoint] | OnwardError | None = None
        try:
            opened = self._open(launch, keywords, group.size) if group.is_rank_zero else None
        except OnwardError as error:
            self._error = error
            self._release(RunState.FAILED)
            opened = error
        opened = group.exchange(opened, "onward.start")[0]
        if not isinstance(opened, tuple):
            raise opened or OnwardError("Rank 0 has not opened the run.")
        self.run_info, self.resume_point = opened
        self.handle = self._held[0].handle if self._held else FolderHandle(self.run_info.dir)
        self.status.knows_dir = group.size > 1  # The other ranks cannot say whether they do.
        if not group.is_rank_zero:
            self.store = NonZeroRankStore(partial(append_event, self.handle.pinned.journal))

    def _open(
        self, launch: Launch, keywords: Mapping[str, Any], ranks: int
    ) -> tuple[RunInfo, ResumePoint]:
        if url := Settings.of(launch.given(keywords)).mirror:
            raise UsageError(
                f"The mirror {url} is kept by Onward's supervisor. Launch the script with "
                "`onward run`, or take `mirror` out of its settings."
            )
        folder = RunFolder(self._sweep.folder_for(self._place, launch, keywords), launch, announce)
        self.store = store = SnapshotStore(folder)
        self._held = folder, store, StatusWriter(folder, store, self.status, supervised=False)
        folder.enter_stage(folder.record.saved_step or 0)
        if folder.stage:
            raise UsageError(
                f"{folder.paths.root} is a fork whose config changes at step {folder.stage.end}, "
                "which takes Onward's supervisor. Go on with `onward resume`."
            )
        store.try_saving()
        self._sweep.enter(self._place, folder, keywords)
        folder.adopt(keywords, ranks, torch.get_num_threads())
        if SCRATCH_VARIABLE not in os.environ:  # Or a supervisor further up does the telling.
            self._notifier = Notifier(launch, announce)
            self._notifier.follow(folder)
        folder.journal.write(Event.ATTEMPT, pid=self._pid)
        threads, first_format = folder.record.fixed[Fixed.THREADS], folder.record.first_format
        run_info = RunInfo(folder.paths.root, folder.settings, launch.config, threads, first_format)
        saved, decisions = store.newest(), list(folder.journal.decisions)
        check = SelfCheck(folder, self.status, len(decisions))
        self._check = _CheckThread(check, self.status, saved.step if saved else 0, ranks)
        return run_info, ResumePoint(saved.by_name() if saved and ranks > 1 else saved, decisions)

    def attend(self, core: Core) -> None:
        """Keep the time limit for this core, and make its last save when the script ends."""
        self._core = core
        if seconds := self.run_info.settings.time_limit:
            self._timer = threading.Timer(seconds, setattr, (self.status, "stop", STOPPED))
            self._timer.daemon = True
            self._timer.start()
        core.attempt.say(f"run folder {self.run_info.dir}")
        atexit.register(self._at_exit)

    def report(self, error: BaseException) -> str:
        """Note that the script is ending with this error, and return the text to show."""
        self._crashed, self._error = True, error
        core = self._core
        training = bool(core and core.tracked.frozen)
        return explain(error, training, bool(core and core.attempt.is_resuming)).report

    def close(self) -> None:
        """Make the last save and free the folder. Raises if that save fails."""
        atexit.unregister(self._at_exit)
        core, self._core = self._core, None
        state = RunState.FAILED
        try:
            outcome = outcome_of(self.trials)
            if core and outcome in (Outcome.PRUNED, Outcome.FAILED):
                leave_run(core, is_cut_short=True)
                with contextlib.suppress(Poisoned):
                    self.store.flush()
                if core.snapshots.stopped_with:
                    state = RunState.STOPPED
                elif outcome == Outcome.PRUNED:
                    state = RunState.FINISHED
            elif core and (outcome or not self._crashed):
                finish_run(core)
                if not core.attempt.host and isinstance(core.attempt.ended_by, Poisoned):
                    raise core.attempt.ended_by  # There is no exit code to tell of it.
                if isinstance(core.attempt.ended_by, SystemExit):
                    state = RunState.STOPPED
                elif not (core.interrupted or core.attempt.ended_by):
                    state = RunState.FINISHED
            if core and state != RunState.FINISHED:
                core.snapshots.publish_reserve()
                with contextlib.suppress(Poisoned):
                    self.store.flush()
        except OnwardError as error:
            self._error = self._error or error
            raise
        finally:
            if core:
                self._error = self._error or core.attempt.ended_by
                core.close()
                core.attempt.group.close()
            self._release(state)

    def _release(self, state: str) -> None:
        if self._timer:
            self._timer.cancel()
        if self._held:
            folder, store, status_writer = self._held
            status_writer.close()
            store.close()
            if self._check:
                self._check.close(state)
            folder.close(state)
            self._notify(state, folder.record.step)

    def _notify(self, state: str, step: int) -> None:
        error, self._error = self._error, None  # Its frames hold the script's objects.
        if not self._notifier:
            return
        if state == RunState.FAILED:
            code = _exit_code(error) or FAILED
            self._notifier.end(code, describe(error) if error else "the script has left its loop")
        else:
            code = _exit_code(error) if isinstance(error, SystemExit) else STOPPED
            self._notifier.end(
                FINISHED if state == RunState.FINISHED else code, f"{state} at step {step}"
            )

    def _exit_now(self, code: int) -> NoReturn:
        if self._notifier:
            self._notifier.linger()
        _exit_now(code)

    def end_now(self, error: BaseException) -> NoReturn:
        """End a script that has caught a stop, a restart or a failure."""
        if not isinstance(error, SystemExit):
            print(self.report(error), file=sys.stderr)
        try:
            self.close()
        except OnwardError as failure:
            announce(str(failure))
            error = failure
        self._exit_now(_exit_code(error))

    def _at_exit(self) -> None:
        """Close the run, and see to it that the exit code is 0 only if it has finished."""
        core = self._core
        if os.getpid() != self._pid or not core:
            return
        try:
            self.close()
        except OnwardError as error:
            if not self._crashed:
                announce(str(error))
                self._exit_now(FAILED)
        if self._crashed or not self.is_script:
            return
        if (ended_by := core.attempt.ended_by) and not isinstance(ended_by, SystemExit):
            print(explain(ended_by, True, False).report, file=sys.stderr)
        # A search ends some of its trials by an exception, and the last may be one of those.
        is_one_of_several = Standalone._runs > 1 or outcome_of(self.trials)
        is_survived = is_one_of_several and (not ended_by or isinstance(ended_by, Diverged))
        if (ended_by or core.interrupted) and not is_survived:
            _exit_later(_exit_code(ended_by))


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


def _exit_code(error: BaseException | None) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return error.exit_code if isinstance(error, OnwardError) else FAILED


def _exit_later(code: int) -> None:
    """Set the exit code from an exit handler, and let Python first clean up as it always does."""
    libc = ctypes.CDLL(None)
    if register := getattr(libc, "__cxa_atexit", None):  # C's own handlers come last.
        register(libc._exit, ctypes.c_void_p(code), None)
    else:
        _exit_now(code)


def _exit_now(code: int) -> NoReturn:
    """Exit at once, as an exit handler has no other way to set the exit code."""
    flush_output()
    os._exit(code)
