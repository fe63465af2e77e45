"""How fast runs can be looked at.

`onward ls` lists 1,000 run folders, once with 10 logged steps in each and once with a million
(hard links to one file). One run in ten claims to be running, so its process is looked up. The
peer is `python -c "import torch"`. `onward report` draws one run of 100,000 steps and one of a
million, with three noisy curves and 20 one-step spikes; the spikes are then looked for in the
page. Each time is that of a whole command, the best of three, with a warm file cache.
"""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from onward.runs.paths import RunPaths
from onward.runs.record import Command, Record

SPIKES = 20


def seconds(*words: object, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return min(times)


def write_metrics(path: Path, steps: int) -> dict[int, float]:
    """Returns the spikes of the loss, by step."""
    draw = random.Random(0)
    spikes = {(2 * n + 1) * steps // (2 * SPIKES): 10.0 + n for n in range(SPIKES)}
    with path.open("w") as file:
        for step in range(steps):
            loss = spikes.get(step, 1 / (1 + 9 * step / steps) + draw.random() / 10)
            row = {"train/loss": loss, "train/accuracy": draw.random(), "train/lr": 1 / (step + 9)}
            file.write(json.dumps({"step": step, **row}) + "\n")
    return spikes


def make_runs(root: Path, count: int, metrics: Path, steps: int) -> None:
    for number in range(count):
        paths = RunPaths(root / f"model-{number % 10}" / f"{number // 10:03d}")
        paths.logs.mkdir(parents=True)
        record = Record(
            Command("script", ["train.py"], str(root)),
            created=time.time(),
            state="finished" if number % 10 else "running",
            step=steps,
            best={"metric": "train/loss", "value": 0.1, "step": steps},
            host=socket.gethostname(),
            pid=os.getpid(),
            updated=time.time(),
        )
        paths.record.write_bytes(record.render())
        os.link(metrics, paths.metrics)


def spikes_in(page: Path, spikes: dict[int, float]) -> int:
    facts = re.search(r'application/json">(.*?)</script>', page.read_text("utf-8"))
    assert facts
    points = json.loads(facts[1])["runs"][0]["curves"][0]["points"]
    return len(spikes.items() & set(zip(points["x"], points["y"], strict=True)))


def print_row(measure: str, result: str, goal: str, met: bool) -> None:
    print(f"| {measure} | {result} | {goal} | {'met' if met else 'missed'} |")


def main(runs: int = 1000, steps: int = 1_000_000, repeats: int = 3) -> None:
    print("| Measure | Result | Goal | |\n|---|---|---|---|")
    torch = seconds("-c", "import torch", repeats=repeats)
    with tempfile.TemporaryDirectory() as name:
        folder, spikes = Path(name), {}
        for length in (10, steps // 10, steps):
            spikes = write_metrics(metrics := folder / f"{length}.jsonl", length)
            make_runs(folder / str(length), runs, metrics, length)
        for length in (10, steps):
            took = seconds("-m", "onward", "ls", "--root", folder / str(length), repeats=repeats)
            print_row(
                f"`onward ls`, {runs:,} runs of {length:,} steps",
                f"{took:.2f} s, {took / torch:.2f} of `import torch` ({torch:.2f} s)",
                "below 0.5",
                took < torch / 2,
            )
        page = folder / "page.html"
        short, long = (
            seconds("-m", "onward", "report", run, "-o", page, repeats=repeats)
            for run in (folder / str(n) / "model-0" / "000" for n in (steps // 10, steps))
        )
        size, kept = page.stat().st_size / 1e6, spikes_in(page, spikes)
    print_row(
        f"`onward report`, the page for {steps:,} steps",
        f"{size:.1f} MB, with {kept} of {len(spikes)} spikes",
        "below 10 MB, with all",
        size < 10 and kept == len(spikes),
    )
    print_row(
        f"`onward report`, {steps:,} steps against {steps // 10:,}",
        f"{long / short:.1f} times ({long:.1f} s against {short:.1f} s)",
        "at most 12",
        long <= 12 * short,
    )


if __name__ == "__main__":
    main()
