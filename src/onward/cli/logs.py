"""Defines `onward logs`, which prints a run's output."""

import collections
import itertools
import json
from collections.abc import Iterable
from pathlib import Path

import click

from onward.cli.looking import complete_run, json_option, locate, root_option
from onward.errors import OnwardError, UsageError, announce
from onward.format import RunState
from onward.report.terminal import heading, print_lines, with_only_colours
from onward.runs.logs import Line, LogReader, attempts_logged
from onward.runs.paths import RunPaths
from onward.runs.remote import is_url
from onward.runs.status import read_status


@click.command()
@click.argument("run", default="latest", shell_complete=complete_run)
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the run ends.")
@click.option("--rank", type=click.IntRange(min=0), default=0, metavar="R", help="Default: 0.")
@click.option("--attempt", type=click.IntRange(min=1), metavar="K", help="Default: all, in turn.")
@click.option("-n", "--lines", type=click.IntRange(0, 1 << 62), metavar="N", help="The last N.")
@root_option
@json_option
def command(
    run: str,
    follow: bool,
    rank: int,
    attempt: int | None,
    lines: int | None,
    root: Path | None,
    as_json: bool,
) -> None:
    """Print a run's output. With --json, each line is an object.

    RUN is a path, a number, a prefix, a name or `latest`, which is the default.
    """
    if follow and is_url(run):
        raise UsageError("A mirror's logs cannot be followed. Leave out --follow.")
    folder, name = locate(run, root)
    paths = RunPaths(folder)
    if not (follow and read_status(folder).state == RunState.RUNNING and not rank):
        _check(paths, name, rank, attempt)
    reader = LogReader(paths, rank, attempt)
    try:
        shown: Iterable[Line] = reader.read(more_to_come=follow)
        if lines is not None:
            shown = collections.deque(shown, lines)
        _print(itertools.chain(shown, reader.follow() if follow else ()), rank, attempt, as_json)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OnwardError(f"Cannot print the logs in {paths.logs}: {error.strerror}.") from None


def _check(paths: RunPaths, name: str, rank: int, attempt: int | None) -> None:
    logged = attempts_logged(paths, rank)
    if rank and not logged:
        raise UsageError(f"{name} has no log of rank {rank}. Ranks count from 0, the default.")
    if attempt and logged and attempt not in logged:
        raise UsageError(
            f"{name} has no log of attempt {attempt}. Its logs go from {logged[0]} to {logged[-1]}."
        )
    if not logged:
        announce(f"{name} has no logs. Output is kept when `onward` launches the script.")


def _print(lines: Iterable[Line], rank: int, last_attempt: int | None, as_json: bool) -> None:
    for attempt, line in lines:
        text = with_only_colours(line)
        if as_json:
            click.echo(json.dumps({"attempt": attempt, "rank": rank, "text": click.unstyle(text)}))
            continue
        if attempt not in (last_attempt, 1):
            print_lines([heading(f"--- attempt {attempt} ---")])
        last_attempt = attempt
        print_lines([text])
