"""Launches beside stand-ins for Slurm's commands. tests/faults/test_slurm.py has the real ones."""

import os
import time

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
