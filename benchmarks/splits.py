"""Time that `onward splits` adds between two shards, for small shards and for large ones.

A stand-in trainer notes the clock when it starts and when it has written its checkpoint. A gap
runs from one trainer's end to the next one's start, so it holds the exit and start of Python too.
The peer is a bare loop that launches the same trainer, and what Onward adds is the difference of
the median gaps. The shards are real files, not sparse ones, and the sizes take turns so that a
busy moment of the machine meets both.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks.measuring import heading, median, ratio, row

SHARDS = 3
SMALL = 1 << 10

TRAINER = """
import time
began = time.monotonic()
import os, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert os.path.getsize(flags["--data_path"] + "/train.en.pth")
os.makedirs(flags["--dump_path"], exist_ok=True)
with open(flags["--dump_path"] + "/checkpoint.pth", "w") as checkpoint:
    checkpoint.write("weights")
print([began, time.monotonic()])
"""


def write_corpus(folder: Path, size: int) -> Path:
    for shard in range(SHARDS):
        (folder / f"split{shard}").mkdir(parents=True)
        with (folder / f"split{shard}" / "train.en.pth").open("wb") as file:
            for start in range(0, size, 1 << 20):
                file.write(b"x" * min(1 << 20, size - start))
            file.flush()
            os.fsync(file.fileno())
    return folder


def median_gap(output: str) -> float:
    times = [json.loads(line) for line in output.splitlines()]
    return statistics.median(began - ended for (_, ended), (began, _) in pairwise(times))


def launch(words: list[str], folder: Path) -> str:
    return subprocess.run(words, cwd=folder, check=True, capture_output=True, text=True).stdout


def trainer(data: Path, output: str) -> list[str]:
    return [sys.executable, "train.py", "--data_path", str(data), "--dump_path", output]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256, help="of a large shard")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    bare: list[float] = []  # Like `found`, it has the median gap of each round.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(TRAINER)
        sizes = {"small": SMALL, "large": options.megabytes << 20}
        corpora = {kind: write_corpus(folder / kind, size) for kind, size in sizes.items()}
        found: dict[str, list[float]] = {kind: [] for kind in corpora}
        for number in range(options.rounds):
            alone = trainer(corpora["small"] / "split0", "bare")
            bare.append(median_gap("".join(launch(alone, folder) for _ in range(4 * SHARDS))))
            for kind, data in corpora.items():
                splits = [sys.executable, "-m", "onward", "splits", "--n_reps", "4", "--"]
                output = launch(splits + trainer(data, f"{kind}{number}"), folder)
                found[kind].append(median_gap(output))
    heading()
    for kind, size in [("small", "1 KiB"), ("large", f"{options.megabytes} MiB")]:
        added = median(
            (ours - theirs for ours, theirs in zip(found[kind], bare, strict=True)), 1000
        )
        row(f"Time that `splits` adds between two shards of {size}", added.text(".1f", "ms"))
    growth = ratio(found["large"], found["small"], paired=True)
    row("The gap between large shards, against small ones", f"{growth:.2f}")


if __name__ == "__main__":
    main()
