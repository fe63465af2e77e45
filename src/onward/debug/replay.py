"""Runs one step of a run again, in a copy of what it takes to get there, for `onward replay`."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from onward.config.layers import load_saved
from onward.debug.files import own_entries
from onward.debug.orders import ReplayOrders
from onward.debug.scratch_run import scratch_folder, scratch_run
from onward.errors import FAILED, FINISHED, OnwardError, UsageError, announce, printable_lines
from onward.format import Event, Fixed, JobKind, RunState
from onward.jobs.kinds import job_for
from onward.runs.folder import RunFolder
from onward.runs.journal import DECISIONS, read_journal
from onward.runs.launch import Launch
from onward.runs.lines import Entry, read_entries
from onward.runs.paths import RunPaths, step_of
from onward.runs.record import Record, read_record
from onward.runs.recovery import saved_config
from onward.runs.secrets import check_variables, with_secrets
from onward.store.checkpoints import Checkpoints, Damaged, verify
from onward.supervisor.output import Display
from onward.supervisor.supervisor import RunOver

# A failure is what the user has come to see, and the debugger may be open for any time.
_SETTINGS = {"max_restarts": 0, "hang_timeout": "off", "time_limit": "3650d"}


def decisions_for(events: Sequence[Entry], step: int) -> list[Entry]:
    """Return the journal's decisions that led up to a step.

    Of the step's own, only its splits stay. The others would skip what the user wants to see.
    """
    decisions: list[Entry] = []
    dropped_from = None
    for entry in events:
        # A failed run drops its decisions for the next launch. Until then they are still in force.
        if entry["event"] == Event.LAUNCH and dropped_from is not None:
            decisions = [decision for decision in decisions if decision["step"] < dropped_from]
            dropped_from = None
        elif not isinstance(entry.get("step"), int):
            continue
        elif entry["event"] == Event.DECISIONS_DROPPED:
            dropped_from = entry["step"]
        elif entry["event"] in DECISIONS:
            decisions.append(entry)
    return [
        decision
        for decision in decisions
        if decision["step"] < step
        or (decision["step"] == step and decision["event"] == Event.OUT_OF_MEMORY)
    ]


def raised_at(events: Sequence[Entry], step: int) -> bool:
    """Return whether the run's last failure was an exception of the script's at this step."""
    failure = next((entry for entry in reversed(events) if entry["event"] == Event.FAILURE), {})
    return failure.get("step") == step and "Traceback (most" in str(failure.get("report"))


def changes_after(events: Sequence[Entry], start: int) -> list[str]:
    """Describe the settings that the run had otherwise for some steps from `start` on."""
    return [
        f"{entry.get('key')} changed from {entry.get('old')} to {entry.get('new')} at step {step}"
        for entry in events
        if entry["event"] == Event.CHANGED and isinstance(step := entry.get("step"), int)
        if step > start
    ]


def replay(run: RunPaths, step: int, debug: bool, display: Display) -> int:
    """Replay a step, and return the exit code. The run's folder is only read, and not locked."""
    record, events = read_record(run.record), list(read_journal(run.journal))
    _check_step(run, record, step)
    if not os.access(record.command.cwd, os.X_OK):
        raise UsageError(
            f"The run was launched from {record.command.cwd}, which cannot be entered. "
            "Replay it where its script and data are."
        )
    command = with_secrets(record.command)
    script = job_for(command).script_of(command)
    tree = load_saved(saved_config(run), script=script).tree
    check_variables(tree)
    raised = record.state == RunState.FAILED and raised_at(events, step)
    orders = ReplayOrders(step, debug_step=debug and not raised, debug_exception=debug)
    hash_seed = record.fixed.get(Fixed.HASH_SEED)

    def prepare(folder: RunFolder) -> None:
        folder.accept()
        folder.update(fixed=record.fixed, keywords=record.keywords)
        # With its `weights` event the copy uses its own starting weights, and not their source.
        began = [entry for entry in events if entry["event"] == Event.WEIGHTS]
        for entry in (*began[-1:], *decisions_for(events, step)):
            folder.journal.write(**entry)

    with scratch_folder() as scratch, contextlib.chdir(record.command.cwd):
        copy = RunPaths(scratch / run.root.name)
        start = _copy_run(run, copy, step)
        source = "the beginning" if start is None else f"the checkpoint of step {start}"
        announce(f"replaying step {step} from {source}, in a copy of {run.root}")
        for change in changes_after(events, start or 0):
            announce(f"{change}; the replay has the newer one, and may differ from the run")
        launch = Launch(command, script, tree).with_flags({**_SETTINGS, "dir": copy.root})
        environment = {"PYTHONHASHSEED": str(hash_seed)} if hash_seed else {}
        over = scratch_run(launch, orders, display, prepare, environment)
        return _conclude(over, run, copy, step, raised)


def _check_step(run: RunPaths, record: Record, step: int) -> None:
    # Such a program could not be stopped after a step, and would overwrite its own results.
    if not record.fixed or record.command.kind in (JobKind.SPLITS, JobKind.CYCLE):
        raise UsageError(
            f"{run.root} has no steps of Onward's loop to replay. That takes one script which "
            "calls onward.start. `onward logs` shows what this run has printed."
        )
    last = record.step - 1 if record.state == RunState.FINISHED else record.step
    # The record of a run that is live, or died without notice, is behind.
    if step > last and record.state != RunState.RUNNING:
        expected = f"expected a step from 0 to {last}" if last >= 0 else "it has made no step"
        raise UsageError(
            f"--step is {step}, but {run.root} {record.state} at step {record.step}; {expected}."
        )


def _copy_run(run: RunPaths, copy: RunPaths, step: int) -> int | None:
    """Copy the script's own files, which it may read, and one checkpoint; return its step.

    The ends of the finished loops come along, for the code between them.
    Links would be cheaper, but the script could write through them.
    """
    try:
        copy.checkpoints.mkdir(parents=True)
        folders = [run.source, run.shard, run.loops, *Checkpoints(run.checkpoints).named()]
        for path in [*own_entries(run), *folders]:
            _copy(path, copy.root / path.relative_to(run.root))
        for path in Checkpoints(run.checkpoints).by_step():
            saved_at = step_of(path.name) or 0
            if saved_at <= step and _copy_checkpoint(path, copy.checkpoints / path.name):
                return saved_at
    except OSError as error:
        raise OnwardError(
            f"Cannot copy {run.root} to {copy.root}: {error.strerror or error}. "
            "If room is short there, set TMPDIR to another folder."
        ) from None
    return None


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, but no socket or pipe, nor what a live run has just removed."""
    try:
        if source.is_symlink() and source.is_dir():
            target.symlink_to(source.readlink() if _stays_inside(source) else source.resolve())
        elif source.is_dir():
            target.mkdir()
            for path in list(source.iterdir()):
                _copy(path, target / path.name)
        elif source.is_file():
            shutil.copyfile(source, target)
    except FileNotFoundError:
        pass


def _stays_inside(link: Path) -> bool:
    return not link.readlink().is_absolute() and ".." not in link.readlink().parts


def _copy_checkpoint(source: Path, target: Path) -> bool:
    _copy(source.resolve(), target)
    try:
        verify(target)
    except Damaged as damage:
        if source.exists():
            announce(f"checkpoint {source.name} is damaged: {damage}; trying the one before")
        shutil.rmtree(target, ignore_errors=True)
        return False
    return True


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
        values = compare_rows(_row(copy.metrics, step), _row(run.metrics, step))
        remark = ", and has not failed this time" if raised else ""
        announce(f"step {step} is done{remark}")
        for line in values:
            announce(f"  {line}")
    return int(ending["exit_code"])


def _row(metrics: Path, step: int) -> Entry:
    rows = (row for row in read_entries(metrics) if isinstance(row.get("step"), int))
    row = next((row for row in rows if row["step"] >= step), {})
    return row if row.get("step") == step else {}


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
