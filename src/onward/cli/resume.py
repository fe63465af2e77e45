"""`onward resume`."""

from pathlib import Path

import click

from onward.cli._launching import config_options, launch_run, setting_options
from onward.config.layers import load_layers, load_saved
from onward.jobs.kinds import job_for
from onward.runs.find import find_run
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import read_record


@click.command()
@click.argument("run", default="latest")
@setting_options("dir", "name")
@config_options
def command(
    run: str, root: str | None, files: tuple[Path, ...], overrides: tuple[str, ...], **flags: object
) -> int:
    """Go on with a run, with its saved command and config.

    RUN is a path, a number, a prefix, a name or `latest`, which is the default.
    """
    paths = RunPaths(find_run(run, Path(root) if root else None))
    saved = read_record(paths.record).command
    script = job_for(saved).script_of(saved)
    if paths.config.exists():
        config = load_saved(paths.config, files, overrides, script=script)
    else:
        config = load_layers(script, files, overrides, cwd=Path(saved.cwd))
    return launch_run(Launch(saved, script, config.tree), {**flags, "dir": paths.root})
