import time

import pytest

from onward.slurm.commands import read_allocation
from onward.slurm.notes import LaunchNote, LaunchNotes, environment_hashes, identity


@pytest.fixture
def launch(tmp_path):
    def launch(turn, words="run train.py", job="812", began=None, **variables):
        slurm = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": str(turn)}
        allocation = read_allocation(slurm | {"SLURM_SUBMIT_DIR": str(tmp_path)})
        marks = environment_hashes({"HOSTNAME": f"node{turn}", **slurm, **variables})
        return LaunchNotes(
            allocation, LaunchNote(identity(words.split(), "/", 0), marks, turn, {}), began
        )

    return launch


def test_a_command_finds_its_own_folder_in_any_order(launch):
    for name in "ab":
        launch(0, f"run --host node0 --port=1 {name}.py").update(folder=name)
    found = [launch(1, f"run --host node1 --port=2 {name}.py").own.folder for name in "cba"]
    assert found == [None, "b", "a"]
    assert launch(1, "run a.py", job="813").own.folder is None


def test_equal_commands_are_told_apart_by_their_environment_and_else_by_their_order(launch):
    for number, seed in enumerate("1223"):
        launch(0, SEED=seed).update(folder=str(number))
    for turn in (1, 3):
        found = [launch(turn, SEED=seed).own.folder for seed in "32124"]
        assert found == ["3", "1", "0", "2", None]


def test_one_launch_of_each_turn_requeues(launch):
    assert [launch(turn).claim_requeue() for turn in (0, 0, 1)] == [True, False, True]


def test_a_later_job_of_the_same_number_inherits_nothing(launch):
    (old := launch(0)).update(folder="old")
    assert old.claim_requeue()
    (new := launch(0, began=time.time() + 86400)).update(folder="new")
    assert new.claim_requeue()
    assert launch(1).own.folder == "new"
