"""What the commands that launch a run have in common: their options, and the launch itself."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from onward.config.settings import Settings, flag
from onward.jobs.kinds import job_for
from onward.report.progress import ProgressDisplay
from onward.runs.launch import Launch
from onward.supervisor.supervisor import supervise

Function = TypeVar("Function", bound=Callable[..., Any])


def setting_options(*left_out: str) -> Callable[[Function], Function]:
    """An option for each of Onward's settings. One that is not given arrives as None."""

    def decorate(function: Function) -> Function:
        for setting in reversed(fields(Settings)):
            if setting.name in left_out:
                continue
            name, shape = flag(setting.name), setting.metadata["shape"]
            spelling = name if shape else f"{name}/--no-{name[2:]}"
            option = partial(click.option, spelling, default=None, help=setting.metadata["summary"])
            function = (option(metavar=shape) if shape else option())(function)
        return function

    return decorate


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


def launch_run(launch: Launch, flags: Mapping[str, object]) -> int:
    job = partial(job_for(launch.command).run, launch.command)
    return supervise(launch.with_flags(flags), ProgressDisplay(), job)
