"""A launch with a probe in its worker, in a folder that is thrown away afterwards."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from onward.errors import FINISHED, OnwardError
from onward.jobs.kinds import job_for
from onward.protocol.probing import VARIABLE, Orders, render_orders
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.supervisor.crew import Crew
from onward.supervisor.display import Display
from onward.supervisor.home import Home
from onward.supervisor.supervisor import RunOver, Supervisor

# Nothing goes on from a rehearsal's folder, so checkpoints there would only cost time and room.
_SETTINGS = {"save_every": "1000000000steps", "keep": 1}


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        scratch = tempfile.TemporaryDirectory(prefix="onward-", ignore_cleanup_errors=True)
    except OSError as error:
        raise OnwardError(
            f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
    with scratch as folder:
        yield Path(folder)


def rehearse(
    launch: Launch,
    orders: Orders,
    display: Display,
    prepare: Callable[[RunFolder], None] = lambda folder: None,
    environment: Mapping[str, str] | None = None,
) -> RunOver:
    """As `supervise`, but how it has ended is for the caller to tell. `launch` names the folder."""
    # Through the environment, the orders reach the worker of any kind of job.
    variables = {**(environment or {}), VARIABLE: render_orders(orders)}
    with _environment(variables), contextlib.closing(Crew(display)) as crew:
        home = Home(launch.with_flags(_SETTINGS), crew.workers[0].board, say=lambda text: None)
        try:
            prepare(home.folder)
            job_for(launch.command).run(launch.command, Supervisor(crew, home))
        except RunOver as over:
            return over
        finally:
            home.close("stopped")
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
