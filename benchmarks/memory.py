"""Training under a memory cap that about one batch in twenty exceeds.

An epoch is 2,000 batches of eight point clouds, whose sizes are log-normal. The cap is a real
limit on the process: what it holds at its first step, plus the least room in which a batch at the
95th percentile fits. A restart gets the same cap, and its time counts. The peers are Accelerate's
`find_executable_batch_size`, which starts over with a smaller batch, and a loop that drops each
batch that fails. Onward begins with glibc's default settings. The peers are told to map each tensor
on its own, as holes in the heap would take up their room.

Two runs go on at a time, a core each. The counts are the highest of the rounds. The network twice
as wide has one round, and so no rates.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import heading, last_report, onward, ratio, row

WIDTH = 256
WAYS = {"Onward": "onward", "dropping": "dropping", "Accelerate": "shrinking"}


def train(way, room, width):
    return last_report(onward() if way == "onward" else [], "clouds.py", way, room, width)


def compare(width, rounds):
    room = train("find", 0, width)["room"]
    jobs = {name: (way, room, width) for name, way in WAYS.items()}
    if rounds > 1:
        jobs["no cap"] = "onward", 0, width
    with ThreadPoolExecutor(2) as pool:
        found = [{name: pool.submit(train, *jobs[name]) for name in jobs} for _ in range(rounds)]

    def each(name, key):
        return [reports[name].result()[key] for reports in found]

    for measure, key in [("samples lost, of 16,000", "lost"), ("out-of-memory errors", "errors")]:
        counts = (f"{name}: {max(each(name, key)):,}" for name in WAYS)
        row(f"Width {width}: {measure}", "; ".join(counts))
    split, restarts = max(each("Onward", "split")), max(each("Onward", "restarts"))
    row(f"Width {width}: batches that Onward splits; its restarts", f"{split:,}; {restarts}")
    row(f"Width {width}: Accelerate's last batch size", min(each("Accelerate", "batch_size")))
    if rounds > 1:
        free = each("no cap", "rate")
        shares = (f"{name}: {ratio(each(name, 'rate'), free, paired=True):.2f}" for name in WAYS)
        row(f"Width {width}: samples per second, against Onward with no cap", "; ".join(shares))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    heading()
    compare(WIDTH, parser.parse_args().rounds)
    compare(2 * WIDTH, 1)


if __name__ == "__main__":
    main()
