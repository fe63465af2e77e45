"""Whether time grows no faster than the work, and a late resume costs what an early one does.

The steps are empty but for one logged value, so all of their time is Onward's. A resume is timed
from the launch of `onward run` to the script's end one step later, the best of three. State and
tensors are timed as in `benchmarks.snapshots`: from the safe point until the commit.
"""

import tempfile
import time
from pathlib import Path

from benchmarks import snapshots
from benchmarks.measuring import heading, last_report, onward, row

SAMPLES = 2_000_000


def train(folder, steps, samples=SAMPLES):
    began = time.perf_counter()
    report = last_report(onward("--dir", folder), "long_run.py", samples, steps)
    return {**report, "launch": time.perf_counter() - began}


def tenfold(what, small, large):
    result = f"{large / small:.1f} times ({large:.3f} s against {small:.3f} s)"
    row(f"Ten times the {what}", result, "11 times", large / small <= 11)


def main():
    heading()
    with tempfile.TemporaryDirectory(dir=".") as name:
        root = Path(name).absolute()
        train(root / "early", 10)
        short, long = train(root / "short", 100_000), train(root / "late", 1_000_000)
        tenfold("steps", short["seconds"], long["seconds"])
        grown = (long["supervisor"] - short["supervisor"]) / 1e6
        row("The supervisor's memory over those steps", f"{grown:+.1f} MB", "flat", grown < 10)
        few = train(root / "few", 100_000, SAMPLES // 10)
        tenfold("samples, for as many steps", few["seconds"], short["seconds"])
        early, late = (
            min(train(root / run, steps + n)["launch"] for n in (1, 2, 3))
            for run, steps in [("early", 10), ("late", 1_000_000)]
        )
        result = f"{late / early:.2f} ({late:.2f} s against {early:.2f} s)"
        row("A resume at step 1,000,000 against step 10", result, 1.2, late / early <= 1.2)
    base = snapshots.measure(onward(), "onward", 50, 200)["durable"]
    tenfold("state", base, snapshots.measure(onward(), "onward", 500, 200)["durable"])
    tenfold("tensors", base, snapshots.measure(onward(), "onward", 50, 2000)["durable"])


if __name__ == "__main__":
    main()
