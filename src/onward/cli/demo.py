"""`onward demo`."""

import os
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from onward.cli._looking import json_option
from onward.debug.demo import CAN_CAP, Demo, Outcome, problems
from onward.errors import FAILED, FINISHED
from onward.report import demo as story
from onward.report.narrator import Narrator
from onward.report.terminal import print_json
from onward.runs.find import runs_root


@click.command()
@click.option(
    "--functions",
    type=click.IntRange(100, 4000),
    default=640,
    metavar="N",
    help="How many functions to train on, from 100 to 4000. Default: 640.",
)
@click.option("--root", metavar="PATH", help="Where numbered runs go. Default: runs.")
@json_option
def command(functions: int, root: str | None, as_json: bool) -> int:
    """See a training survive kills and too little memory, in about a minute.

    Exits with 1 if the kills change the weights, or if a sample is lost.
    """
    narrator = Narrator(silent=as_json)
    folder = _folder(root)
    demo = Demo(folder, functions, narrator.show)
    story.introduce(narrator, functions, demo.steps)
    undisturbed, killed, capped = _three_runs(demo, narrator)
    found = problems(undisturbed, killed, capped)
    story.conclude(narrator, killed, capped, found)
    runs = {"undisturbed": undisturbed, "killed": killed, "capped": capped}
    page = _write_page([outcome.dir for outcome in runs.values() if outcome], folder)
    story.point_onward(narrator, page, killed)
    if as_json:
        facts = {name: outcome and asdict(outcome) for name, outcome in runs.items()}
        print_json({**facts, "page": page, "problems": found})
    return FAILED if found else FINISHED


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


def _three_runs(demo: Demo, narrator: Narrator) -> tuple[Outcome, Outcome, Outcome | None]:
    story.heading(narrator, "1. Undisturbed")
    with narrator.working(demo.steps):
        undisturbed = demo.undisturbed()
    story.tell_training(narrator, undisturbed)
    story.tell_weights(narrator, undisturbed)

    story.heading(narrator, "2. Killed again and again")
    with narrator.working(demo.steps):
        killed = demo.killed(partial(story.tell_kill, narrator))
    story.tell_training(narrator, killed)
    story.tell_weights(narrator, killed)
    if not CAN_CAP:
        return undisturbed, killed, None

    story.heading(narrator, "3. With too little memory for the largest batches")
    story.tell_cap(narrator, undisturbed.tight_cap, undisturbed)
    with narrator.working(demo.steps):
        capped = demo.capped(undisturbed.tight_cap)
    story.tell_splits(narrator, capped)
    story.tell_training(narrator, capped)
    return undisturbed, killed, capped
