"""What the environment says about the Slurm job that this process is part of."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from onward.errors import UsageError

# The batch script, an interactive shell and an adopted login have step numbers from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
_PORTS = range(20000, 30000)  # below those that the kernel hands out


@dataclass(frozen=True)
class Step:
    """One call of srun."""

    number: int
    nodes: int
    tasks: int
    task: int
    first_node: str


@dataclass(frozen=True)
class Allocation:
    job: str  # as Slurm's commands take it: `812`, or `812_3` in an array
    cluster: str
    turn: int  # how often the job has been requeued
    nodes: int
    step: Step | None  # None in the batch script itself
    ends: float | None  # as it was at the job's start; Slurm says so from version 23.02
    submitted_from: str

    @property
    def port(self) -> int:
        """The same on every machine, and most likely another than that of a job beside it."""
        mark = f"{self.job} {self.turn} {self.step and self.step.number}"
        return _PORTS[zlib.crc32(mark.encode()) % len(_PORTS)]


def read_allocation(variables: Mapping[str, str]) -> Allocation | None:
    """None outside a job."""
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


def _step(variables: Mapping[str, str]) -> Step | None:
    number = _number(variables, "SLURM_STEP_ID", -1)
    if not 0 <= number < _SPECIAL_STEPS:
        return None
    return Step(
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
    """`gpu03` from `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).partition(",")[0]
