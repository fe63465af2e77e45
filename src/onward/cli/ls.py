"""Defines `onward ls`, which lists runs."""

import fnmatch
import time
from pathlib import Path

import click

from onward.cli.looking import complete_run, json_option, root_of, root_option
from onward.config.units import parse_duration
from onward.errors import UsageError, announce
from onward.report.differences import differing
from onward.report.listing import ORDERS, in_order, listed, listing_lines, run_name
from onward.report.terminal import print_json, print_lines
from onward.runs.find import all_runs
from onward.runs.status import STATES, read_status


@click.command()
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...", shell_complete=complete_run)
@click.option(
    "--state", "states", multiple=True, type=click.Choice(STATES), help="May be repeated."
)
@click.option("--since", metavar="TIME", help="Only runs that were active within 12h, 2d, ...")
@click.option("--sort", type=click.Choice(list(ORDERS)), default="name", help="Lowest first.")
@click.option("-r", "--reverse", is_flag=True, help="Highest first.")
@click.option("-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N.")
@root_option
@json_option
def command(
    patterns: tuple[str, ...],
    states: tuple[str, ...],
    since: str | None,
    sort: str,
    reverse: bool,
    limit: int | None,
    root: Path | None,
    as_json: bool,
) -> None:
    """List runs, with their state, progress, best metric and the config keys that differ.

    A PATTERN is a folder with runs in it, or a part of a run's name, in which * matches anything.
    """
    try:
        earliest = time.time() - parse_duration(since) if since is not None else float("-inf")
    except ValueError as expected:
        raise UsageError(f"--since is {since!r}; expected {expected}.") from None
    root = root_of(root)
    found = _matching(patterns, root)
    runs = [listed(read_status(folder), name) for folder, name in found.items()]
    runs = [run for run in runs if run.state in (states or STATES) and run.updated >= earliest]
    runs = in_order(runs, sort, reverse)[:limit]
    configs = differing([Path(run.path) for run in runs])
    if as_json:
        print_json([vars(run) | {"config": own} for run, own in zip(runs, configs, strict=True)])
    elif runs:
        print_lines(listing_lines(runs, configs))
    elif found or patterns:
        announce("no run matches")
    else:
        announce(f"there are no runs in {root}. Name the folder that holds them: onward ls FOLDER")


def _matching(patterns: tuple[str, ...], root: Path) -> dict[Path, str]:
    found: dict[Path, str] = {}
    words = [] if patterns else [""]
    for pattern in patterns:
        folder = root_of(Path(pattern))
        if inside := all_runs(folder):
            found |= {run: run_name(run, root) for run in inside}
        else:
            words.append(pattern)
    for run in all_runs(root) if words else ():
        name = run_name(run, root)
        if any(word in name or fnmatch.fnmatchcase(name, f"*{word}*") for word in words):
            found[run] = name
    return found
