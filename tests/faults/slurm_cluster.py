"""A real Slurm of two machines, each a network namespace that reaches only the other."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

from tests.faults.harness import PATIENCE

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "ip", "nsenter", "unshare", "setpriv")
ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
CONFIG = """
ClusterName=test
SlurmctldHost=node1(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
MessageTimeout=60
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node1 NodeAddr=10.77.0.1 CPUs=4
NodeName=node2 NodeAddr=10.77.0.2 CPUs=4
PartitionName=main Nodes=ALL Default=YES
PartitionName=gentle Nodes=ALL GraceTime=200 PreemptMode=CANCEL
PartitionName=harsh Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def is_possible():
    return os.geteuid() == 0 and all(map(shutil.which, PROGRAMS))


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._spaces = {}
        self._daemons = []

    def start(self):
        (self.folder / "state").mkdir()
        (self.folder / "slurm.conf").write_text(CONFIG.format(folder=self.folder))
        for node in ADDRESSES:
            ip("netns", "add", space := f"onward-slurm-{os.getpid()}-{node}")
            self._spaces[node] = space
        first, second = self._spaces.values()
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        for node, space in self._spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[node]}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", space, "link", "set", link, "up")
        self._serve("node1", "slurmctld", "-D")
        for node in ADDRESSES:
            self._serve(node, "slurmd", "-D", "-N", node)
        self.wait_for(lambda: self.call("sinfo", "-h", "-p", "main", "-o", "%t %D") == "idle 2")

    def _serve(self, node, *words):
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', node]
        with (self.folder / f"{words[0]}-{node}.log").open("wb") as log:
            # They end with the test's process, however that ends.
            words = [*self.on(node), *named, "setpriv", "--pdeathsig", "KILL", *words]
            self._daemons.append(
                subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )

    def on(self, node="node1"):
        """The words that make a command run on a machine of the cluster."""
        config = f"SLURM_CONF={self.folder}/slurm.conf"
        # `ip netns exec` would hide /sys/fs/cgroup, without which slurmd does not start.
        return ["nsenter", f"--net=/run/netns/{self._spaces[node]}", "env", config]

    def call(self, *words, cwd=None):
        done = subprocess.run(
            [*self.on(), *map(str, words)], cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self.call("squeue", "-h", "-t", "all", "-j", job, "-O", f"{name}:200")

    def wait_for(self, condition):
        """Slowly, since each look is a process."""
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            assert all(each.poll() is None for each in self._daemons), f"see {self.folder}/*.log"
            assert time.monotonic() < deadline, self.call("squeue", "-t", "all")
            time.sleep(0.3)
        return value

    def outcome(self, job):
        """Wait for a job's end, and return its state and how often it was requeued."""
        ends = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")
        self.wait_for(lambda: self.field(job, "State") in ends)
        return self.field(job, "State"), int(self.field(job, "RestartCnt"))

    def close(self):
        for space in self._spaces.values():
            while pids := ip("netns", "pids", space).split():
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
            ip("netns", "delete", space)
        for daemon in self._daemons:
            daemon.wait()
