"""Defines `onward demo`, which shows a training survive kills and too little memory."""

import click

from onward.cli.looking import json_option
from onward.debug.demo_story import play_demo
from onward.errors import FAILED, FINISHED
from onward.report.narrator import Narrator
from onward.report.terminal import print_json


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
    """See a training survive kills and too little memory, in about half a minute.

    Exits with 1 if the kills change the weights, or if a sample is lost.
    """
    facts = play_demo(Narrator(silent=as_json), functions, root)
    if as_json:
        print_json(facts)
    return FAILED if facts["problems"] else FINISHED
