"""Defines `onward diff`, which compares two runs."""

from pathlib import Path

import click

from onward.cli.looking import complete_run, json_option, locate, root_option
from onward.report.terminal import print_json, print_lines


@click.command()
@click.argument("a", shell_complete=complete_run)
@click.argument("b", shell_complete=complete_run)
@root_option
@json_option
def command(a: str, b: str, root: Path | None, as_json: bool) -> None:
    """Compare two runs' results, config, packages and source.

    A and B are each a path, a number, a prefix, a name or `latest`.
    """
    # Not at the top: help and completion should not wait for NumPy.
    from onward.report.comparison import compare, comparison_lines
    from onward.report.details import read_details

    places = locate(a, root), locate(b, root)
    found = compare(*(read_details(*place) for place in places))
    if as_json:
        print_json(found)
    else:
        print_lines(comparison_lines(found))
