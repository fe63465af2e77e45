"""What a kill costs, beside torchrun.

torchrun has its quickest settings: a monitor interval of 10 ms and a fresh store for each attempt.
Both sides are killed equally often, one after the other. For the large model (`scripts/large.py`)
a restart is timed from the SIGKILL to the start of the new process's first step. For the small
network it is timed to the end of that step, so that starting loader workers counts, and torchrun's
script saves every 100 steps.
"""

import itertools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import (
    heading,
    last_report,
    launched,
    median,
    onward,
    ratio,
    row,
    torchrun,
)

PLAIN = ["plain", "--save-every", 100]
KILLS = 8
KILL_EVERY, WINDOWS = 5, 10  # seconds, and how many such periods


def restart_times(launcher, script, arguments, kills, patience, threads=1):
    """Kill each process once `patience(kills so far)` of its reports have come.

    Also returns the script's last report, if it runs to its end.
    """
    times, killed, killed_at, steps, last = [], None, None, 0, None
    with launched(launcher, script, *arguments, threads=threads) as (_, reports):
        for last in reports:
            if last["pid"] == killed:
                continue
            if killed_at:
                times.append(last["time"] - killed_at)
                killed_at, steps = None, 0
            steps += 1
            if len(times) == kills and "--steps" not in arguments:
                break
            if len(times) < kills and steps == patience(len(times)):
                killed, killed_at = last["pid"], time.monotonic()
                os.kill(killed, signal.SIGKILL)
    assert len(times) == kills, "the run ended early; VERBOSE=1 shows why"
    return times, last


def small_restarts(launcher, arguments, kills=KILLS):
    return restart_times(launcher, "training.py", arguments, kills, lambda n: 200 + 17 * (n % 5))


def compare(measure, ours, theirs):
    times = f"{median(ours, 1000).text('.0f', 'ms')} against {median(theirs).text('.2f', 's')}"
    row(measure, f"{ratio(theirs, ours).text('.1f', 'times faster')}; {times}")


def large_model():
    ours, theirs = (
        restart_times(launcher, "large.py", [loop], KILLS, lambda n: 2 if n else 6, threads=2)[0]
        for launcher, loop in [(onward(), "onward"), (torchrun(1), "plain")]
    )
    compare("SIGKILL to the start of the next step: 80 M parameters, 5 s of set-up", ours, theirs)


def small_network():
    for workers in (0, 2):
        ours, _ = small_restarts(onward(), ["onward", "--workers", workers])
        theirs, _ = small_restarts(torchrun(1), [*PLAIN, "--workers", workers])
        compare(
            f"SIGKILL to the end of the next step: small network, {workers} workers", ours, theirs
        )


def two_ranks():
    two, arguments = onward("--nproc", 2), ["onward", "--steps", 2500]
    ours, last = small_restarts(two, arguments)
    compare("The same for one of two ranks", ours, small_restarts(torchrun(2), PLAIN)[0])
    same = last.get("weights") == last_report(two, "training.py", *arguments)["weights"]
    row("Two ranks after those kills", f"{'the same' if same else 'other'} weights")


def gains(launcher, arguments, start, is_killed):
    """Return the steps gained in each period. A run that is killed is so in the middle of each."""
    marks, step, kill_at = [], 0, start + KILL_EVERY / 2
    with launched(launcher, "training.py", *arguments, "--report-every", 10) as (_, reports):
        for report in reports:
            while report["time"] >= start + KILL_EVERY * len(marks):
                marks.append(step)
            step = report["step"]
            if len(marks) > WINDOWS:
                return [b - a for a, b in itertools.pairwise(marks[: WINDOWS + 1])]
            if is_killed and report["time"] >= kill_at:
                os.kill(report["pid"], signal.SIGKILL)
                kill_at += KILL_EVERY
    raise AssertionError("the run ended early; VERBOSE=1 shows why")


def share_kept(launcher, arguments):
    """A killed and an undisturbed run go on at the same time, since a machine's speed drifts."""
    start = time.monotonic() + 15  # by when both have been launched
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(gains, launcher(), arguments, start, kill) for kill in (True, False)]
    return median(a / b for a, b in zip(*(job.result() for job in jobs), strict=True))


def throughput():
    ours, theirs = share_kept(onward, ["onward"]), share_kept(lambda: torchrun(1), PLAIN)
    row("Throughput with a SIGKILL every 5 s", f"{ours:.1%}; torchrun {theirs:.1%}")


def main(names):
    heading()
    for measure in (large_model, small_network, two_ranks, throughput):
        if measure.__name__ in names or not names:
            measure()


if __name__ == "__main__":
    main(sys.argv[1:])
