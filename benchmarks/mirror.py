"""Mirroring 1 GiB of state to SeaweedFS on loopback. Each figure is a median of three.

It needs `weed` 4.18 and `rclone`, both on conda-forge. Training has one core to itself, and the
supervisor and the server share the others, since a real server would be on another machine. An
upload is timed from the lease to the commit, and a download until the folder can be opened. Memory
is the supervisor's peak, without the snapshots that it maps. An argument is another size, in MiB.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.measuring import heading, launched, onward, row
from onward.mirror.mirror import Mirror
from onward.mirror.transfer import go_on
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.store.checkpoints import CheckpointWriter
from onward.store.slots import Snapshot
from tests.faults.s3_server import WEED, S3Server

MEBIBYTES, ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 1024, 3


def timed(work):
    os.sync()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def launch_in(folder):
    return Launch(Command("program", ["true"], "."), None, {}).with_flags({"dir": folder})


def upload(url, folder):
    with contextlib.closing(Mirror(url, print, go_on)) as mirror:
        mirror.open()
        mirror.follow(folder)
        assert not mirror.flush(True, lambda outage: outage > 0)


def download(url, target):
    with contextlib.closing(Mirror(url, lambda text: None, go_on)) as mirror:
        mirror.open()
        mirror.make_folder(launch_in(target), {})


def rclone(*words):
    options = ["--s3-provider=SeaweedFS", "--s3-env-auth", "--s3-no-check-bucket", "--config="]
    endpoint = f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}"
    subprocess.run(["rclone", "-q", *options, endpoint, *map(str, words)], check=True)


def transfer_times(server, scratch):
    """Returns the seconds of our upload, rclone's, our download and rclone's."""
    launch = launch_in(scratch / "run")
    folder = RunFolder(launch.make_folder({}), launch, print)
    state = {"state.safetensors": memoryview(os.urandom(1 << 20) * MEBIBYTES)}
    CheckpointWriter(folder).save(Snapshot(step=1, epoch=0, time=0), state)
    folder.close("stopped")
    checkpoints, target = scratch / "run/checkpoints", scratch / "fetched"
    (checkpoints / "step-000000001/state.safetensors").read_bytes()

    def once():
        url, theirs = server.new_url(), server.new_url().replace("s3://", ":s3:")
        yield timed(lambda: upload(url, folder))
        yield timed(lambda: rclone("copy", checkpoints, theirs))
        for work in (lambda: download(url, target), lambda: rclone("copy", theirs, target)):
            yield timed(work)
            shutil.rmtree(target)

    return map(statistics.median, zip(*(list(once()) for _ in range(ROUNDS)), strict=True))


def training(options, seconds, core):
    """Returns the time per step, how long that was measured for, and the supervisor's memory."""
    arguments = MEBIBYTES, seconds, core
    with launched(onward(*options), "uploading.py", *arguments) as (process, reports):
        supervisor, peak, ended = psutil.Process(process.pid), [0], threading.Event()

        def watch():
            while not ended.wait(0.05):
                memory = supervisor.memory_info()
                peak[0] = max(peak[0], memory.rss - memory.shared)

        threading.Thread(target=watch, daemon=True).start()
        next(reports)  # The first round warms up.
        found = [next(reports) for _ in range(ROUNDS)]
        ended.set()
    return *(statistics.median(each[key] for each in found) for key in ("step", "seconds")), peak[0]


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
        up, their_up, down, their_down = transfer_times(server, Path(scratch).absolute())
        for what, ours, theirs in (("Upload", up, their_up), ("Download", down, their_down)):
            rates = f"{MEBIBYTES / ours:.0f} against {MEBIBYTES / theirs:.0f} MiB/s"
            share = theirs / ours
            row(f"{what}, against `rclone`", f"{share:.2f} ({rates})", "0.9", share >= 0.9)

        # All threads of the server, and what is launched from here on, leave the first core free.
        first, *others = sorted(os.sched_getaffinity(0))
        for thread in (*psutil.Process(server.process.pid).threads(), *psutil.Process().threads()):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, others)
        ours, seconds, memory = training(["--mirror", server.new_url()], 0, first)
        plain, _, plain_memory = training([], seconds, first)
    times = f"{ours * 1000:.2f} against {plain * 1000:.2f} ms"
    row(
        "Time per step while uploading", f"{ours / plain:.3f} ({times})", 1.02, ours <= 1.02 * plain
    )
    added = (memory - plain_memory) / 1e6
    row("Memory added", f"{added:.0f} MB", "256 MB", added <= 256)


if __name__ == "__main__":
    main()
