"""Defines `onward fork`, which begins a run from another's state."""

import os
from pathlib import Path
from typing import Any

import click

from onward.cli.launching import config_options, launch_run, setting_options
from onward.cli.looking import complete_run
from onward.jobs.fork import fork_launch
from onward.runs.find import find_run
from onward.runs.paths import RunPaths
from onward.runs.places import refuse_url
from onward.runs.remote import is_url


@click.command()
@click.argument("run", shell_complete=complete_run)
@click.option(
    "--step",
    type=click.IntRange(0),
    metavar="N",
    help="The first step that is the fork's own. Default: that of the newest checkpoint.",
)
@setting_options()
@config_options
def command(
    run: str, step: int | None, files: tuple[Path, ...], overrides: tuple[str, ...], **flags: Any
) -> int:
    """Begin a new run from the whole state of another, which stays as it is.

    RUN is a path, a number, a prefix, a name, a mirror's URL or `latest`. It may be live. Changes
    take effect at the step of the fork; the steps from the checkpoint before it are replayed.
    """
    for name in ("dir", "root"):  # The launch enters the parent's working folder.
        if flags[name]:
            refuse_url(flags[name], f"--{name}")
            flags[name] = os.path.abspath(os.path.expanduser(flags[name]))
    folder = find_run(run, flags["root"] and Path(flags["root"]), step)
    typed_in, name = os.getcwd(), run if is_url(run) else str(folder)
    launch = fork_launch(RunPaths(folder), name, step, files, overrides, flags)
    return launch_run(launch, {}, typed_in)
