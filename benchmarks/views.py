"""How fast runs can be looked at.

`onward ls` lists 1,000 run folders, once with 10 logged steps in each and once with a million
(hard links to one file). One run in ten claims to be running, so its process is looked up. The
peer is `python -c "import torch"`. `onward report` draws one run of 100,000 steps and one of a
million, with three noisy curves and 20 one-step spikes; the spikes are then looked for in the
page. Each time is that of a whole command, with a warm file cache, and the commands take turns.
"""

import json
import os
import random
import re
import socket
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import against, heading, row, seconds
from onward.config.layers import dump
from onward.runs.paths import RunPaths
from onward.runs.record import Command, Record

SPIKES = 20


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
        sections = {f"part{n}": {f"key{k}": k for k in range(12)} for n in range(5)}
        sections["part0"] |= {"lr": 1 / (number + 1), "depth": number % 7}
        paths.config.write_text(dump(sections))
        os.link(metrics, paths.metrics)


def spikes_in(page: Path, spikes: dict[int, float]) -> int:
    facts = re.search(r'application/json">(.*?)</script>', page.read_text("utf-8"))
    assert facts
    points = json.loads(facts[1])["runs"][0]["curves"][0]["points"]
    return len(spikes.items() & set(zip(points["x"], points["y"], strict=True)))


def in_turns(repeats: int, *commands: list[object]) -> list[tuple[float, ...]]:
    """Return each command's times."""
    rounds = [[seconds(*words) for words in commands] for _ in range(repeats)]
    return list(zip(*rounds, strict=True))


def main(runs: int = 1000, steps: int = 1_000_000, repeats: int = 5) -> None:
    heading()
    with tempfile.TemporaryDirectory() as name:
        folder, spikes = Path(name), {}
        for length in (10, steps // 10, steps):
            spikes = write_metrics(metrics := folder / f"{length}.jsonl", length)
            make_runs(folder / str(length), runs, metrics, length)
        listings = (["-m", "onward", "ls", "--root", folder / str(n)] for n in (10, steps))
        torch, *listed = in_turns(repeats, ["-c", "import torch"], *listings)
        for length, times in zip((10, steps), listed, strict=True):
            measure = f"`onward ls`, {runs:,} runs of {length:,} steps, against `import torch`"
            row(measure, against(times, torch))
        page = folder / "page.html"
        drawn = (folder / str(n) / "model-0" / "000" for n in (steps // 10, steps))
        reports = (["-m", "onward", "report", run, "-o", page] for run in drawn)
        short, long = in_turns(repeats, *reports)
        size, kept = page.stat().st_size / 1e6, spikes_in(page, spikes)
    result = f"{size:.1f} MB, with {kept} of {len(spikes)} spikes"
    row(f"`onward report`, the page for {steps:,} steps", result)
    row(f"`onward report`, {steps:,} steps against {steps // 10:,}", against(long, short, ".1f"))


if __name__ == "__main__":
    main()
