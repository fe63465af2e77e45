"""Holds what the commands that launch a run share: their options, and the launch itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from onward import compat_table
from onward.config.layers import Layer, load_layers
from onward.config.settings import Settings, flag
from onward.jobs.launches import script_launch
from onward.report.progress import ProgressDisplay
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.slurm.launch import supervise_in_slurm
from onward.supervisor.init import fork_if_init

Function = TypeVar("Function", bound=Callable[..., Any])


def setting_options(*left_out: str) -> Callable[[Function], Function]:
    """Add an option for each of Onward's settings. One that is not given arrives as None."""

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


def config_options(function: Function) -> Function:
    """Add `-c` and `--set`, which arrive as `files` and `overrides`."""
    files = click.option(
        "-c",
        "--config",
        "files",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A YAML, JSON or TOML file on top of the usual ones. May be repeated.",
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
    """Supervise a launch with the flags on top, and return the exit code.

    `typed_in` is the folder of the command line, if this process has left it since.
    """
    fork_if_init()
    return supervise_in_slurm(launch.with_flags(flags), ProgressDisplay(), typed_in)


class FunctionLauncher:
    """Reads the command line of `SCRIPT.py:FUNCTION`.

    As it stands, a function is launched like a script. `function_launcher` returns a subclass with
    further options and config keys if one is installed.
    """

    def options(self) -> list[click.Option]:
        """Return the options of `onward run` that only a function takes."""
        return []

    def config(self, script: Path, files: Sequence[Path], overrides: Sequence[str]) -> Layer:
        """Return the merged config when none of those options is given."""
        return load_layers(script, files, overrides)

    def launch(
        self,
        command: Command,
        files: Sequence[Path],
        overrides: Sequence[str],
        flags: Mapping[str, Any],
        own: Mapping[str, Any],
    ) -> Launch:
        """Return the checked launch. `flags` are settings; `own` holds the given `options`."""
        return script_launch(command, files, overrides).with_flags(flags)


def function_launcher() -> FunctionLauncher:
    """Return the launcher with RITM's flags, or the plain one if that is not installed."""
    launcher: type[FunctionLauncher] = (
        compat_table.load(compat_table.FUNCTION_LAUNCHER) or FunctionLauncher
    )
    return launcher()
