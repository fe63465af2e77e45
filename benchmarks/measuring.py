"""What the benchmarks share: launching a script, hearing from it, and printing a table."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).with_name("scripts")


@contextlib.contextmanager
def launched(launcher, script, *arguments, threads=1):
    """Yields the process and the JSON objects that its script prints, as they come."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        process = subprocess.Popen(
            [sys.executable, *map(str, [*launcher, SCRIPTS / script, *arguments])],
            cwd=folder,
            env={
                **os.environ,
                "OMP_NUM_THREADS": str(threads),
                "GLOO_SOCKET_IFNAME": "lo",
                # Without it, torchrun often fails to bring two ranks back.
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            },
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("VERBOSE") else subprocess.DEVNULL,
            text=True,
        )
        process.began = time.monotonic()
        try:
            yield process, (json.loads(line) for line in process.stdout if line.startswith("{"))
        finally:
            for member in family(process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def last_report(launcher, script, *arguments, threads=1):
    with launched(launcher, script, *arguments, threads=threads) as (process, reports):
        *_, last = reports
        assert process.wait() == 0, f"{script} failed; VERBOSE=1 shows why"
    return last


def onward(*options):
    return ["-m", "onward", "run", "--device", "cpu", *options]


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    quick = ["--max-restarts=99", "--monitor-interval=0.01"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, *quick]


def heading():
    print("| Measure | Result | Goal | |\n|---|---|---|---|", flush=True)


def row(measure, result, goal="", met=None):
    verdict = {None: "", True: "met", False: "**missed**"}[met]
    print(f"| {measure} | {result} | {goal} | {verdict} |", flush=True)
