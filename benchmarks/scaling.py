"""Whether time grows no faster than the work, and a late resume costs what an early one does.

The steps are empty but for one logged value, so all of their time is Onward's. A resume is timed
from the launch of `onward run` to the script's end one step later. State and tensors are
timed from the safe point until the commit.
"""

import tempfile
import time
from pathlib import Path

from benchmarks.measuring import against, heading, last_report, median, onward, row

SAMPLES = 2_000_000


def train(folder, steps, samples=SAMPLES):
    began = time.perf_counter()
    report = last_report(onward("--dir", folder), "long_run.py", samples, steps)
    return {**report, "launch": time.perf_counter() - began}


def until_durable(mebibytes, tensors):
    return last_report(onward(), "saving.py", mebibytes, tensors)["durable"]


def main(steps=100_000, rounds=4, mebibytes=50):
    heading()
    with tempfile.TemporaryDirectory(dir=".") as name:
        root = Path(name).absolute()
        many, few = [], []
        for number in range(rounds):
            many.append(train(root / f"many{number}", steps))
            few.append(train(root / f"few{number}", steps, SAMPLES // 10))
        short = [report["seconds"] for report in many]
        result = against(short, [report["seconds"] for report in few])
        row("Ten times the samples, for as many steps", result)
        long = train(root / "late", 10 * steps)
        result = f"{long['seconds']:.1f} s, against {min(short):.2f} to {max(short):.2f} s"
        row(f"Ten times the steps, from {steps:,}, in one run", result)
        grown = long["supervisor"] - median(report["supervisor"] for report in many).value
        row("The supervisor's memory over those steps", f"{grown / 1e6:+.1f} MB")
        train(root / "early", 10)
        late, early = [], []
        for more in range(1, rounds + 1):
            late.append(train(root / "late", 10 * steps + more)["launch"])
            early.append(train(root / "early", 10 + more)["launch"])
        row(f"A resume at step {10 * steps:,} against step 10", against(late, early))
    base = until_durable(mebibytes, 200)
    for what, sizes in [("state", (10 * mebibytes, 200)), ("tensors", (mebibytes, 2000))]:
        row(f"Ten times the {what}", against(until_durable(*sizes), base, ".1f", paired=False))


if __name__ == "__main__":
    main()
