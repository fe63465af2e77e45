"""What a kill costs, beside torchrun.

torchrun has its quickest settings: a monitor interval of 10 ms and a fresh store for each attempt.
Both sides are killed equally often, one after the other. For the large model (`scripts/large.py`)
a restart is timed from the SIGKILL to the start of the new process's first step. For the small
network it is timed to the end of that step, so that starting loader workers counts, and torchrun's
script saves every 100 steps.
"""

import contextlib
import itertools
import os
import signal
import sys
import time

from benchmarks.measuring import (
    SWAP_EVERY,
    Progress,
    heading,
    last_report,
    launched,
    mean,
    median,
    onward,
    ratio,
    row,
    swapping_cores,
    torchrun,
)

PLAIN = ["plain", "--save-every", 100]
KILLS = 8
KILL_EVERY, PERIODS = 5, 20  # seconds, and how many such periods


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


def share_kept(launcher, arguments, periods):
    """A killed and an undisturbed run go on at the same time, on cores that they keep swapping.

    Each period ends just before a kill, so it holds one whole restart and its redone steps.
    """
    with contextlib.ExitStack() as stack:
        options = ["training.py", *arguments, "--report-every", 10]
        launches = [stack.enter_context(launched(launcher(), *options)) for _ in range(2)]
        runs = killed, _ = [Progress(reports) for _, reports in launches]
        pids = [run.pid for run in runs]
        stack.enter_context(swapping_cores(pids))
        moments = [time.monotonic() + KILL_EVERY * (number + 1) for number in range(periods + 1)]
        for moment in moments:
            while (left := moment - time.monotonic()) > 0:
                pids[0] = killed.pid
                time.sleep(min(left, SWAP_EVERY))
            killed.step_at(moment)
            os.kill(killed.pid, signal.SIGKILL)
        steps = [[run.step_at(moment) for moment in moments] for run in runs]
    gains = ([b - a for a, b in itertools.pairwise(marks)] for marks in steps)
    return mean([kept / whole for kept, whole in zip(*gains, strict=True)])


def throughput():
    ours = share_kept(onward, ["onward"], PERIODS)
    theirs = share_kept(lambda: torchrun(1), PLAIN, PERIODS)
    row("Throughput with a SIGKILL every 5 s", f"{ours:.1%}; torchrun {theirs:.1%}")


def main(names):
    heading()
    for measure in (large_model, small_network, two_ranks, throughput):
        if measure.__name__ in names or not names:
            measure()


if __name__ == "__main__":
    main(sys.argv[1:])
