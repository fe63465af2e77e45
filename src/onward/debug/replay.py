"""Runs one step of a run again, in a copy of what it takes to get there, for `onward replay`."""

import contextlib
import os
import sys
from collections.abc import Sequence

from onward.config.layers import load_saved
from onward.debug.orders import ReplayOrders
from onward.debug.scratch_run import scratch_folder, scratch_run
from onward.errors import FAILED, FINISHED, OnwardError, UsageError, announce, printable_lines
from onward.format import Event, RunState
from onward.jobs.fork import check_forkable, decisions_in, first_events, write_fork
from onward.jobs.kinds import job_for
from onward.runs.journal import read_journal
from onward.runs.launch import Launch
from onward.runs.lines import Entry, row_at
from onward.runs.paths import RunPaths
from onward.runs.record import Parent, Record, read_record
from onward.runs.recovery import saved_config
from onward.runs.remote import with_urls
from onward.runs.secrets import check_variables, with_secrets
from onward.runs.stages import changes_in, config_at
from onward.store.copying import copy_state, redirect_paths
from onward.supervisor.output import Display
from onward.supervisor.supervisor import RunOver

# A failure is what the user has come to see, and the debugger may be open for any time.
_SETTINGS = {"max_restarts": 0, "hang_timeout": "off", "time_limit": "3650d"}


def decisions_for(events: Sequence[Entry], step: int) -> list[Entry]:
    """Return the journal's decisions that led up to a step.

    Of the step's own, only its splits stay. The others would skip what the user wants to see.
    """
    return [
        decision
        for decision in decisions_in(events)
        if decision["step"] < step
        or (decision["step"] == step and decision["event"] == Event.OUT_OF_MEMORY)
    ]


def raised_at(events: Sequence[Entry], step: int) -> bool:
    """Return whether the run's last failure was an exception of the script's at this step."""
    failure = next((entry for entry in reversed(events) if entry["event"] == Event.FAILURE), {})
    return failure.get("step") == step and "Traceback (most" in str(failure.get("report"))


def replay(run: RunPaths, step: int, debug: bool, display: Display) -> int:
    """Replay a step, and return the exit code. The run's folder is only read, and not locked.

    The copy is a fork that changes nothing, and ends after that step.
    """
    record, events = read_record(run.record), list(read_journal(run.journal))
    check_forkable(run, record, str(run.root), "replay")
    _check_step(run, record, step)
    if not os.access(record.command.cwd, os.X_OK):
        raise UsageError(
            f"The run was launched from {record.command.cwd}, which cannot be entered. "
            "Replay it where its script and data are."
        )
    command = with_secrets(record.command)
    script = job_for(command).script_of(command)
    tree = config_at(load_saved(saved_config(run), script=script).tree, events, step)[0]
    check_variables(tree)
    raised = record.state == RunState.FAILED and raised_at(events, step)
    orders = ReplayOrders(step, debug_step=debug and not raised, debug_exception=debug)
    with scratch_folder() as scratch, contextlib.chdir(record.command.cwd):
        copy = RunPaths(scratch / run.root.name)
        try:
            start = copy_state(run, copy, step)
            redirect_paths(copy, run.root, copy.root)
            parent = Parent(str(run.root), record.created, start.step if start else 0)
            changes = [change for change in changes_in(events) if change["step"] <= step]
            history = [*first_events(events, parent, {}), *decisions_for(events, step), *changes]
            write_fork(copy, record, parent, start, history)
        except OSError as error:
            raise OnwardError(
                f"Cannot copy {run.root} to {copy.root}: {error.strerror or error}. "
                "If room is short there, set TMPDIR to another folder."
            ) from None
        source = f"the checkpoint of step {start.step}" if start else "the beginning"
        announce(f"replaying step {step} from {source}, in a copy of {with_urls(run.root)}")
        launch = Launch(command, script, tree).with_flags({**_SETTINGS, "dir": copy.root})
        return _conclude(scratch_run(launch, orders, display), run, copy, step, raised)


def _check_step(run: RunPaths, record: Record, step: int) -> None:
    last = record.step - 1 if record.state == RunState.FINISHED else record.step
    # The record of a run that is live, or died without notice, is behind.
    if step > last and record.state != RunState.RUNNING:
        expected = f"expected a step from 0 to {last}" if last >= 0 else "it has made no step"
        raise UsageError(
            f"--step is {step}, but {run.root} {record.state} at step {record.step}; {expected}."
        )


def _conclude(over: RunOver, run: RunPaths, copy: RunPaths, step: int, raised: bool) -> int:
    if failure := over.failure:
        if failure.report:
            print(printable_lines(failure.report), file=sys.stderr)
        announce(f"the replay has failed at step {failure.step}: {failure.cause}")
        return over.exit_code
    if over.exit_code != FINISHED:
        return over.exit_code
    ending = next((e for e in read_journal(copy.journal) if e["event"] == Event.REPLAYED), None)
    if not ending:
        announce(f"the script has ended before step {step}")
        return FAILED
    if ending["done"]:
        values = compare_rows(row_at(copy.metrics, step), row_at(run.metrics, step))
        remark = ", and has not failed this time" if raised else ""
        announce(f"step {step} is done{remark}")
        for line in values:
            announce(f"  {line}")
    return int(ending["exit_code"])


def compare_rows(replayed: Entry, original: Entry) -> Sequence[str]:
    """Return a line for each value that the step has logged, beside the run's own."""

    def shown(value: object) -> str:
        return "non-finite" if value is None else repr(value)

    def remark(name: str) -> str:
        if name not in original:
            return ""
        is_same = original[name] == replayed[name]
        return ", as in the run" if is_same else f", but {shown(original[name])} in the run"

    return [f"{name} {shown(replayed[name])}{remark(name)}" for name in replayed if name != "step"]
