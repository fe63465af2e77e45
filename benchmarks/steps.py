"""What Onward adds to a step and to a launch, with every guard on.

The peer is a bare loop over a `DataLoader` under plain `python`, or DDP under torchrun at its
quickest: gradients as views of the buckets, and no broadcast of buffers. Both sides have one thread
per process, and read the same data set sample by sample.

A machine's speed drifts by more than is to be measured here. So two single processes run at the
same time, on cores that they keep swapping; the supervisor takes its time from both. Jobs of two
ranks need both cores, so they take short turns, each suspended while the other runs. Snapshots fall
due by the clock, which makes them more frequent there, to Onward's cost.

Every step counts, with its snapshots and logging. One process also differs from the next, so a
whole pair of launches is one sample of the interval.
"""

import argparse
import contextlib
import time
from typing import NamedTuple

import psutil

from benchmarks.measuring import (
    Progress,
    family,
    heading,
    last_report,
    launched,
    median,
    onward,
    ratio,
    row,
    swapping_cores,
    torchrun,
)

WARM_UP, SIDE_BY_SIDE = 2, 6  # seconds
TURNS, SECONDS_A_TURN = 60, (0.2, 0.1)  # Onward's are longer, so that its clock is less ahead.
BY_DEFAULT = ("small", "ranks", "counts")


class Workload(NamedTuple):
    name: str
    ranks: int
    arguments: list
    report_every: int  # steps
    pairs: int  # of launches


WORKLOADS = {
    "small": Workload("Time per small step", 1, ["--width", 112, "--batch", 40], 100, 8),
    "large": Workload("Time per large step", 1, ["--width", 1024, "--batch", 416], 2, 8),
    "ranks": Workload("Samples a second on two ranks", 2, ["--width", 1024, "--batch", 640], 1, 12),
}


class Job:
    """A training that has made its first step, and goes on for as long as it is not suspended."""

    def __init__(self, stack, launcher, loop, workload):
        options = [loop, *workload.arguments, "--report-every", workload.report_every]
        process, reports = stack.enter_context(launched(launcher, "training.py", *options))
        self.progress = Progress(reports)
        self.seconds_to_begin = self.progress.reports[0]["time"] - process.began
        self._members = family(process)

    def signal(self, send):
        for member in reversed(self._members):  # The workers come last in the list.
            with contextlib.suppress(psutil.NoSuchProcess):
                send(member)

    def seconds_per_step(self, turns):
        """Take the turns as pairs of moments. Count from the first report to the last in them."""
        times = [report["time"] for report in self.progress.reports]
        first, *_, last = (t for t in times if turns[0][0] <= t <= turns[-1][1])
        seconds = sum(max(min(end, last) - max(start, first), 0) for start, end in turns)
        steps = {report["time"]: report["step"] for report in self.progress.reports}
        return seconds / (steps[last] - steps[first])


def side_by_side(jobs):
    for job in jobs:
        job.signal(psutil.Process.resume)
    with swapping_cores([job.progress.pid for job in jobs]):
        start = time.monotonic() + WARM_UP
        time.sleep(WARM_UP + SIDE_BY_SIDE)
        return [[(start, time.monotonic())]] * 2


def in_turns(jobs):
    turns = [[], []]
    for _ in range(TURNS):
        for job, own, seconds in zip(jobs, turns, SECONDS_A_TURN, strict=True):
            start = time.monotonic()
            job.signal(psutil.Process.resume)
            time.sleep(seconds)
            job.signal(psutil.Process.suspend)
            own.append((start, time.monotonic()))
    return [own[int(WARM_UP / sum(SECONDS_A_TURN)) :] for own in turns]


def pair(workload):
    """Return for Onward and for the peer the seconds per step, and those to the first step."""
    peer = [*torchrun(workload.ranks), "--monitor-interval=5"] if workload.ranks > 1 else []
    sides, jobs = {"onward": onward("--nproc", workload.ranks), "plain": peer}, []
    with contextlib.ExitStack() as stack:
        for loop, launcher in sides.items():
            jobs.append(Job(stack, launcher, loop, workload))
            jobs[-1].signal(psutil.Process.suspend)
        turns = in_turns(jobs) if workload.ranks > 1 else side_by_side(jobs)
    return list(map(Job.seconds_per_step, jobs, turns)), [job.seconds_to_begin for job in jobs]


def compare(measure, above, below, scale, unit):
    ours, theirs = (f"{median(side, scale).value:.3g} {unit}" for side in (above, below))
    row(measure, f"{ratio(above, below, paired=True):.3f}; {ours} against {theirs}")


def main(names=BY_DEFAULT, pairs=None):
    heading()
    launches = []
    for workload in (WORKLOADS[name] for name in names if name in WORKLOADS):
        steps, begins = zip(*(pair(workload) for _ in range(pairs or workload.pairs)), strict=True)
        if workload.ranks > 1:
            rates = zip(
                *([workload.arguments[-1] / s for s in both] for both in steps), strict=True
            )
            compare(f"{workload.name}, against DDP", *rates, 1e-3, "thousand")
        else:
            compare(f"{workload.name}, against a bare loop", *zip(*steps, strict=True), 1e3, "ms")
            launches += begins
    if launches:
        compare("From the launch to the first step", *zip(*launches, strict=True), 1, "s")
    if "counts" in names:
        for case, (waits, added) in last_report([], "device_counts.py").items():
            row(
                f"A step on the simulated device: {case}",
                f"waits: {waits}; launches added: {added}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, "counts"])
    parser.add_argument("--pairs", type=int, help="of launches, for each comparison")
    args = parser.parse_args()
    main(args.only or BY_DEFAULT, args.pairs)
