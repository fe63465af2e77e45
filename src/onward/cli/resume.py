"""Defines `onward resume`, which goes on with a run."""

import os
from pathlib import Path

import click

from onward.cli.launching import config_options, launch_run, setting_options
from onward.cli.looking import complete_run
from onward.jobs.launches import resumed_launch
from onward.runs.find import find_run
from onward.runs.paths import RunPaths
from onward.runs.remote import Extent, is_url, local_copy
from onward.runs.sweep import first_run


@click.command()
@click.argument("run", default="latest", shell_complete=complete_run)
@setting_options("dir", "name")
@config_options
def command(
    run: str, root: str | None, files: tuple[Path, ...], overrides: tuple[str, ...], **flags: object
) -> int:
    """Go on with a run, with its saved command and config.

    RUN is a path, a number, a prefix, a name, a mirror's URL or `latest`, which is the default. If
    its script makes several runs, all of them go on.
    """
    place: dict[str, object]
    if is_url(run):
        paths = RunPaths(local_copy(run, Extent.OUTLINE))
        place = {"mirror": run, "root": root and os.path.abspath(root)}
    else:
        paths = RunPaths(first_run(find_run(run, Path(root) if root else None)))
        place = {"dir": paths.root}
    if os.path.exists(weights := str(flags["weights"] or "")):
        flags["weights"] = os.path.abspath(weights)
    typed_in = os.getcwd()
    launch = resumed_launch(paths, files, overrides)
    return launch_run(launch, flags | place, typed_in)
