"""Unchanged Transformers and Lightning scripts: what a step costs, and what a kill does.

The peer is the same script with its library's own checkpoints, under `torchrun --max-restarts`. It
saves as often as 1% of its time allows, which is Onward's share for snapshots.

A kill is timed from the SIGKILL to the end of the first step of the new process, less that step.
The redone steps are added as their expectation, half the interval between two saves: the peer's
interval is too long to sample, and Onward's are counted as they happen.
"""

import os
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import against, heading, launched, ratio, row, torchrun

ONWARD = ["-m", "onward", "run"]
SHARE = 0.01
KILLS = 3


def steps_of(reports):
    return (report for report in reports if "step" in report)


def time_per_step(launcher, script, window):
    """Return the mean over a window of the clock, or from the third step on if that is later."""
    with launched(launcher, script) as (_, reports):
        kept = []
        for report in steps_of(reports):
            if report["step"] >= 3 and report["time"] >= window[0]:
                kept.append(report)
            if len(kept) > 1 and report["time"] >= window[1]:
                return (kept[-1]["time"] - kept[0]["time"]) / (kept[-1]["step"] - kept[0]["step"])
    raise AssertionError("the run ended early; VERBOSE=1 shows why")


def step_times(script, start_up, seconds, pairs):
    """Each pair runs at the same time, a core each, since a machine's speed drifts."""
    ours, plain = [], []
    for _ in range(pairs):
        window = time.monotonic() + start_up, time.monotonic() + start_up + seconds
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(time_per_step, each, script, window) for each in (ONWARD, [])]
        ours.append(jobs[0].result())
        plain.append(jobs[1].result())
    return ours, plain


def kills(launcher, script, arguments, seconds_between):
    """Return the seconds from each kill to a step's end, the steps redone, and the saves' times."""
    gaps, redone, saves, victim, due = [], [], [], None, None
    with launched(launcher, script, *arguments) as (_, reports):
        for report in reports:
            if "save" in report:
                saves.append(report["save"])
            elif victim and report["pid"] != victim["pid"]:
                gaps.append(report["time"] - victim["killed"])
                redone.append(victim["step"] + 1 - report["step"])
                victim, due = None, None
                if len(gaps) == KILLS:
                    return gaps, redone, saves
            elif not victim:
                due = due or report["time"] + seconds_between * (0.6 + 0.4 * len(gaps))
                # The peer is killed just after a save, never in one.
                if report["time"] >= due and (not arguments or report["step"] % arguments[1] == 1):
                    os.kill(report["pid"], signal.SIGKILL)
                    victim = {**report, "killed": time.monotonic()}
    raise AssertionError("the run ended early; VERBOSE=1 shows why")


def compare(name, script, start_up, seconds, pairs, between):
    adapted, plain = step_times(script, start_up, seconds, pairs)
    row(f"{name}: time per step against plain Python", against(adapted, plain, ".3f"))
    step = statistics.mean(plain)

    with ThreadPoolExecutor() as pool:
        ours = pool.submit(kills, ONWARD, script, [], between)
        theirs = pool.submit(kills, torchrun(1), script, ["--save-every", 3 + int(1 / step)], 0)
    (gaps, redone, _), (their_gaps, _, saves) = ours.result(), theirs.result()
    restart, their_restart = (statistics.mean(each) - step for each in (gaps, their_gaps))
    again, their_again = statistics.mean(redone) * step, statistics.median(saves) / SHARE / 2
    lost = [gap + (steps - 1) * step for gap, steps in zip(gaps, redone, strict=True)]
    share = ratio(lost, [gap - step + their_again for gap in their_gaps])
    result = (
        f"{share:.2f}; {restart:.1f} s + {again:.1f} s redone, "
        f"against {their_restart:.1f} s + {their_again:.1f} s"
    )
    row(f"{name}: time lost for each kill against the peer", result)


def main():
    heading()
    if "transformers" not in sys.argv[1:]:
        compare("Lightning", "fit_lightning.py", 12, 6, 3, 3)
    if "lightning" not in sys.argv[1:]:
        compare("DistilGPT2", "fit_transformers.py", 25, 15, 3, 10)


if __name__ == "__main__":
    main()
