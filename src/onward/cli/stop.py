"""Defines `onward stop`, which asks a run to save and stop."""

import shlex
import time
from pathlib import Path

import click

from onward.cli.looking import complete_run, json_option, locate, root_option
from onward.errors import FAILED, OnwardError, UsageError, announce, printable
from onward.format import RunState
from onward.report.listing import listed
from onward.report.terminal import print_json, print_lines
from onward.runs.remote import is_url
from onward.runs.status import DAMAGED, DEAD, RunStatus, read_status

_POLL = 0.1  # seconds


@click.command()
@click.argument("run", shell_complete=complete_run)
@click.option("--wait/--no-wait", default=True, help="Wait until it has saved, as by default.")
@root_option
@json_option
def command(run: str, wait: bool, root: Path | None, as_json: bool) -> int:
    """Ask a run to save and stop, on whichever host it is.

    RUN is a path, a number, a prefix, a name or `latest`.
    """
    if is_url(run):
        raise UsageError("A run cannot be stopped through its mirror. Do that on its machine.")
    folder, name = locate(run, root)
    first = status = read_status(folder)
    # Also if it seems dead: a launch that is merely silent will see it, and a new one drops it.
    if first.state in (RunState.RUNNING, DEAD, DAMAGED):
        _ask(status)
    if wait and first.state == RunState.RUNNING:
        announce(f"asked {printable(name)} to stop; waiting for its next safe point")
        while status.state == RunState.RUNNING and status.record.launches == first.record.launches:
            time.sleep(_POLL)
            status = read_status(folder)
    was_running = first.state == RunState.RUNNING
    if as_json:
        print_json({**vars(listed(status, name)), "was_running": was_running})
    else:
        print_lines([printable(_outcome(first, status, name))])
    return FAILED if was_running and status.state in (RunState.FAILED, DEAD, DAMAGED) else 0


def _ask(status: RunStatus) -> None:
    try:
        status.paths.stop_request.touch()
    except OSError as error:
        record = status.record
        raise OnwardError(
            f"Cannot create {status.paths.stop_request}: {error.strerror}. "
            f"A signal does the same: on {record.host}, run kill -TERM {record.pid}"
        ) from None


def _outcome(first: RunStatus, last: RunStatus, name: str) -> str:
    step, word = last.record.saved_step, shlex.quote(name)
    if first.state == DAMAGED:
        return f"{name} has been asked to stop, in case it runs. {first.trouble}"
    if first.state != RunState.RUNNING:
        return f"{name} is not running: its state is {first.state}"
    if last.record.launches > first.record.launches:
        return f"{name} has ended, and has been launched again since"
    if last.state == RunState.RUNNING:
        return f"{name} has been asked to stop"
    if last.state == RunState.STOPPED:
        saved = "" if step is None else f" and saved at step {step}"
        return f"{name} has stopped{saved}; go on with: onward resume {word}"
    if last.state == RunState.FINISHED:
        return f"{name} has finished"
    return f"{name} did not stop in good order: its state is {last.state}. See: onward show {word}"
