"""What Onward adds to a step and to a launch, with every guard on.

The peer is a bare loop over a `DataLoader` under plain `python`, or plain DDP under torchrun, on
one thread per process. A machine's speed drifts by more than is to be measured here, so the two
take short turns, each suspended while the other runs. The figure is the ratio of their total times,
so snapshots and logging count. Launches take turns too.

Onward gathers a `TensorDataset`'s batch in one call. The other rows read sample by sample.
"""

import statistics

from benchmarks.measuring import family, heading, launched, onward, row, torchrun

TURNS, PAIRS, LAUNCHES = 10, 4, 9
SMALL = ["--width", 112, "--batch", 40]
LARGE = ["--by-sample", "--width", 1024, "--batch", 416]


def turns(launcher, loop, arguments, stretch):
    """Yields seconds per step over a stretch, and leaves the job suspended in between."""
    options = [loop, *arguments, "--report-every", stretch]
    with launched(launcher, "training.py", *options) as (process, reports):
        next(reports)
        while True:
            began, ended = next(reports), next(reports)  # The stretch before held the pause.
            for member in (members := family(process)):
                member.suspend()
            yield (ended["time"] - began["time"]) / stretch
            for member in members:
                member.resume()


def pair_times(ours, theirs, arguments, stretch):
    both = turns(ours, "onward", arguments, stretch), turns(theirs, "plain", arguments, stretch)
    try:
        return [list(map(next, both)) for _ in range(TURNS)]
    finally:
        for each in both:
            each.close()


def step_times(*how):
    """Over several pairs of launches, since one process differs from the next by some percent."""
    times = [turn for _ in range(PAIRS) for turn in pair_times(*how)]
    return map(statistics.mean, zip(*times, strict=True))


def first_step(launcher, loop):
    with launched(launcher, "training.py", loop) as (process, reports):
        return next(reports)["time"] - process.began


def main():
    heading()
    for name, arguments, stretch, goal in [
        ("small steps from a `TensorDataset`", SMALL, 400, 1.05),
        ("small steps from any other data set", [*SMALL, "--by-sample"], 400, 1.05),
        ("large steps", LARGE, 15, 1.02),
    ]:
        ours, theirs = step_times(onward(), [], arguments, stretch)
        result = f"{ours / theirs:.3f} ({ours * 1000:.2f} ms against {theirs * 1000:.2f} ms)"
        row(f"Time per step, {name}", result, goal, ours / theirs <= goal)

    ours, theirs = step_times(onward("--nproc", 2), torchrun(2), [*LARGE, "--batch", 640], 10)
    result = f"{theirs / ours:.3f} ({ours * 1000:.1f} ms against {theirs * 1000:.1f} ms a step)"
    row("Samples per second on two ranks, against DDP", result, 0.97, theirs / ours >= 0.97)

    times = [(first_step(onward(), "onward"), first_step([], "plain")) for _ in range(LAUNCHES)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    result = f"{ours / theirs:.2f} ({ours:.2f} s against {theirs:.2f} s)"
    row("From the launch to the first step", result, 1.15, ours / theirs <= 1.15)


if __name__ == "__main__":
    main()
