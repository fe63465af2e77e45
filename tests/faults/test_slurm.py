"""Runs in the jobs of a real Slurm."""

import contextlib
import json
import shlex
import sys

import pytest

from tests.faults import slurm_cluster
from tests.faults.conftest import VICTIM
from tests.faults.harness import events
from tests.faults.test_machines import calm_outcome
from tests.loop.workload import outcome

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not slurm_cluster.is_possible(), reason="needs root and Slurm"),
]

ONWARD = shlex.join([sys.executable, "-m", "onward"])
PATIENT = ["--device", "cpu", "--hang-timeout", "off"]  # The tests make the victim wait.
# Stands in for a training where torch is not the point. It takes a moment to save.
PROGRAM = """
    import os, signal, sys, time

    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(float(os.environ.get("SAVING", 0)))
        print("saved", os.environ.get("WHO"), flush=True)
        sys.exit(1)

    if "SLURM_RESTART_COUNT" not in os.environ:
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGUSR1, save)
        print("working", os.environ.get("WHO"), flush=True)
        time.sleep(1000)
    print("done", os.environ.get("WHO"))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(slurm_cluster.Cluster(tmp_path_factory.mktemp("slurm"))) as cluster:
        cluster.start()
        yield cluster


class User:
    def __init__(self, cluster, lab):
        self.cluster, self.lab = cluster, lab
        lab.write("program.py", PROGRAM)

    def call(self, *words):
        # One thread, as in the runs that these are compared with.
        return self.cluster.call("env", "OMP_NUM_THREADS=1", *words, cwd=self.lab.folder)

    def submit(self, *words, **variables):
        settings = [f"{name}={value}" for name, value in variables.items()]
        onward = [sys.executable, "-m", "onward", "submit", "--json"]
        return json.loads(self.call("env", *settings, *onward, *words))["job"]

    def sbatch(self, script, *options):
        self.lab.write("job.sh", f"#!/bin/bash\n{script}\n")
        return self.call("sbatch", "--parsable", "--open-mode=append", *options, "job.sh")

    def output(self, job):
        path = self.lab.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def wait_for(self, job, text, times=1):
        def is_there():
            is_over = self.cluster.field(job, "State") in ("FAILED", "COMPLETED")
            is_found = self.output(job).count(text) >= times
            assert is_found or not is_over, self.output(job)
            return is_found

        self.cluster.wait_for(is_there)

    def expect(self, job, state, requeues):
        assert self.cluster.outcome(job) == (state, requeues), self.output(job)

    def runs(self):
        return sorted(path.parent for path in self.lab.folder.glob("runs/*/*/run.json"))


@pytest.fixture
def user(cluster, lab):
    yield User(cluster, lab)
    cluster.call("scancel", "--user=root", "--full", "--signal=KILL")


def causes(run):
    return [entry["cause"] for entry in events(run, "requeue")]


def test_time_limit_and_preemption_leave_the_undisturbed_weights(user, undisturbed):
    until_stopped = "print('waiting', flush=True); pause('go-%d')"
    faults = {"updated 3": until_stopped % 1, "updated 7": until_stopped % 2}
    options = ["--time", "20", "-p", "gentle", "--sbatch", "-w node1", *PATIENT]
    job = user.submit(*options, VICTIM, FAULTS=json.dumps(faults))
    user.wait_for(job, "waiting")
    user.call("scontrol", "update", f"JobId={job}", "EndTime=now+80seconds")
    user.wait_for(job, "saving ahead of the job's time limit")
    user.call("scontrol", "update", f"JobId={job}", "TimeLimit=20")
    user.lab.write("go-1", "")

    user.wait_for(job, "waiting", times=2)
    user.sbatch("true", "-p", "urgent", "-w", "node1", "-c", "4")
    user.wait_for(job, "stopping for", times=2)
    user.lab.write("go-2", "")

    user.expect(job, "COMPLETED", requeues=2)
    (run,) = user.runs()
    assert causes(run) == ["the job's time limit", "pre-emption"]
    assert [entry["step"] for entry in events(run, "requeue")] == [4, 8]
    assert outcome(run) == undisturbed


def test_two_machines_without_srun_are_requeued_once_and_end_as_one_process(user, tmp_path_factory):
    faults = json.dumps({"updated 5 @1": "pause()"})
    words = shlex.join([*PATIENT, str(VICTIM)])
    job = user.sbatch(f"FAULTS={shlex.quote(faults)} {ONWARD} run {words}", "--nodes=2")
    expected = calm_outcome(tmp_path_factory.mktemp("calm"), "--lanes", "2")
    user.wait_for(job, "paused")
    user.call("scancel", "--signal=USR1", job)
    user.wait_for(job, "stopping for")
    user.lab.write("go", "")
    user.expect(job, "COMPLETED", requeues=1)
    (run,) = user.runs()
    assert causes(run) == ["SIGUSR1"]
    assert not events(run, "failure")
    assert outcome(run) | {"run.state": None} == expected


def test_a_users_own_script_with_several_runs_is_requeued_once_and_each_finds_its_folder(user):
    job = user.sbatch(
        f"""
        {ONWARD} run -- sh -c 'echo prepared'
        WHO=quick {ONWARD} run program.py &
        WHO=slow SAVING=3 {ONWARD} run program.py &
        wait
        echo the rest
        """,
        "--time=1",
    )
    user.expect(job, "COMPLETED", requeues=1)
    output = user.output(job)
    assert output.index("saved slow") < output.index("goes back in the queue")
    assert output.count("prepared\n") == output.count("the rest") == 1
    logs = {
        "".join(path.read_text() for path in sorted(run.glob("logs/*")))
        for run in user.runs()
        if run.parent.name == "program"
    }
    told = [[line for line in log.splitlines() if not line.startswith("onward")] for log in logs]
    assert sorted(told) == [
        [f"working {who}", f"saved {who}", f"done {who}"] for who in ("quick", "slow")
    ]


@pytest.mark.parametrize("partition", ["main", "harsh"])
def test_preemption_without_grace_requeues_once_whether_or_not_slurm_does(user, partition):
    job = user.submit("-p", partition, "--sbatch=--nodelist=node1", "program.py")
    user.wait_for(job, "working")
    user.sbatch("true", "-p", "urgent", "-w", "node1", "-c", "4")
    user.wait_for(job, "done")
    user.expect(job, "COMPLETED", requeues=1)
    assert "saved" in user.output(job)
    assert len(user.runs()) == 1


def test_each_task_of_an_array_is_requeued_alone_and_scancel_is_final(user):
    array = user.submit("--array", "0-1", "program.py")
    first, last = f"{array}_0", f"{array}_1"  # The last has the array's own number.
    for task in (first, last):
        user.wait_for(task, "working")
    user.call("scancel", "--signal=USR1", last)
    user.expect(last, "COMPLETED", requeues=1)
    user.call("scancel", first)
    user.expect(first, "CANCELLED", requeues=0)
    assert "saved" in user.output(first)
    assert sorted(map(causes, user.runs())) == [[], ["SIGUSR1"]]


def test_a_warning_to_the_batch_shell_alone_reaches_the_run(user):
    job = user.submit("program.py")
    user.wait_for(job, "working")
    user.call("scancel", "--batch", "--signal=USR1", job)
    user.expect(job, "COMPLETED", requeues=1)
    assert list(map(causes, user.runs())) == [["SIGUSR1"]]
    assert "a shell stands between" not in user.output(job)


def test_a_failure_onward_stop_and_the_runs_own_time_limit_do_not_requeue(user):
    stopped = user.submit("--dir", "stopped", "program.py")
    failed = user.submit("--", "false")
    limited = user.submit("--time-limit", "1s", "program.py")
    user.wait_for(stopped, "working")
    user.call(*shlex.split(ONWARD), "stop", "stopped")
    for job, code in [(stopped, 75), (failed, 1), (limited, 75)]:
        user.expect(job, "FAILED", requeues=0)
        assert f"ExitCode={code}:0" in user.call("scontrol", "show", "job", job)


def test_text_reaches_slurm_and_the_program_as_it_was_typed(user):
    text = "it's \"a\" #1 \\ $(touch x) `y` \\' é"
    script = "import sys; open('seen', 'w').write(sys.argv[1])"
    options = ["--job-name", text, f"--sbatch=--comment={text}"]
    job = user.submit(*options, "--", sys.executable, "-c", script, f"{text}\n#SBATCH --hold")
    user.expect(job, "COMPLETED", requeues=0)
    assert user.cluster.field(job, "Name") == user.cluster.field(job, "Comment") == text
    assert (user.lab.folder / "seen").read_text() == f"{text}\n#SBATCH --hold"


def test_the_one_task_has_all_of_the_jobs_cpus(user):
    job = user.submit(
        "--cpus-per-task", "3", "--", "sh", "-c", "scontrol show step $SLURM_JOB_ID.0"
    )
    user.expect(job, "COMPLETED", requeues=0)
    assert " CPUs=3 " in user.output(job)
