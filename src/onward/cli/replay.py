"""Defines `onward replay`, which runs one step of a run again."""

from pathlib import Path

import click

from onward.cli.looking import complete_run, root_option
from onward.debug.replay import replay
from onward.errors import UsageError
from onward.report.progress import ProgressDisplay
from onward.runs.find import find_run
from onward.runs.paths import RunPaths
from onward.runs.sweep import read_membership


@click.command()
@click.argument("run", default="latest", shell_complete=complete_run)
@click.option(
    "--step",
    type=click.IntRange(0),
    required=True,
    metavar="N",
    help="The step that runs while run.step is N.",
)
@click.option(
    "--pdb",
    "debug",
    is_flag=True,
    help="Open the debugger: at the exception if the run failed there, else as the step begins.",
)
@root_option
def command(run: str, step: int, debug: bool, root: Path | None) -> int:
    """Run one step of a run again, and leave the run as it is.

    RUN is a path, a number, a prefix, a name or `latest`, which is the default.
    """
    folder = find_run(run, root, step).absolute()
    if (found := read_membership(folder)) and (found.trial or found.number):
        raise UsageError(
            f"{folder} is one of several runs that its script makes, and the script cannot be "
            "launched for that one alone. Run it by itself with the same values, and replay that."
        )
    return replay(RunPaths(folder), step, debug, ProgressDisplay())
