"""`onward check`."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from onward.cli._launching import config_options, setting_options
from onward.cli._looking import json_option
from onward.cli._ritm import RitmFlags, function_launch
from onward.config.layers import load_layers
from onward.config.units import format_duration
from onward.debug.check import Check, Verdict
from onward.debug.orders import Point
from onward.errors import FAILED, FINISHED, announce
from onward.jobs.script import script_of
from onward.protocol.target import split_target
from onward.report.check import details, headline
from onward.report.narrator import Narrator
from onward.report.terminal import print_json
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.supervisor.task import Program


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(2),
    default=30,
    metavar="N",
    help="How many steps to compare. Default: 30.",
)
@click.option(
    "--ignore",
    "ignored",
    multiple=True,
    metavar="NAME",
    help="An object or part that may differ, such as run.state/seconds. May be repeated.",
)
@json_option
@setting_options()
@config_options
@click.argument("words", nargs=-1, required=True, metavar="SCRIPT.py[:FUNCTION] [ARGS]...")
def command(
    words: tuple[str, ...],
    steps: int,
    ignored: tuple[str, ...],
    as_json: bool,
    files: tuple[Path, ...],
    overrides: tuple[str, ...],
    **flags: object,
) -> int:
    """Prove that a script resumes exactly, or find what it forgot to track.

    Runs the first steps twice undisturbed and once with kills, and compares the tracked state
    after each. It takes the options of `onward run`, but always works in a temporary folder.
    """
    launch = _launch(Command("script", list(words), os.getcwd()), files, overrides, flags)
    if not Program.for_script(words, launch.command.cwd).uses_onward:
        announce(f"{words[0]} does not seem to use Onward's loop; if so, it will run to its end")
    narrator = Narrator(silent=as_json)

    @contextlib.contextmanager
    def during(title: str) -> Iterator[None]:
        began = time.monotonic()
        with narrator.working(steps):
            yield
        narrator.say((f"ran {title} in {format_duration(time.monotonic() - began)}", "dim"))

    finding = Check(launch, steps, ignored, during, narrator.show).run()
    narrator.verdict(finding.verdict == Verdict.RESUMABLE, headline(finding))
    for line in details(finding):
        narrator.say(line and f"  {line}")
    if as_json:
        print_json(_with_named_points(asdict(finding)))
    return FINISHED if finding.verdict == Verdict.RESUMABLE else FAILED


def _launch(
    asked: Command, files: tuple[Path, ...], overrides: tuple[str, ...], flags: dict[str, object]
) -> Launch:
    if split_target(asked.words[0])[1]:
        none_given = RitmFlags(*(None for _ in fields(RitmFlags)))
        return function_launch(asked, none_given, files, overrides, flags)
    script = script_of(asked)
    return Launch(asked, script, load_layers(script, files, overrides).tree).with_flags(flags)


def _with_named_points(value: Any) -> Any:
    if isinstance(value, Point):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _with_named_points(item) for key, item in value.items()}
    return list(map(_with_named_points, value)) if isinstance(value, list) else value
