"""Defines `onward show`, which summarises one run."""

from pathlib import Path

import click

from onward.cli.looking import complete_run, json_option, locate, root_option
from onward.report.terminal import print_json, print_lines


@click.command()
@click.argument("run", default="latest", shell_complete=complete_run)
@click.option(
    "-a", "--all", "everything", is_flag=True, help="Every incident, traceback and checkpoint."
)
@root_option
@json_option
def command(run: str, everything: bool, root: Path | None, as_json: bool) -> None:
    """Tell how a run stands, how it learns, and what has happened to it.

    RUN is a path, a number, a prefix, a name or `latest`, which is the default.
    """
    # Not at the top: help and completion should not wait for NumPy.
    from onward.report.details import read_details
    from onward.report.summary import summary_lines

    details = read_details(*locate(run, root))
    if as_json:
        print_json(details.facts())
    else:
        print_lines(summary_lines(details, everything))
