"""Defines `onward replay`, which runs one step of a run again."""

from pathlib import Path

import click

from onward.cli.looking import complete_run, root_option
from onward.debug.replay import replay
from onward.report.progress import ProgressDisplay
from onward.runs.find import find_run
from onward.runs.paths import RunPaths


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
    return replay(RunPaths(folder), step, debug, ProgressDisplay())
