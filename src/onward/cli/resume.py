"""`onward resume`."""

import os
from pathlib import Path

import click

from onward.cli._launching import config_options, launch_run, setting_options
from onward.cli._looking import complete_run
from onward.config.layers import load_layers, load_saved
from onward.errors import UsageError
from onward.jobs.kinds import job_for
from onward.runs.find import find_run
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import read_record


@click.command()
@click.argument("run", default="latest", shell_complete=complete_run)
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
    job = job_for(saved)
    files = tuple(file.expanduser().absolute() for file in files)
    if os.path.exists(weights := str(flags["weights"] or "")):
        flags["weights"] = os.path.abspath(weights)
    typed_in = os.getcwd()
    _enter(saved.cwd)
    script = job.script_of(saved)
    if paths.config.exists():
        config = load_saved(paths.config, files, overrides, script=script)
    else:
        config = load_layers(script, files, overrides)
    return launch_run(Launch(saved, script, config.tree), {**flags, "dir": paths.root}, typed_in)


def _enter(folder: str) -> None:
    """Relative paths in the command and the config, and the project's source, start from there."""
    try:
        os.chdir(folder)
    except OSError as error:
        raise UsageError(
            f"The run was launched from {folder}, which cannot be entered: {error.strerror}. "
            "If the project has moved, repeat the run's command there, with --dir."
        ) from None
