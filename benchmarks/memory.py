"""Training under a memory cap that about one batch in twenty exceeds.

An epoch is 2,000 batches of eight point clouds, whose sizes are log-normal. The cap is a real
limit on the process: what it holds at its first step, plus the least room in which a batch at the
95th percentile fits. The peers are
Accelerate's `find_executable_batch_size`, which starts over with a smaller batch, and a loop that
drops each batch that fails. Rates are per second of the process's CPU time.

The tensors are small, to keep this short. So glibc is told to map each on its own, as it does by
itself from 32 MiB up. With MALLOC_MMAP_THRESHOLD_=33554432, holes in the heap take up the room.
"""

import os

from benchmarks.measuring import heading, last_report, onward, row


def main():
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "65536")
    cap = last_report([], "clouds.py", "find", 0)["room"]
    free, ours = (last_report(onward(), "clouds.py", "onward", size) for size in (0, cap))
    dropping, shrinking = (last_report([], "clouds.py", w, cap) for w in ("dropping", "shrinking"))

    def beside(key, shown):
        ours_, first, second = (shown(found[key]) for found in (ours, dropping, shrinking))
        return f"{ours_} (dropping: {first}; Accelerate: {second})"

    heading()
    row("Samples lost", beside("lost", str), 0, ours["lost"] == 0)
    row("Out-of-memory errors in 2,000 steps", beside("errors", str), 15, ours["errors"] <= 15)
    share = beside("rate", lambda rate: f"{rate / free['rate']:.2f}")
    row("Samples per second, as a share of no cap", share, 0.9, ours["rate"] >= 0.9 * free["rate"])
    row("Batches split", f"{ours['split']}; Accelerate ends at {shrinking['batch_size']} a batch")


if __name__ == "__main__":
    main()
