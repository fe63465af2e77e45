"""A worker's side of its connection to the supervisor. It does not import torch."""

import contextlib
import faulthandler
import functools
import io
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from onward.config.tree import Config
from onward.errors import FAILED, INTERRUPTED, flush_output
from onward.format import RunState
from onward.loop.errors import Diverged
from onward.loop.signal_handlers import install
from onward.protocol.messages import (
    LAST_STACKS_SIGNAL,
    STACKS_SIGNAL,
    VARIABLE,
    WARNING_SIGNALS,
    RunEnded,
    exit_code_after,
    stop_signals_with,
)
from onward.protocol.status import Phase, WorkerStatus
from onward.worker.crash import explain
from onward.worker.lingering import limit_wait_at_exit
from onward.worker.trials import Outcome, Trial, outcome_of

if TYPE_CHECKING:
    from onward.loop.core import Core


class SupervisorConnection:
    """The socket, the status page and the stack file that the supervisor launched this with.

    In a warm restart the socket is first the template's, and in each fork that attempt's own.
    """

    def __init__(self, connection: int, status: int, stacks: int) -> None:
        for descriptor in (connection, status, stacks):
            os.set_inheritable(descriptor, False)
        self.connection = Connection(connection)
        self.status = WorkerStatus.open(status)
        self.booted = False  # whether `boot` runs the script, and so sees how it ends
        self.config: Config | None = None  # what `boot` gave to the script's function
        self.is_fork = False  # whether a template has forked this attempt
        self.core: Core | None = None
        self.trials: list[Trial] = []  # that the run lies in
        self.is_later_run = False  # whether the script has made another before it
        self._pid = os.getpid()
        for stream in (sys.stdout, sys.stderr):  # Whole lines, so that ranks do not mix theirs.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(write_through=False, line_buffering=True)
        faulthandler.enable(stacks)
        faulthandler.register(STACKS_SIGNAL, stacks)
        faulthandler.register(LAST_STACKS_SIGNAL, stacks, chain=True)

    @property
    def is_this_process(self) -> bool:
        """Whether this is the worker itself, and no process that the script has forked."""
        return os.getpid() == self._pid

    def note_fork(self) -> None:
        """Make this process the worker, in place of the template that it was forked from."""
        self._pid, self.is_fork = os.getpid(), True

    def ask(self, message: object) -> Any:
        self.connection.send(message)
        answer = self.connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def handle_stop_signals(self) -> dict[int, Any]:
        """Turn the stop signals into a request to stop, and return their earlier handlers."""

        def ask_to_stop(number: int, frame: object) -> None:
            if self.is_this_process:
                self.status.stop = self.status.stop or exit_code_after(number)

        return {n: install(n, ask_to_stop) for n in stop_signals_with(WARNING_SIGNALS)}

    def run(self, script: Callable[[], object]) -> None:
        """Call the script, then make the last save or report why not."""
        try:
            try:
                script()
            except SystemExit as exit:
                self.finish(exit)
                raise
            self.finish(None)
        except SystemExit:
            raise
        except BaseException as error:
            if not self.is_this_process:
                raise
            self.crash(error)

    def finish(self, exit: SystemExit | None) -> None:
        """Make the last save, unless the script has exited with an error code."""
        core = self.core
        if core and self.is_this_process:
            if not (exit and exit.code) and self._leave_if_cut_short(core, exit):
                return
            if not (exit and exit.code) or core.snapshots.stopped_with:
                _finish_run(core, exit)
            core.end_if_signalled()
            ended_by = core.attempt.ended_by
            if ended_by and not isinstance(ended_by, SystemExit):
                self.crash(ended_by)
            core.close()
            core.attempt.group.close()
            if isinstance(ended_by, SystemExit) and isinstance(ended_by.code, int):
                limit_wait_at_exit(core.attempt.settings.grace, ended_by.code)
            if ended_by:  # even if the script has caught the exit
                raise ended_by

    def _leave_if_cut_short(self, core: "Core", exit: SystemExit | None) -> bool:
        """Close the last of several runs if an exception has ended it, but not the script."""
        if core.snapshots.stopped_with:
            return False
        core.abandon_loop()
        is_cut_short = self.is_later_run and core.interrupted and not exit
        if not is_cut_short and outcome_of(self.trials) not in (Outcome.PRUNED, Outcome.FAILED):
            return False
        self.connection.send(RunEnded(self.leave_run()))
        self.status.alive(Phase.DONE)
        core.attempt.group.close()
        return True

    def leave_run(self) -> str:
        """Close the run, as the script goes on without it, and return its `RunState`.

        Only a run that has diverged may be left after an error of Onward's. Any other ends here.
        """
        from onward.loop.ending import leave_run  # Only now, as it imports torch.

        core, outcome = self.core, outcome_of(self.trials)
        assert core
        core.end_if_signalled()
        if not isinstance(core.attempt.ended_by, Diverged):
            core.attempt.refuse_if_over()
        is_whole = leave_run(core, outcome in (Outcome.PRUNED, Outcome.FAILED))
        core.close()
        self.core, self.status.in_loop = None, False
        return RunState.FINISHED if is_whole or outcome == Outcome.PRUNED else RunState.FAILED

    def finish_at_exit(self) -> None:
        """Make the last save for a script that `run` did not call, whose exit code is unknown."""
        try:
            if self.core and self.is_this_process and not self._leave_if_cut_short(self.core, None):
                _finish_run(self.core, None)
                if not self.core.snapshots.stopped_with:
                    self.core.attempt.refuse_if_over()
        except Exception as error:
            self.crash(error)

    def end_now(self, error: BaseException) -> NoReturn:
        """End a script that has caught a stop, a restart or a failure."""
        if not isinstance(error, SystemExit):
            self.crash(error)
        flush_output()
        os._exit(error.code if isinstance(error.code, int) else FAILED)

    def crash(self, error: BaseException) -> NoReturn:
        """Tell the supervisor, and exit at once: exit handlers would remove what attempts share."""
        core = self.core
        if core and isinstance(core.attempt.ended_by, Exception):
            error = core.attempt.ended_by  # The script may have raised another in its place.
        if core and core.probe:
            core.probe.on_crash(error)
        resuming = bool(core and core.attempt.is_resuming)
        crash = explain(error, bool(core and core.tracked.frozen), resuming)
        with contextlib.suppress(OSError, ValueError):
            if core:
                core.snapshots.settle()
            if core and (crash.exit_code or not core.attempt.settings.max_restarts):
                core.snapshots.publish_reserve()
            if core and crash.exit_code:
                core.skips.report()
        flush_output()
        with contextlib.suppress(OSError):
            if core and not core.attempt.ended_by and outcome_of(self.trials) == Outcome.COMPLETE:
                self.connection.send(RunEnded(RunState.FINISHED))
            if not isinstance(error, KeyboardInterrupt):
                self.connection.send(crash)
        code = INTERRUPTED if isinstance(error, KeyboardInterrupt) else crash.exit_code or FAILED
        # A script that has not joined shares nothing, and its exit handlers may have work to do.
        (os._exit if core or self.is_later_run else sys.exit)(code)


def _finish_run(core: "Core", exit: SystemExit | None) -> None:
    from onward.loop.ending import finish_run  # Only now, as it imports torch.

    finish_run(core, exit)


@functools.cache
def supervisor_connection() -> SupervisorConnection | None:
    """Return the connection that this process was launched with. Its children get none."""
    descriptors = os.environ.pop(VARIABLE, None)
    try:
        return SupervisorConnection(*map(int, descriptors.split(","))) if descriptors else None
    except OSError:  # A program in between has closed the descriptors.
        return None
