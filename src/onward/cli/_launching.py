"""What the commands that launch a run have in common: their options, and the launch itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from onward.compat.output import earlier_run
from onward.config.layers import Layer, load_layers, load_saved, overridden, resolve
from onward.config.settings import Settings, flag
from onward.errors import UsageError, announce
from onward.jobs.kinds import job_for
from onward.jobs.program import FOR_ANY_PROGRAM
from onward.protocol.target import calls_start
from onward.report.progress import ProgressDisplay
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.slurm.launch import supervise_in_slurm

Function = TypeVar("Function", bound=Callable[..., Any])


def setting_options(*left_out: str) -> Callable[[Function], Function]:
    """An option for each of Onward's settings. One that is not given arrives as None."""

    def decorate(function: Function) -> Function:
        for setting in reversed(fields(Settings)):
            if setting.name in left_out:
                continue
            name, shape = flag(setting.name), setting.metadata["shape"]
            names = [name if shape else f"{name}/--no-{name[2:]}"]
            if setting.name == "gpus" and "device_ids" not in left_out:
                names.append("--device_ids")  # Open3D-ML's spelling
            option = partial(click.option, *names, default=None, help=setting.metadata["summary"])
            function = (option(metavar=shape) if shape else option())(function)
        return function

    return decorate


def program_options(*more: str) -> Callable[[Function], Function]:
    """The options of only those settings that have an effect on an unchanged program."""
    kept = {*FOR_ANY_PROGRAM, *more}
    return setting_options(*(each.name for each in fields(Settings) if each.name not in kept))


def config_options(function: Function) -> Function:
    files = click.option(
        "-c",
        "--config",
        "files",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A YAML or JSON file on top of the usual ones. May be repeated.",
    )
    overrides = click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Set a config key; +KEY=VALUE adds one. May be repeated.",
    )
    return files(overrides(function))


def launch_run(launch: Launch, flags: Mapping[str, object], typed_in: str = ".") -> int:
    """`typed_in` is the folder of the command line, if this process has left it since."""
    return supervise_in_slurm(launch.with_flags(flags), ProgressDisplay(), typed_in)


def program_launch(
    command: Command, files: Sequence[Path] = (), overrides: Sequence[str] = ()
) -> Launch:
    """For an unchanged program, whose `config.yml` may be written for another reader."""
    script = job_for(command).script_of(command)
    try:
        layers = load_layers(script, files, overrides)
        resolve(layers.tree, layers.origins)
    except UsageError as error:
        if script and calls_start(script):
            raise
        if files:
            layers = load_saved(files[0], files[1:], overrides)
        else:
            layers = overridden(Layer(), overrides)
        resolve(layers.tree, layers.origins)
        announce(f"leaving the project's config files to the program: {error}")
    return Launch(command, script, layers.tree)


def continue_run(launch: Launch, flags: Mapping[str, object]) -> int:
    """Go on in the run that has written to the command's output, or else begin one."""
    launch = launch.with_flags(flags)
    return launch_run(launch, {"dir": earlier_run(launch)})
