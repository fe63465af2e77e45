"""What a kill costs, beside torchrun.

Both train the same small network. torchrun has its quickest settings (a monitor interval of 10 ms
and a fresh store for each attempt), and its script saves every 100 steps. A restart is timed from
the SIGKILL of the last rank to the end of the new process's first step; the figure is the median.
"""

import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import heading, last_report, launched, onward, row, torchrun

PLAIN = ["plain", "--save-every", 100]


def restart_times(launcher, arguments, kills):
    """Also returns the script's last report, if it runs to its end."""
    times, killed, killed_at, steps, last = [], None, None, 0, None
    with launched(launcher, "training.py", *arguments) as (_, reports):
        for last in reports:
            if last["pid"] == killed:
                continue
            if killed_at:
                times.append(last["time"] - killed_at)
                killed_at, steps = None, 0
            steps += 1
            if len(times) == kills and "--steps" not in arguments:
                break
            if len(times) < kills and steps == 30 + 7 * (len(times) % 5):
                killed, killed_at = last["pid"], time.monotonic()
                os.kill(killed, signal.SIGKILL)
    return times, last


def compare(measure, goal, ours, theirs):
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    result = f"{theirs / ours:.1f} times faster ({ours * 1000:.0f} ms against {theirs:.2f} s)"
    row(measure, result, f"{goal} times", theirs / ours >= goal)


def steps_per_second(launcher, arguments, seconds, kill_every=None):
    """From the first step on. Steps that a kill has undone do not count."""
    with launched(launcher, "training.py", *arguments, "--report-every", 10) as (_, reports):
        first = next(reports)
        next_kill = first["time"] + (kill_every or 2 * seconds) / 2
        for report in reports:
            if report["time"] >= first["time"] + seconds:
                return (report["step"] - first["step"]) / (report["time"] - first["time"])
            if kill_every and report["time"] >= next_kill:
                os.kill(report["pid"], signal.SIGKILL)
                next_kill += kill_every
    raise AssertionError("the run ended early; VERBOSE=1 shows why")


def one_rank():
    for workers, goal in [(0, 25), (2, 10)]:
        ours, _ = restart_times(onward(), ["onward", "--workers", workers], 15)
        theirs, _ = restart_times(torchrun(1), [*PLAIN, "--workers", workers], 3)
        compare(f"SIGKILL to the next finished step, {workers} loader workers", goal, ours, theirs)


def two_ranks():
    two, arguments = onward("--nproc", 2), ["onward", "--steps", 3000]
    ours, last = restart_times(two, arguments, 50)
    theirs, _ = restart_times(torchrun(2), PLAIN, 3)
    compare("The same for one of two ranks", 10, ours, theirs)
    same = last.get("weights") == last_report(two, "training.py", *arguments)["weights"]
    result = f"{len(ours)} of 50, {'the same' if same else 'other'} weights"
    row("Recoveries of two ranks", result, "50, the same", same and len(ours) == 50)


def share_kept(launcher, arguments):
    """The two runs go on at the same time, a core each, since a machine's speed drifts."""
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(steps_per_second, launcher(), arguments, 60, n) for n in (5, None)]
    return jobs[0].result() / jobs[1].result()


def throughput():
    ours, theirs = share_kept(onward, ["onward"]), share_kept(lambda: torchrun(1), PLAIN)
    result = f"{ours:.0%} (torchrun: {theirs:.0%})"
    row("Throughput with a SIGKILL every 5 s", result, "90%", ours >= 0.9)


def main():
    heading()
    one_rank()
    two_ranks()
    throughput()


if __name__ == "__main__":
    main()
