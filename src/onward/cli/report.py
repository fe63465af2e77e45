"""Defines `onward report`, which writes a page about some runs."""

from pathlib import Path

import click

from onward.cli.looking import LocalPath, complete_run, json_option, locate, root_option
from onward.errors import printable
from onward.report.terminal import print_json, print_lines


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=complete_run)
@click.option(
    "-o",
    "--output",
    type=LocalPath(dir_okay=False, path_type=Path),
    default="report.html",
    metavar="FILE.html",
    help="Default: report.html.",
)
@root_option
@json_option
def command(runs: tuple[str, ...], output: Path, root: Path | None, as_json: bool) -> None:
    """Write one page about some runs, which needs no network.

    Each RUN is a path, a number, a prefix, a name or `latest`, which is the default.
    """
    # Not at the top: help and completion should not wait for NumPy.
    from onward.report.page import write_page

    names = dict(locate(run, root) for run in runs or ["latest"])
    output = output.expanduser().absolute()
    size = write_page(names, output)
    if as_json:
        print_json({"path": str(output), "bytes": size, "runs": list(names.values())})
    else:
        print_lines([printable(str(output))])
