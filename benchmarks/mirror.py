"""Mirroring 1 GiB of state to SeaweedFS on loopback. An argument is another size, in MiB.

It needs `weed` 4.18 and `rclone`, both on conda-forge, and room for twenty times the size.

Both sides move the same run folder, in turns. Ours is timed from taking the lease to letting it go.
rclone has the quickest settings found for this server, with which it checks nothing. As we check
every byte, its download is also timed with its checksum on.

Training has one core to itself, and the supervisor the others. Cores share their cache and memory,
and the server takes ten times the client's processor time. A real one would be on another machine,
so steps are timed both with the server's work and without it. Memory is the supervisor's peak,
without the snapshots that it maps.
"""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.measuring import SCRIPTS, heading, launched, median, onward, ratio, row
from onward.mirror.mirror import Mirror
from onward.mirror.transfer import go_on
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.store.checkpoints import CheckpointWriter
from onward.store.slots import Snapshot
from tests.faults.s3_server import WEED, S3Server, client_environment

MEBIBYTES = int(sys.argv[1]) if sys.argv[1:] else 1024
UPLOADS, DOWNLOADS, TRAININGS = 6, 16, 3
LINK = 128  # MiB/s: about a gigabit
TUNED = [
    "--s3-use-unsigned-payload=true",
    "--s3-chunk-size=16M",
    "--s3-upload-concurrency=8",
    "--multi-thread-streams=8",
]
UNCHECKED = ["--s3-disable-checksum", "--ignore-checksum"]


def launch_in(folder):
    command = Command("program", ["true"], str(folder.parent))
    return Launch(command, None, {}).with_flags({"dir": folder})


def saved_run(root):
    """Returns a closed run folder with one checkpoint, in which no two pieces are alike."""
    launch = launch_in(root)
    with contextlib.chdir(root.parent):  # The working folder's source would be part of the run.
        folder = RunFolder(launch.make_folder({}), launch, print)
        state = {"state.safetensors": memoryview(os.urandom(MEBIBYTES << 20))}
        CheckpointWriter(folder).save(Snapshot(step=1, epoch=0, time=0), state)
        folder.close("stopped")
    return folder


def upload(url, folder):
    with contextlib.closing(Mirror(url, print, go_on)) as mirror:
        mirror.open()
        mirror.follow(folder)
        assert not mirror.flush(True, lambda outage: outage > 0)


def download(url, target):
    with contextlib.closing(Mirror(url, lambda text: None, go_on)) as mirror:
        mirror.open()
        mirror.make_folder(launch_in(target), {})


def rclone(source, target, *more):
    options = ["--s3-provider=SeaweedFS", "--s3-env-auth", "--s3-no-check-bucket", "--config="]
    options += [f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}", *TUNED, *more]
    places = (str(place).replace("s3://", ":s3:") for place in (source, target))
    subprocess.run(["rclone", "-q", *options, "copy", *places], check=True, timeout=600)


def rates(rounds, works, clear=lambda: None):
    """Returns the MiB/s of each work, in each round. Their order changes from round to round."""
    found = {work: [] for work in works}
    for _ in range(rounds):
        for work in random.sample(works, len(works)):
            os.sync()
            clear()
            began = time.perf_counter()
            work()
            found[work].append(MEBIBYTES / (time.perf_counter() - began))
            clear()
    return found.values()


def compare(measure, ours, theirs):
    both = f"{median(ours).value:.0f} against {median(theirs).value:.0f} MiB/s"
    row(measure, f"{ratio(ours, theirs, paired=True):.2f}: {both}")


def transfers(server, scratch):
    folder, target = saved_run(scratch / "run"), scratch / "fetched"
    root, theirs = folder.paths.root, server.new_url()
    ours = [server.new_url() for _ in range(UPLOADS)]
    unused = iter(ours)
    rclone(root, theirs)  # With a checksum. It also warms up the server and the page cache.
    uploads = [
        lambda: upload(next(unused), folder),
        lambda: rclone(root, server.new_url(), *UNCHECKED),
    ]
    compare("Upload rate, against `rclone` with no checksum", *rates(UPLOADS, uploads))
    downloads = [
        lambda: download(ours[0], target),
        lambda: rclone(theirs, target),
        lambda: rclone(theirs, target, *UNCHECKED),
    ]
    down, checked, unchecked = rates(
        DOWNLOADS, downloads, lambda: shutil.rmtree(target, ignore_errors=True)
    )
    compare("Download rate, against `rclone` with its checksum", down, checked)
    compare("Download rate, against `rclone` with no checksum", down, unchecked)


def train(options, core, server_pid=0):
    """Returns what `scripts/uploading.py` reports, and the supervisor's peak memory in MB."""
    arguments = MEBIBYTES, core, server_pid
    with launched(onward(*options), "uploading.py", *arguments) as (process, reports):
        supervisor, peak, ended = psutil.Process(process.pid), [0], threading.Event()

        def watch():
            while not ended.wait(0.05):
                memory = supervisor.memory_info()
                peak[0] = max(peak[0], memory.rss - memory.shared)

        watching = threading.Thread(target=watch, daemon=True)
        watching.start()
        report = next(reports)
        ended.set()
        watching.join()
    return report, peak[0] / 1e6


def step_times(measure, server, core, pid):
    """Returns the options of its last run, and the supervisor's peak memory."""
    during, without, peaks = [], [], []
    for _ in range(TRAININGS):
        mirror = ["--mirror", server.new_url()]
        steps, peak = train(mirror, core, pid)
        during += steps["uploading"]
        without += steps["paused"]
        peaks.append(peak)
    both = f"{median(during).value * 1000:.2f} against {median(without).value * 1000:.2f} ms"
    row(measure, f"{ratio(during, without, paired=True):.3f}: {both}")
    return mirror, max(peaks)


@contextlib.contextmanager
def at_a_distance(server):
    """Puts `scripts/distant_server.py` before the server, and yields its process id."""
    port = server.environment["AWS_ENDPOINT_URL"].rpartition(":")[2]
    command = [sys.executable, SCRIPTS / "distant_server.py", port, str(LINK)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as link:
        try:
            os.environ.update(client_environment(int(link.stdout.readline())))
            yield link.pid
        finally:
            os.environ.update(server.environment)
            link.kill()


def training(server):
    # All threads of the server, and what is launched from here on, leave the first core free.
    first, *others = sorted(os.sched_getaffinity(0))
    for thread in (*psutil.Process(server.process.pid).threads(), *psutil.Process().threads()):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, others)
    with at_a_distance(server) as pid:
        step_times(f"Time per step while uploading at {LINK} MiB/s", server, first, pid)
    measure = "The same with the server's own work on the spare core"
    mirror, uploading = step_times(measure, server, first, server.process.pid)
    (_, fetching), (_, plain) = train(mirror, first), train([], first)
    row("Memory added by an upload, at its peak", f"{uploading - plain:.0f} MB")
    row("Memory added by a download, at its peak", f"{fetching - plain:.0f} MB")


def main():
    heading()
    if not (WEED and shutil.which("rclone")):
        row("The mirror", "not measured: it needs weed and rclone")
        return
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir=".") as scratch, contextlib.ExitStack() as stack:
        server = S3Server(Path(scratch).absolute())
        stack.callback(server.stop)
        server.start()
        os.environ.update(server.environment)
        transfers(server, Path(scratch).absolute())
        training(server)


if __name__ == "__main__":
    main()
