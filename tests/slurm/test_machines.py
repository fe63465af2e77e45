import pytest

from onward.errors import UsageError
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.slurm.commands import first_node, read_allocation
from onward.slurm.launch import machine_settings, machines_to_reach

BATCH = {"SLURM_JOB_ID": "812", "SLURM_JOB_NUM_NODES": "3", "SLURM_PROCID": "0"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_PROCID": "1",
}


def launch(kind="script", **settings):
    return Launch(Command(kind, ["train.py"], "/"), None, {"onward": settings})


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a-1,b", "a-1"),
        ("gpu[03-05,09],cpu1", "gpu03"),
        ("cpu1,gpu[3,5]", "cpu1"),
        ("r[2-3]n[01,04]-ib", "r2n01-ib"),
    ],
)
def test_node_lists(nodes, first):
    assert first_node(nodes) == first


def test_the_job_is_read_from_the_environment():
    assert read_allocation({"SLURM_CONF": "x"}) is None
    task = {"SLURM_ARRAY_JOB_ID": "812", "SLURM_ARRAY_TASK_ID": "0", "SLURM_RESTART_COUNT": "2"}
    allocation = read_allocation(BATCH | task)
    assert (allocation.job, allocation.turn, allocation.step) == ("812_0", 2, None)
    assert read_allocation(STEP | {"SLURM_STEP_ID": "4294967290"}).step is None  # salloc's shell
    with pytest.raises(UsageError, match="SLURM_JOB_ID is 'x'"):
        read_allocation({"SLURM_JOB_ID": "x"})


def test_the_tasks_of_a_step_agree_on_where_to_meet():
    second = machine_settings(read_allocation(STEP), launch())
    first = machine_settings(read_allocation(STEP | {"SLURM_PROCID": "0"}), launch())
    assert second == {"nodes": 2, "node_rank": 1, "host": "gpu07", "port": first["port"]}
    assert first["node_rank"] == 0
    chosen = machine_settings(read_allocation(STEP), launch(host="ib0", port=5000, nodes="1:4"))
    assert chosen == {"nodes": 2, "node_rank": 1, "host": "ib0", "port": 5000}


def test_a_range_that_was_granted_one_machine_waits_for_no_other():
    alone = read_allocation(STEP | {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "1"})
    assert machine_settings(alone, launch(nodes="1:4")) == {"nodes": 1}
    assert machine_settings(alone, launch(nodes="1:4", node_rank=2)) == {}


def test_several_tasks_on_a_machine_are_refused_unless_each_is_a_run():
    crowded = read_allocation(STEP | {"SLURM_STEP_NUM_TASKS": "8"})
    with pytest.raises(UsageError, match="--ntasks-per-node=1"):
        machine_settings(crowded, launch())
    assert machine_settings(crowded, launch(nodes=1)) == {}


@pytest.mark.parametrize(
    ("variables", "asked", "count"),
    [
        (BATCH, launch(), 3),
        (BATCH, launch(nodes=2), 2),
        (BATCH, launch(nodes="2:8"), 3),
        (BATCH, launch(nodes=1), 0),
        (BATCH, launch(nodes=2, node_rank=0), 0),
        (BATCH, launch("program"), 0),
        (BATCH, launch("program", nodes=3), 3),
        (BATCH, launch("cycle"), 0),
        (BATCH | {"SLURM_JOB_NUM_NODES": "1"}, launch(), 0),
        (STEP, launch(), 0),
    ],
)
def test_a_launch_without_srun_reaches_the_other_machines(variables, asked, count):
    assert machines_to_reach(read_allocation(variables), asked) == count
