"""Leads through the three runs of `onward demo`, and says what each shows."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from onward.config.units import counted, format_duration, format_size
from onward.debug.demo import CAN_CAP, EPOCHS, Demo, DemoResult, Kill, problems
from onward.report.narrator import Narrator
from onward.runs.find import runs_root

_POINTS = 24
_BLOCKS, _PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.-~=*#"


def play_demo(narrator: Narrator, functions: int, root: str | None) -> dict[str, Any]:
    """Make the three runs, tell of each as it happens, and return what `--json` prints."""
    folder = _folder(root)
    demo = Demo(folder, functions, narrator.show)
    _introduce(narrator, functions, demo.steps)
    undisturbed, killed, capped = _three_runs(demo, narrator)
    found = problems(undisturbed, killed, capped)
    _conclude(narrator, killed, capped, found)
    runs = {"undisturbed": undisturbed, "killed": killed, "capped": capped}
    page = _write_page([result.dir for result in runs.values() if result], folder)
    _tell_next_steps(narrator, page, killed)
    facts = {name: result and asdict(result) for name, result in runs.items()}
    return {**facts, "page": page, "problems": found}


def _write_page(runs: list[Path], folder: Path) -> Path:
    from onward.report.page import write_page  # Not at the top: help should not wait for NumPy.

    page = folder / "report.html"
    write_page({run: f"{folder.name}/{run.name}" for run in runs}, page)
    return page


def _folder(root: str | None) -> Path:
    runs = runs_root({}, root)
    nearest = next(folder for folder in (runs, *runs.parents) if folder.exists())
    if not root and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        runs = Path(tempfile.mkdtemp(prefix="onward-"))
    return runs / "demo"


def _three_runs(demo: Demo, narrator: Narrator) -> tuple[DemoResult, DemoResult, DemoResult | None]:
    _heading(narrator, "1. Undisturbed")
    with narrator.working(demo.steps):
        undisturbed = demo.undisturbed()
    _tell_training(narrator, undisturbed)
    _tell_weights(narrator, undisturbed)

    _heading(narrator, "2. Killed again and again")
    with narrator.working(demo.steps):
        killed = demo.killed(partial(_tell_kill, narrator))
    _tell_training(narrator, killed)
    _tell_weights(narrator, killed)
    if not CAN_CAP:
        return undisturbed, killed, None

    _heading(narrator, "3. With too little memory for the largest batches")
    _tell_cap(narrator, undisturbed.tight_cap, undisturbed)
    with narrator.working(demo.steps):
        capped = demo.capped(undisturbed.tight_cap)
    _tell_splits(narrator, capped)
    _tell_training(narrator, capped)
    return undisturbed, killed, capped


def _introduce(narrator: Narrator, functions: int, steps: int) -> None:
    narrator.say(("Onward", "bold"), " runs a training job to its end.")
    narrator.say(f"A small language model learns {functions:,} functions of Python's library,")
    narrator.say(f"byte by byte, in {steps:,} steps. It does so three times.")


def _heading(narrator: Narrator, text: str) -> None:
    narrator.say()
    narrator.say((text, "bold"))


def _tell_kill(narrator: Narrator, kill: Kill) -> None:
    cost = f"{format_duration(kill.seconds_lost)}, with {counted(kill.steps_lost, 'step')} redone"
    narrator.say(_label("SIGKILL", "red"), f"at step {kill.step:,} cost {cost}")


def _tell_training(narrator: Narrator, result: DemoResult) -> None:
    means = _means(result.losses)
    curve = sparkline(means, _BLOCKS if narrator.has_unicode else _PLAIN_BLOCKS)
    narrator.say(_label("loss"), f"{means[0]:.2f} ", (curve, "cyan"), f" {means[-1]:.2f}")
    narrator.say(_label("time"), format_duration(result.seconds))


def _tell_weights(narrator: Narrator, result: DemoResult) -> None:
    narrator.say(_label("weights"), (result.weights, "yellow"))


def _tell_cap(narrator: Narrator, cap: int, free: DemoResult) -> None:
    narrator.say(
        _label("cap"), f"{format_size(cap)}; the first run took {format_size(free.busiest_memory)}"
    )


def _tell_splits(narrator: Narrator, result: DemoResult) -> None:
    narrator.say(
        _label("memory"),
        f"ran out {counted(result.allocator_failures, 'time')}; "
        f"{counted(result.split_batches, 'batch', 'batches')} split to fit",
    )
    narrator.say(
        _label("samples"),
        f"{result.samples_trained:,} of {result.samples:,} trained on, "
        f"once in each of {EPOCHS} epochs",
    )


def _conclude(
    narrator: Narrator, killed: DemoResult, capped: DemoResult | None, problems: Sequence[str]
) -> None:
    narrator.say()
    for problem in problems:
        narrator.verdict(False, problem)
    if problems:
        return
    lost = format_duration(sum(kill.seconds_lost for kill in killed.kills))
    kills = counted(len(killed.kills), "kill")
    narrator.verdict(True, f"{kills} cost {lost} in all. The weights are the same, bit for bit.")
    if capped and capped.allocator_failures:
        narrator.verdict(True, "Memory ran out, and every sample was trained on all the same.")
    else:
        narrator.say("This system does not enforce the memory cap, so nothing had to be split.")


def _tell_next_steps(narrator: Narrator, page: Path, killed: DemoResult) -> None:
    run = min(str(killed.dir), os.path.relpath(killed.dir), key=len)
    narrator.say()
    narrator.say("Curves and incidents:  ", (page.as_uri(), "bold"))
    narrator.say("One run's story:       ", (f"onward show {shlex.quote(run)}", "bold"))
    narrator.say("Your own script:       ", ("onward check train.py", "bold"))


def sparkline(values: Sequence[float], blocks: str) -> str:
    """Draw values as one character each, from `blocks` in rising order."""
    low, span = min(values), max(values) - min(values) or 1
    return "".join(blocks[round((value - low) / span * (len(blocks) - 1))] for value in values)


def _means(values: Sequence[float]) -> list[float]:
    """Average neighbouring steps, since a single batch's loss is noisy."""
    points = min(_POINTS, len(values))
    edges = [len(values) * number // points for number in range(points + 1)]
    return [fmean(values[edges[number] : edges[number + 1]]) for number in range(points)]


def _label(text: str, style: str = "dim") -> tuple[str, str]:
    return f"  {text:<9}", style
