"""Launches a script with a probe in its worker, in a folder that is thrown away afterwards."""

import contextlib
import os
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from onward.debug.orders import ProbeOrders, render_orders
from onward.errors import FINISHED, OnwardError
from onward.format import RunState
from onward.jobs.kinds import job_for
from onward.protocol.messages import PROBE_VARIABLE
from onward.runs.launch import Launch
from onward.supervisor.group import WorkerGroup
from onward.supervisor.open_run import OpenRun
from onward.supervisor.output import Display, ProgressReport
from onward.supervisor.supervisor import RunOver, Supervisor

_KEPT_WRITES, _KEPT_LINES = 200, 30
_INEXACT = re.compile(rb"^onward: (.*\bnot (?:be )?exact\b.*)\n", re.MULTILINE)
# Nothing goes on from a scratch run's folder, so checkpoints there would only cost time and room.
_SETTINGS = {"save_every": "1000000000steps", "keep": 1}


class QuietDisplay:
    """Holds the output back, in case the launch fails, and passes the progress on."""

    def __init__(self, on_status: Callable[[ProgressReport], None]) -> None:
        self._on_status = on_status
        self._output: deque[bytes] = deque(maxlen=_KEPT_WRITES)
        self.warnings: list[str] = []  # Onward's own, that a resume will not be exact

    def write(self, descriptor: int, data: bytes) -> None:
        self._output.append(data)
        self.warnings += [line.decode(errors="replace") for line in _INEXACT.findall(data)]

    def wait(self, timeout: float) -> bool:
        return True

    def show(self, status: ProgressReport | None) -> None:
        if status:
            self._on_status(status)

    def last_output(self) -> str:
        """Return the last lines that the launch has printed."""
        lines = b"".join(self._output).decode(errors="replace").splitlines()
        return "\n".join(lines[-_KEPT_LINES:])


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder, and remove it afterwards."""
    try:
        scratch = tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True)
    except OSError as error:
        raise OnwardError(
            f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
    with scratch as folder:
        yield Path(folder)


def scratch_run(launch: Launch, orders: ProbeOrders, display: Display) -> RunOver:
    """Supervise a launch in the folder that it names, and return how it has ended.

    Unlike `supervise`, it prints nothing about that.
    """
    # Through the environment, the orders reach the worker of any kind of job.
    variables = {PROBE_VARIABLE: render_orders(orders)}
    with _environment(variables), contextlib.closing(WorkerGroup(display)) as worker_group:
        open_run = OpenRun(
            launch.with_flags(_SETTINGS), worker_group.workers[0].status, say=lambda text: None
        )
        try:
            job_for(launch.command).run(launch.command, Supervisor(worker_group, open_run))
        except RunOver as over:
            return over
        finally:
            open_run.close(RunState.STOPPED)
    return RunOver(FINISHED)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
