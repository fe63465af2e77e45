"""Carries out a launch in a Slurm job: finds its machines and folder, watches, and requeues."""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from onward.config.settings import Settings
from onward.errors import FINISHED, STOPPED, UsageError, announce
from onward.format import JobKind
from onward.jobs.kinds import job_for
from onward.protocol.target import calls_start
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.secrets import References, with_secrets
from onward.slurm.commands import (
    EXIT_FILE_VARIABLE,
    Allocation,
    JobStatus,
    SlurmError,
    become_srun,
    job_status,
    node_address,
    read_allocation,
    stop_step,
)
from onward.slurm.notes import LaunchNote, LaunchNotes, environment_hashes, identity
from onward.slurm.requeue import StopFacts, requeue_if_due
from onward.slurm.watch import ReceivedSignals, SlurmWatcher, StopCause, recording_signals
from onward.store.free_memory import kernel_kills
from onward.supervisor.cluster.authentication import SecretUnreadable
from onward.supervisor.output import Display
from onward.supervisor.supervisor import Supervisor, supervise

# These take turns with programs of their own, all on one machine.
_SINGLE_KINDS = (JobKind.CYCLE, JobKind.SPLITS)
# How long the other machines stay after a stop. Some clusters kill a whole step as soon as one of
# its tasks exits with an error, and machine 0 has yet to requeue the job.
_LINGER = 10.0


def supervise_in_slurm(launch: Launch, display: Display, typed_in: str) -> int:
    """Carry out a launch, within a Slurm job or not. `typed_in` is the command line's folder."""
    if not (allocation := read_allocation(os.environ)):
        return supervise(launch, display, _job_of(launch))
    if count := machines_to_reach(allocation, launch):
        become_srun(count, os.path.abspath(typed_in), sys.argv[1:])
    machines = machine_settings(allocation, launch)
    launch = launch.with_flags(machines)
    exit_file, kills_before = os.environ.pop(EXIT_FILE_VARIABLE, None), kernel_kills()
    with recording_signals() as signals:
        if machines.get("node_rank"):
            return _run_on_another_machine(allocation, launch, display, signals)
        code = _run_on_machine_zero(allocation, launch, display, signals)
        if exit_file:
            # Never created: the batch script's machine may be another, and then srun's code holds.
            with contextlib.suppress(OSError), open(exit_file, "r+") as file:
                file.write(f"{code}\n")
        elif code == FINISHED and allocation.step and kernel_kills() > kills_before:
            announce(
                "the run has finished, but the kernel has killed a process for memory, for which "
                "srun may exit with 1. The script of `onward submit` exits as the run does."
            )
        return code


def _run_on_another_machine(
    allocation: Allocation, launch: Launch, display: Display, signals: ReceivedSignals
) -> int:
    try:
        code = supervise(launch, display, _job_of(launch))
    except SecretUnreadable:
        # Machine 0 would wait for this one until the job's end. It believes Slurm, though.
        with contextlib.suppress(SlurmError):
            if allocation.step:
                stop_step(allocation.job, allocation.step.number)
        raise
    if code == STOPPED and signal.SIGTERM not in signals.take():
        signals.take(_LINGER)
    return code


def _job_of(launch: Launch) -> Callable[[Supervisor], None]:
    return partial(job_for(launch.command).run, launch.command)


def _run_on_machine_zero(
    allocation: Allocation, launch: Launch, display: Display, signals: ReceivedSignals
) -> int:
    """Supervise the run in the folder of its last turn, and requeue the job if it is stopped."""
    status = _first_status(allocation)
    task = allocation.step.task if allocation.step else 0
    references = References(os.environ)
    references.learn(launch.command, launch.tree)
    command = identity(references.in_words(sys.argv[1:]), os.getcwd(), task)
    options = references.in_command(launch.command).options
    note = LaunchNote(command, environment_hashes(os.environ), allocation.turn, options)
    notes = LaunchNotes(allocation, note, status.began)
    if notes.own.is_finished and "node_rank" not in launch.given({}):
        announce(f"finished before job {allocation.job} was requeued: {notes.own.folder}")
        return FINISHED
    # As in the first turn, or flags such as --resume-prefix would set the run back each time.
    if notes.own.options != options:
        first = with_secrets(replace(launch.command, options=notes.own.options), references.used)
        launch = replace(launch, command=first)
    launch = _in_its_folder(launch, notes, allocation)
    watcher = SlurmWatcher(allocation.job, status, notes)
    early_signals, first_step = signals.take(), None

    def watched(supervisor: Supervisor) -> None:
        nonlocal first_step
        first_step = supervisor.folder.record.saved_step
        for number in early_signals:  # These came before the supervisor was there to act on them.
            signal.raise_signal(number)
        with watcher.watching(supervisor):
            _job_of(launch)(supervisor)

    code = supervise(launch, display, watched)
    notes.update(is_finished=code == FINISHED)
    if code == STOPPED and (supervisor := watcher.supervisor):
        open_run = supervisor.open_run
        cause = StopCause.DEVICE if supervisor.has_faulty_device else watcher.cause
        is_still = not open_run.has_moved_on and _has_stood_still(open_run.folder, first_step)
        in_vain = cause if is_still else None
        notes.update(
            idle_turns=notes.own.idle_turns + 1 if in_vain == StopCause.TIME_LIMIT else 0,
            faulty_turns=notes.own.faulty_turns + 1 if in_vain == StopCause.DEVICE else 0,
        )
        stop = StopFacts(
            cause=cause,
            signals=signals.take(),
            by_user=open_run.stop_requested,
            at_terminal=os.isatty(0),
            idle_turns=notes.own.idle_turns,
            faulty_turns=notes.own.faulty_turns,
        )
        requeue_if_due(allocation, stop, open_run.folder, notes, signals)
    return code


def _first_status(allocation: Allocation) -> JobStatus:
    """Ask Slurm about the job, and fall back on the environment if it does not answer."""
    try:
        return job_status(allocation.job)
    except SlurmError as error:
        unknown = "" if allocation.ends else " The job's time limit is unknown until it answers."
        announce(f"{error}{unknown}")
        return JobStatus(began=time.time(), ends=allocation.ends)


def _in_its_folder(launch: Launch, notes: LaunchNotes, allocation: Allocation) -> Launch:
    """Point a launch at the run folder that it had before the job was requeued, if any."""
    if "dir" in launch.given({}):
        return launch
    if notes.own.folder and Path(notes.own.folder).is_dir():
        return launch.with_flags({"dir": notes.own.folder})
    for note in notes.others():
        if note.turn < allocation.turn and note.folder and not note.is_finished:
            announce(
                f"beginning a new run, though job {allocation.job} has left {note.folder} "
                f"unfinished. That one's command was: onward {shlex.join(note.command[2:])}. "
                "If a command changes when its job is requeued, give it --dir."
            )
    return launch


def _has_stood_still(folder: RunFolder, first_step: int | None) -> bool:
    """Tell whether this turn has saved no new step. A program that reports none is trusted."""
    script, step = folder.launch.script, folder.record.saved_step
    reports_steps = step is not None or (script is not None and calls_start(script))
    return reports_steps and (step or 0) <= (first_step or 0)


def _is_placed(launch: Launch) -> bool:
    """Tell whether the launch is for one machine, by the user's choice or by its kind."""
    given = launch.given({})
    is_alone = "nodes" in given and Settings.of(given).nodes == (1, 1)
    return is_alone or launch.command.kind in _SINGLE_KINDS


def machines_to_reach(allocation: Allocation, launch: Launch) -> int:
    """Count the machines to start a launch on with srun, if it began on only the first; else 0.

    An unchanged program is left where it is: it may be srun or mpirun itself.
    """
    given = launch.given({})
    if allocation.step or _is_placed(launch) or "node_rank" in given:
        return 0
    if launch.command.kind == JobKind.PROGRAM and "nodes" not in given:
        return 0
    wanted = Settings.of(given).nodes[1] if "nodes" in given else allocation.nodes
    count = min(wanted, allocation.nodes)
    return count if count > 1 else 0


def machine_settings(allocation: Allocation, launch: Launch) -> Mapping[str, object]:
    """Return the settings that make one run of the launches that srun has started."""
    step, given = allocation.step, launch.given({})
    if _is_placed(launch):
        return {}
    if not step or step.tasks == 1:
        # A range may have been granted one machine. A number of its own joins it to other jobs.
        is_enough = "nodes" in given and Settings.of(given).nodes[0] == 1
        return {"nodes": 1} if is_enough and "node_rank" not in given else {}
    if step.tasks > step.nodes:
        raise UsageError(
            f"srun has started {step.tasks} tasks on {step.nodes} of the job's machines; expected "
            "one on each, as Onward starts the processes itself. Give srun --ntasks-per-node=1 "
            "and Onward --nproc. For a run of its own in each task, give Onward --nodes 1."
        )
    # What the user has chosen stays: another network's address, a port that a firewall allows.
    return {
        "nodes": step.nodes,
        "node_rank": step.task,
        "host": given.get("host") or node_address(step.first_node),
        "port": given.get("port") or allocation.port,
    }
