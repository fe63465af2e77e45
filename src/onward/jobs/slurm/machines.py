"""Which of a job's machines a launch runs on."""

from collections.abc import Mapping

from onward.config.settings import Settings
from onward.errors import UsageError
from onward.jobs.slurm.allocation import Allocation
from onward.jobs.slurm.commands import node_address
from onward.runs.launch import Launch

# These take turns with programs of their own, all on one machine.
_SINGLE_KINDS = ("cycle", "splits")


def _is_placed(launch: Launch) -> bool:
    """Whether the user has said where it runs, or there is no choice."""
    given = launch.given({})
    is_alone = "nodes" in given and Settings.of(given).nodes == (1, 1)
    return is_alone or launch.command.kind in _SINGLE_KINDS


def machines_to_reach(allocation: Allocation, launch: Launch) -> int:
    """How many machines to start a launch on, if it was started on only the first; else 0.

    An unchanged program is left where it is: it may be srun or mpirun itself.
    """
    given = launch.given({})
    if allocation.step or _is_placed(launch) or "node_rank" in given:
        return 0
    if launch.command.kind == "program" and "nodes" not in given:
        return 0
    wanted = Settings.of(given).nodes[1] if "nodes" in given else allocation.nodes
    count = min(wanted, allocation.nodes)
    return count if count > 1 else 0


def machine_settings(allocation: Allocation, launch: Launch) -> Mapping[str, object]:
    """The settings that make one run of the launches that srun has started."""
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
