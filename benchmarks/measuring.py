"""What the benchmarks share: launching a script, estimates with intervals, and printing a table."""

import bisect
import contextlib
import itertools
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).with_name("scripts")
SWAP_EVERY = 0.05  # seconds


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


@contextlib.contextmanager
def swapping_cores(pids):
    """Keep two processes on a core each, and have them change places many times a second.

    A virtual machine's cores each drift by a third, and not together. This way both processes meet
    the same speeds: two equal ones agree to 2% within seconds, where they would differ by 10%.
    `pids` is a list of two, which the caller may change.
    """
    cores, is_over = sorted(os.sched_getaffinity(0))[:2], threading.Event()

    def swap():
        while not is_over.wait(SWAP_EVERY):
            cores.reverse()
            for pid, core in zip(pids, cores, strict=True):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(pid, {core})

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class Progress:
    """Reads a script's reports on a thread, and tells how far the training was at any moment."""

    def __init__(self, reports):
        self.reports = [next(reports)]
        threading.Thread(target=self._read, args=[reports], daemon=True).start()

    def _read(self, reports):
        for report in reports:
            self.reports.append(report)

    @property
    def pid(self):
        return self.reports[-1]["pid"]

    def step_at(self, moment):
        """Return the step, with a fraction, once a report from after that moment has come."""
        while self.reports[-1]["time"] <= moment:
            assert time.monotonic() < moment + 60, "the run has ended; VERBOSE=1 shows why"
            time.sleep(0.01)
        at = bisect.bisect(self.reports, moment, key=lambda report: report["time"])
        before, after = self.reports[at - 1 : at + 1]
        if before["pid"] != after["pid"]:  # It was restarting.
            return after["step"]
        share = (moment - before["time"]) / (after["time"] - before["time"])
        return before["step"] + share * (after["step"] - before["step"])


def last_report(launcher, script, *arguments, threads=1):
    with launched(launcher, script, *arguments, threads=threads) as (process, reports):
        *_, last = reports
        assert process.wait() == 0, f"{script} failed; VERBOSE=1 shows why"
    return last


def seconds(*words):
    """Time a command of this Python's, from its launch to its end."""
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def onward(*options):
    return ["-m", "onward", "run", "--device", "cpu", *options]


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    quick = ["--max-restarts=99", "--monitor-interval=0.01"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, *quick]


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. It formats like a number: `f"{found:.1f}"`."""

    value: float
    low: float
    high: float

    def __format__(self, spec):
        return self.text(spec)

    def __str__(self):
        return self.text()

    def text(self, spec="", unit=""):
        """Return, say, "93 ms (90 to 97)"."""
        return f"{self.value:{spec or '.3g'}}{unit and ' '}{unit} ({self.interval(spec)})"

    def interval(self, spec=""):
        if math.isinf(self.high):
            return "too few samples for an interval"
        return f"{self.low:{spec or '.3g'}} to {self.high:{spec or '.3g'}}"


class Ratio(Estimate):
    """An estimate that reads "no difference" where its interval holds 1."""

    def text(self, spec="", unit=""):
        if self.low <= 1 <= self.high < math.inf:
            return f"no difference ({self.interval(spec)})"
        return super().text(spec, unit)


def median(samples, scale=1):
    """Return the median times `scale`. Its interval takes six samples or more.

    The interval runs between two of the samples, by the sign test, so it assumes no distribution.
    """
    ordered = sorted(sample * scale for sample in samples)
    count = len(ordered)
    ways = itertools.accumulate(math.comb(count, below) for below in range(count // 2))
    rank = sum(40 * each <= 2**count for each in ways)
    ends = (ordered[rank - 1], ordered[-rank]) if rank else (-math.inf, math.inf)
    return Estimate(statistics.median(ordered), *ends)


def mean(samples):
    """Return the mean of two samples or more, with Student's interval."""
    middle, count = statistics.fmean(samples), len(samples)
    reach = _student(count - 1) * statistics.stdev(samples) / math.sqrt(count)
    return Estimate(middle, middle - reach, middle + reach)


def ratio(above, below, paired=False):
    """Return the ratio of two lists' geometric means. Its interval takes two samples of each.

    Pass `paired` if the lists were taken in turns, which cancels the machine's drift. The interval
    is Student's (Welch's, if not paired) on the logarithms.
    """
    above, below = ([math.log(sample) for sample in side] for side in (above, below))
    middle = statistics.fmean(above) - statistics.fmean(below)
    sides = [[a - b for a, b in zip(above, below, strict=True)]] if paired else [above, below]
    if min(map(len, sides)) < 2:
        return Ratio(math.exp(middle), 0, math.inf)
    variances = [(statistics.variance(side) / len(side), len(side) - 1) for side in sides]
    reach = total = sum(variance for variance, _ in variances)
    if total:
        freedom = total**2 / sum(variance**2 / degrees for variance, degrees in variances)
        reach = _student(int(freedom + 1e-9)) * math.sqrt(total)
    return Ratio(*(math.exp(middle + shift) for shift in (0, -reach, reach)))


def against(above, below, spec=".2f", paired=True):
    """Put two lists of seconds into words: their ratio, and the two means that it is of."""
    means = (statistics.geometric_mean(side) for side in (above, below))
    first, second = (f"{mean:.3g} s" if mean >= 1 else f"{mean * 1000:.3g} ms" for mean in means)
    return f"{ratio(above, below, paired):{spec}}; {first} against {second}"


def _student(freedom):
    """Return the 97.5th percentile of Student's t, to within half a percent."""
    few = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
    return few.get(freedom, 1.96 + 2.4 / freedom + 3 / freedom**2)


def heading():
    print("| Measure | Result (95% interval) |\n|---|---|", flush=True)


def row(measure, result):
    print(f"| {measure} | {result} |", flush=True)
