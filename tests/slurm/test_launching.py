"""Launches beside stand-ins for Slurm's commands. tests/faults/test_slurm.py has the real ones."""

import os
import sys
import time

import pytest

from tests.faults.harness import events

WAITING = ["sh", "-c", "echo working; exec sleep 1000"]


def in_job(lab, **variables):
    path = f"{lab.folder / 'bin'}:/bin"
    return {"SLURM_JOB_ID": "812", "SLURM_SUBMIT_DIR": str(lab.folder), "PATH": path, **variables}


def stand_in(lab, name, script):
    lab.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)


def test_a_job_whose_time_is_up_is_requeued_and_comes_back_in_its_folder(lab):
    now = int(time.time())
    stand_in(lab, "squeue", f"echo RUNNING None {now - 3600} {now + 60} N/A 0 1 1")
    stand_in(lab, "scontrol", 'echo "$@" >> asked; kill $PPID')
    for turn in "01":
        variables = in_job(lab, SLURM_RESTART_COUNT=turn)
        lab.onward("run", "--", *WAITING, **variables).finish(75)
    assert (lab.folder / "asked").read_text() == "requeue Incomplete 812\n" * 2
    (journal,) = lab.folder.glob("runs/*/*/journal.jsonl")
    assert [entry["job"] for entry in events(journal.parent, "requeue")] == ["812", "812"]


def test_where_slurm_does_not_answer_the_run_still_stops_in_time(lab):
    stand_in(lab, "squeue", "echo no controller >&2; exit 1")
    variables = in_job(lab, SLURM_JOB_END_TIME=str(int(time.time())))
    output = lab.onward("run", "--", *WAITING, **variables).finish(75)
    assert "saving ahead of the job's time limit" in output
    assert "no controller. To have the job go on: scontrol requeue 812" in output
    assert os.listdir(lab.folder / "runs")


def test_a_launch_under_a_shell_warns_leaves_its_exit_code_and_notes_no_secret(lab):
    stand_in(lab, "squeue", "echo RUNNING None 1000 NONE N/A 0 1 1")
    onward = f"{sys.executable} -m onward run -- true --token MADEUPvalue"
    variables = in_job(lab, ONWARD_EXIT_FILE=str(lab.write("code", "")))
    warning = "Put `exec` or `srun` right before `onward`"

    assert warning in lab.launch("sh", "-c", f"{onward}; true", **variables).finish()
    assert warning not in lab.launch("sh", "-c", f"exec {onward}", **variables).finish()
    assert (lab.folder / "code").read_text() == "0\n"
    notes = [path.read_text() for path in lab.folder.glob(".onward-jobs/*/*.json")]
    assert len(notes) == 2 and "MADEUP" not in str(notes)


@pytest.mark.slow
def test_a_faulty_device_is_given_time_and_then_the_job_is_requeued(lab):
    stand_in(lab, "squeue", "echo RUNNING None 1000 NONE N/A 0 1 1")
    stand_in(lab, "scontrol", 'echo "$@" >> asked; kill $PPID')
    script = """
        import onward
        onward.start()
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    """
    words = ["--dir", "r", "--max-restarts", "1", lab.write("train.py", script)]
    output = lab.onward("run", *words, **in_job(lab)).finish(75)

    assert "the device cannot be set up, in 2 tries" in output
    first, second = events(lab.folder / "r", "failure")
    assert second["time"] - first["time"] >= 5
    assert events(lab.folder / "r", "requeue")[0]["cause"] == "a faulty device"
    assert (lab.folder / "asked").read_text() == "requeue Incomplete 812\n"
