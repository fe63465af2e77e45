"""What Onward adds to a step and to a launch, with every guard on.

The peer is a bare loop over a `DataLoader` under plain `python`, or DDP under torchrun at its
quickest: gradients as views of the buckets, and no broadcast of buffers. Both sides have one thread
per process, and read the same data set sample by sample.

A machine's speed drifts by more than is to be measured here, so a pair of launches takes turns,
each suspended while the other runs. Every step of a turn counts, with its snapshots and logging.
These fall due by the clock, so the suspension makes them more frequent, to Onward's cost. One
process also differs from the next, so a whole pair is one sample of the interval.
"""

import argparse
import contextlib
import time
from typing import NamedTuple

import psutil

from benchmarks.measuring import (
    family,
    heading,
    last_report,
    launched,
    median,
    onward,
    ratio,
    row,
    torchrun,
)

WARM_UP, TURNS, SECONDS_A_TURN = 2, 4, 0.6
BY_DEFAULT = ("small", "ranks", "counts")


class Workload(NamedTuple):
    name: str
    ranks: int
    arguments: list
    report_every: int  # steps


WORKLOADS = {
    "small": Workload("Time per small step", 1, ["--width", 112, "--batch", 40], 100),
    "large": Workload("Time per large step", 1, ["--width", 1024, "--batch", 416], 2),
    "ranks": Workload("Samples per second on two ranks", 2, ["--width", 1024, "--batch", 640], 2),
}


class Job:
    """A training that runs only in its turns."""

    def __init__(self, stack, launcher, loop, workload):
        options = [loop, *workload.arguments, "--report-every", workload.report_every]
        process, self._reports = stack.enter_context(launched(launcher, "training.py", *options))
        self._last = next(self._reports)
        self.seconds_to_begin = self._last["time"] - process.began
        self._members = family(process)
        self._suspend()

    def turn(self):
        """Run for a turn, and return how many seconds and steps that was."""
        before, paused = self._last, time.monotonic() - self._suspended_at
        self._signal(psutil.Process.resume)
        while (seconds := self._last["time"] - before["time"] - paused) < SECONDS_A_TURN:
            self._last = next(self._reports)
        self._suspend()
        return seconds, self._last["step"] - before["step"]

    def _suspend(self):
        self._suspended_at = time.monotonic()
        self._signal(psutil.Process.suspend)

    def _signal(self, send):
        for member in reversed(self._members):  # The workers come last in the list.
            with contextlib.suppress(psutil.NoSuchProcess):
                send(member)


def pair(workload):
    """Return for Onward and for the peer the seconds per step, and those to the first step."""
    peer = [*torchrun(workload.ranks), "--monitor-interval=5"] if workload.ranks > 1 else []
    sides = {"onward": onward("--nproc", workload.ranks), "plain": peer}
    with contextlib.ExitStack() as stack:
        jobs = {loop: Job(stack, launcher, loop, workload) for loop, launcher in sides.items()}
        turns = [{loop: job.turn() for loop, job in jobs.items()} for _ in range(WARM_UP + TURNS)]
    turns = turns[WARM_UP:]
    totals = [map(sum, zip(*(turn[loop] for turn in turns), strict=True)) for loop in sides]
    return [seconds / steps for seconds, steps in totals], [jobs[n].seconds_to_begin for n in sides]


def compare(measure, above, below, scale, unit):
    ours, theirs = (f"{median(side, scale).value:.3g} {unit}" for side in (above, below))
    row(measure, f"{ratio(above, below, paired=True):.3f}; {ours} against {theirs}")


def main(names=BY_DEFAULT, pairs=5):
    heading()
    launches = []
    for workload in (WORKLOADS[name] for name in names if name in WORKLOADS):
        steps, begins = zip(*(pair(workload) for _ in range(pairs)), strict=True)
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
    parser.add_argument("--pairs", type=int, default=5, help="of launches, for each comparison")
    args = parser.parse_args()
    main(args.only or BY_DEFAULT, args.pairs)
