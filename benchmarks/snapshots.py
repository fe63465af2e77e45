"""Saving and restoring 1 GiB on the CPU, with one thread: 89 M parameters and AdamW's state.

Onward and its peers take turns, in two processes. Each side has two saves and one restore to warm
up, and then seven of each that count.

A pause is the time between two steps with a save between them. With `use_async_staging`,
`dcp.async_save` returns at once and copies on a thread, so both of its moments are given. Durable
is from the save's start until the files are synced. A restore is that of a fresh fork, from the
page cache or from Onward's memory, in mid-epoch. `torch.load(mmap=True)` leaves the optimizer's
state to be read by the first step, so a second figure includes one write to every tensor.
Memory is the proportional set size of all of a job's processes together.
"""

import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import family, heading, launched, median, onward, ratio, row

TENSORS, MEBIBYTES = 85, 4  # of weights, and twice as many moments
COMPARISONS = [
    ("Pause, against a bare memory copy", "pause", "copy"),
    ("Pause, against `dcp.async_save` until it returns", "pause", "dcp returned"),
    ("Pause, against `dcp.async_save` until the state may change", "pause", "dcp staged"),
    ("Durable on disk, against `dcp.async_save`", "durable", "dcp durable"),
    ("Durable on disk, against `torch.save` and fsync", "durable", "durable"),
    ("Restore, against `torch.load(mmap=True)` and `load_state_dict`", "restore", "restore"),
    ("The same, with the first write to every tensor", "written", "written"),
]


def measure(launcher, side, turns):
    found = defaultdict(list)
    with launched(launcher, "state.py", side, turns, TENSORS, MEBIBYTES) as (process, reports):
        try:
            for report in reports:
                if report.pop("resting", False):
                    report = {"memory": sum(p.memory_full_info().pss for p in family(process))}
                    (turns / f"measured-{side}").touch()
                for name, value in report.items():
                    found[name].append(value)
            assert process.wait() == 0, "the script failed; VERBOSE=1 shows why"
        finally:
            (turns / f"ended-{side}").touch()
    return found


def main():
    with tempfile.TemporaryDirectory() as turns, ThreadPoolExecutor() as threads:
        sides = [onward(), []], ["onward", "peers"], [Path(turns)] * 2
        ours, theirs = threads.map(measure, *sides)
    heading()
    for title, own, peer in COMPARISONS:
        times = (median(side, 1000).text(".0f", "ms") for side in (ours[own], theirs[peer]))
        found = ratio(ours[own], theirs[peer], paired=True)
        row(title, f"{found}: {' against '.join(times)}")
    beyond = ours["memory"][0] - theirs["memory"][0] - 2 * (3 * TENSORS * MEBIBYTES << 20)
    row("Host memory added (one reading)", f"twice the state plus {beyond / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
