"""Talks to Slurm: reads a job's variables, and calls its commands."""

import os
import re
import shutil
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from onward.errors import OnwardError, UsageError

# The batch script, an interactive shell and an adopted login have step numbers from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
_PORTS = range(20000, 30000)  # below those that the kernel hands out
_PATIENCE = 60.0  # A busy controller answers late.
_FIELDS = "State Reason StartTime EndTime PreemptTime RestartCnt BatchFlag Requeue"
# These say how to reach the cluster. All other SLURM_ variables of a job describe that job.
_NOT_THE_JOBS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

# One launch on each machine, with all that the job has there. The launches end together of their
# own accord, and machine 0 must not be killed while it saves and requeues.
SRUN_OPTIONS = ("--ntasks-per-node=1", "--whole", "--export=ALL", "--kill-on-bad-exit=0")
# Names a file of the batch script's, for the run's exit code.
EXIT_FILE_VARIABLE = "ONWARD_EXIT_FILE"


@dataclass(frozen=True)
class SrunStep:
    """One call of srun."""

    number: int
    nodes: int
    tasks: int
    task: int
    first_node: str


@dataclass(frozen=True)
class Allocation:
    """What the environment says about the Slurm job that this process is part of.

    A turn is the time from one start of the job to its end or its next requeue.
    """

    job: str  # as Slurm's commands take it: `812`, or `812_3` in an array
    cluster: str
    turn: int  # how often the job has been requeued
    nodes: int
    step: SrunStep | None  # None in the batch script itself
    ends: float | None  # as it was at the job's start; Slurm says so from version 23.02
    submitted_from: str

    @property
    def port(self) -> int:
        """A port that is the same on every machine, and most likely not that of a job beside it."""
        mark = f"{self.job} {self.turn} {self.step and self.step.number}"
        return _PORTS[zlib.crc32(mark.encode()) % len(_PORTS)]


def read_allocation(variables: Mapping[str, str]) -> Allocation | None:
    """Read the job from Slurm's variables. Return None outside a job."""
    if not (job := _number(variables, "SLURM_JOB_ID", 0)):
        return None
    # One task of an array has the array's own number, and to requeue that would requeue them all.
    array = _number(variables, "SLURM_ARRAY_JOB_ID", 0)
    return Allocation(
        job=f"{array}_{_number(variables, 'SLURM_ARRAY_TASK_ID', 0)}" if array else str(job),
        cluster=variables.get("SLURM_CLUSTER_NAME", ""),
        turn=_number(variables, "SLURM_RESTART_COUNT", 0),
        nodes=_number(variables, "SLURM_JOB_NUM_NODES", 1),
        step=_step(variables),
        ends=_number(variables, "SLURM_JOB_END_TIME", 0) or None,
        submitted_from=variables.get("SLURM_SUBMIT_DIR", ""),
    )


def _step(variables: Mapping[str, str]) -> SrunStep | None:
    number = _number(variables, "SLURM_STEP_ID", -1)
    if not 0 <= number < _SPECIAL_STEPS:
        return None
    return SrunStep(
        number,
        nodes=_number(variables, "SLURM_STEP_NUM_NODES", 1),
        tasks=_number(variables, "SLURM_STEP_NUM_TASKS", 1),
        task=_number(variables, "SLURM_PROCID", 0),
        first_node=first_node(variables.get("SLURM_STEP_NODELIST", "")),
    )


def _number(variables: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(variables.get(name) or default)
    except ValueError:
        raise UsageError(
            f"{name} is {variables[name]!r}; expected a number, as Slurm sets it. Unset it."
        ) from None


def first_node(nodes: str) -> str:
    """Return the first name in a node list: `gpu03` for `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).partition(",")[0]


class SlurmError(OnwardError):
    """One of Slurm's commands is missing, has refused, or has not answered."""


@dataclass(frozen=True)
class JobStatus:
    """What squeue says about a job. Times are in seconds since the epoch."""

    state: str = "RUNNING"
    reason: str = ""
    began: float | None = None
    ends: float | None = None
    preempted: float | None = None  # when the job was chosen to make way
    turn: int = 0
    is_batch: bool = True
    may_requeue: bool = True

    @property
    def is_preempted(self) -> bool:
        """Whether the job was chosen for pre-emption in this turn."""
        return self.preempted is not None and self.preempted >= (self.began or 0)

    @property
    def is_over(self) -> bool:
        """Whether Slurm has ended this turn of the job, though its processes may still be there."""
        return self.state not in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING")


def job_status(job: str) -> JobStatus:
    """Ask squeue about a job."""
    # A user's defaults for squeue could hide the job.
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    layout = ",".join(f"{field}:40" for field in _FIELDS.split())
    words = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", f"--Format={layout}"]
    return parse_status(_call(words, variables | {"SLURM_TIME_FORMAT": "%s"}))


def parse_status(line: str) -> JobStatus:
    """Read squeue's line of `_FIELDS`."""
    try:
        state, *reason, began, ends, preempted, turn, is_batch, may_requeue = line.split()
        return JobStatus(
            state,
            " ".join(reason),
            _moment(began),
            _moment(ends),
            _moment(preempted),
            int(turn),
            is_batch != "0",
            may_requeue != "0",
        )
    except ValueError:
        raise SlurmError(f"squeue printed {line!r}; expected the job's {_FIELDS}.") from None


def _moment(word: str) -> float | None:
    return float(word) if word.isdecimal() else None


def requeue(job: str, only_if_running: bool) -> None:
    """Put a job back in the queue. Without `only_if_running`, even one that was cancelled."""
    options = ["Incomplete"] if only_if_running else []
    _call(["scontrol", "requeue", *options, job], os.environ)


def stop_step(job: str, step: int) -> None:
    """Send SIGTERM to the launches of one call of srun, on all its machines."""
    _call(["scancel", "--signal=TERM", f"{job}.{step}"], os.environ)


def node_address(node: str) -> str:
    """Return a machine's address, as its name in Slurm need not be one that the network knows."""
    try:
        found = re.search(
            r"\bNodeAddr=(\S+)", _call(["scontrol", "show", "node", node], os.environ)
        )
    except SlurmError:
        return node
    return found[1] if found else node


def submit(script: str) -> str:
    """Hand a batch script to Slurm, and return the job's number."""
    if not shutil.which("sbatch"):
        raise UsageError(
            "There is no sbatch on the PATH. Submit from a machine of a Slurm cluster, "
            "or print the batch script with --dry-run."
        )
    variables = dict(os.environ)
    if "SLURM_JOB_ID" in variables:  # The new job would inherit this one's step and bindings.
        variables = {
            name: value
            for name, value in variables.items()
            if not name.startswith("SLURM_") or name in _NOT_THE_JOBS
        }
    # No time limit: sbatch tries again while the queue is full, and says so.
    answer = _call(["sbatch", "--parsable"], variables, script, patience=None, shows_errors=True)
    found = re.search(r"^([0-9]+)(;.*)?$", answer, re.MULTILINE)
    if not found:
        raise SlurmError(f"sbatch printed {answer!r}; expected a job's number. See squeue --me.")
    return found[1]


def own_command(arguments: Sequence[str]) -> list[str]:
    """Return a command line for `onward` that works where it is not on the PATH."""
    return [sys.executable, "-P", "-m", "onward", *arguments]


def become_srun(nodes: int, cwd: str, arguments: Sequence[str]) -> NoReturn:
    """Replace this process by one launch of `onward` on each machine."""
    counts = [f"--nodes={nodes}", f"--ntasks={nodes}"]
    try:
        os.execvp(
            "srun", ["srun", *counts, *SRUN_OPTIONS, f"--chdir={cwd}", *own_command(arguments)]
        )
    except OSError as error:
        raise UsageError(
            f"The job has {nodes} machines, but srun cannot be run to reach them: "
            f"{error.strerror}. Put srun in front of the command, or give --nodes 1."
        ) from None


def _call(
    words: Sequence[str],
    variables: Mapping[str, str],
    given: str = "",
    patience: float | None = _PATIENCE,
    shows_errors: bool = False,
) -> str:
    """Run a command with `given` as its input, and return its output or raise `SlurmError`."""
    try:
        done = subprocess.run(
            words,
            input=os.fsencode(given),
            stdout=subprocess.PIPE,
            stderr=None if shows_errors else subprocess.PIPE,
            env=variables,
            timeout=patience,
        )
    except OSError as error:
        raise SlurmError(f"Cannot run {words[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{words[0]} has not answered in {patience:.0f} s.") from None
    if done.returncode:
        said = " ".join((done.stderr or b"").decode(errors="replace").split())
        raise SlurmError(f"{words[0]} has failed: {said or f'exit code {done.returncode}'}.")
    return done.stdout.decode(errors="replace")
