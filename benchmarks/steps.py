"""What Onward adds to a step and to a launch, with every guard on.

The peer is a bare loop over a `DataLoader` under plain `python`, or plain DDP under torchrun. The
two take turns, three launches each, on one thread per process. Each launch gives the median of
its times over stretches of steps, each long enough to hold snapshots, and the best launch counts.
Onward gathers a `TensorDataset`'s batch in one call, so the other rows use a subclass of it.
"""

import itertools
import statistics

from benchmarks.measuring import heading, launched, onward, row, torchrun

LAUNCHES = 3


def measure(launcher, loop, arguments, stretch):
    """Seconds per step."""
    options = [loop, *arguments, "--steps", 7 * stretch, "--report-every", stretch]
    with launched(launcher, "training.py", *options) as (_, reports):
        times = [report["time"] for report in itertools.islice(reports, 7)]
    return statistics.median(b - a for a, b in itertools.pairwise(times)) / stretch


def first_step(launcher, loop):
    with launched(launcher, "training.py", loop) as (process, reports):
        return next(reports)["time"] - process.began


def in_turns(ours, theirs):
    times = [(ours(), theirs()) for _ in range(LAUNCHES)]
    return [min(column) for column in zip(*times, strict=True)]


def main():
    heading()
    for name, arguments, stretch, goal in [
        ("small steps from a `TensorDataset`", [], 400, 1.05),
        ("small steps from any other data set", ["--by-sample"], 400, 1.05),
        ("large steps", ["--by-sample", "--width", 1024, "--batch", 640], 10, 1.02),
    ]:
        ours, theirs = in_turns(
            lambda: measure(onward(), "onward", arguments, stretch),  # noqa: B023
            lambda: measure([], "plain", arguments, stretch),  # noqa: B023
        )
        result = f"{ours / theirs:.3f} ({ours * 1000:.2f} ms against {theirs * 1000:.2f} ms)"
        row(f"Time per step, {name}", result, goal, ours / theirs <= goal)

    arguments = ["--by-sample", "--width", 1024, "--batch", 1024]
    ours, theirs = in_turns(
        lambda: measure(onward("--nproc", 2), "onward", arguments, 10),
        lambda: measure(torchrun(2), "plain", arguments, 10),
    )
    result = f"{theirs / ours:.3f} ({ours * 1000:.1f} ms against {theirs * 1000:.1f} ms a step)"
    row("Samples per second on two ranks, against DDP", result, 0.97, theirs / ours >= 0.97)

    ours, theirs = in_turns(lambda: first_step(onward(), "onward"), lambda: first_step([], "plain"))
    result = f"{ours / theirs:.2f} ({ours:.2f} s against {theirs:.2f} s)"
    row("From the launch to the first step", result, 1.15, ours / theirs <= 1.15)


if __name__ == "__main__":
    main()
