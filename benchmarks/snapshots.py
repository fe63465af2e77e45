"""Saving and restoring 1 GiB in 256 tensors, on one thread. Each time is a median of three.

A pause is the time between two steps with a save between them. Durable is from that safe point
until the checkpoint is committed. A restore is from the loop's entry to its first batch, after a
SIGKILL in mid-epoch. Memory is the proportional set size of all the job's processes together.
"""

import statistics
from collections import defaultdict

from benchmarks.measuring import family, heading, launched, onward, row

GIB = 1024


def measure(launcher, loop, mebibytes=GIB, tensors=256):
    found = defaultdict(list)
    with launched(launcher, "state.py", loop, mebibytes, tensors) as (process, reports):
        for report in reports:
            if report.pop("resting", False):
                report = {"memory": sum(p.memory_full_info().pss for p in family(process))}
            for name, value in report.items():
                found[name].append(value)
        assert process.wait() == 0, "the script failed; VERBOSE=1 shows why"
    return {name: statistics.median(values) for name, values in found.items()}


def compare(measure, ours, theirs, goal):
    result = f"{ours / theirs:.2f} ({ours * 1000:.0f} ms against {theirs * 1000:.0f} ms)"
    row(measure, result, goal, ours / theirs <= goal)


def main():
    ours, theirs = measure(onward(), "onward"), measure([], "peers")
    heading()
    compare("Pause per snapshot, against a bare memory copy", ours["pause"], theirs["copy"], 1.2)
    compare("The same, against `dcp.async_save`, cached", ours["pause"], theirs["pause"], 1)
    compare(
        "Durable on disk, against `torch.save` and fsync", ours["durable"], theirs["durable"], 1
    )
    compare("Restore after a kill, against `torch.load`", ours["restore"], theirs["restore"], 1)
    beyond = (ours["memory"] - theirs["memory"] - (2 * GIB << 20)) / 1e6
    row("Host memory added", f"twice the state plus {beyond:.0f} MB", "plus 100 MB", beyond <= 100)


if __name__ == "__main__":
    main()
