"""Defines `onward check`, which proves that a script resumes exactly."""

import os
from pathlib import Path

import click

from onward.cli.launching import config_options, function_launcher, setting_options
from onward.cli.looking import json_option
from onward.debug.check import Check, Verdict
from onward.debug.check_report import as_facts, tell_verdict
from onward.errors import FAILED, FINISHED, announce
from onward.format import JobKind
from onward.jobs.launches import script_launch
from onward.protocol.target import calls_fit, split_target
from onward.report.narrator import Narrator
from onward.report.terminal import print_json
from onward.runs.record import Command
from onward.supervisor.task import Program


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(2),
    default=30,
    metavar="N",
    help="How many steps of each loop to compare; passes are cut to a third. Default: 30.",
)
@click.option(
    "--ignore",
    "ignored",
    multiple=True,
    metavar="NAME",
    help="An object, part, variable or file that may differ. May be repeated.",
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

    Runs three short epochs of each loop, twice undisturbed and once with kills, and compares the
    tracked state, the variables and the files in run.dir. It takes the options of `onward run`,
    but always works in a temporary folder.
    """
    asked = Command(JobKind.SCRIPT, list(words), os.getcwd())
    if split_target(words[0])[1]:
        launch = function_launcher().launch(asked, files, overrides, flags, own={})
    else:
        launch = script_launch(asked, files, overrides).with_flags(flags)
    may_fit = launch.script and calls_fit(launch.script)
    if not (may_fit or Program.for_script(words, asked.cwd).uses_onward):
        announce(f"{words[0]} does not seem to use Onward's loop; if so, it will run to its end")
    narrator = Narrator(silent=as_json)
    result = Check(launch, steps, ignored, narrator).run()
    tell_verdict(narrator, result)
    if as_json:
        print_json(as_facts(result))
    return FINISHED if result.verdict == Verdict.RESUMABLE else FAILED
