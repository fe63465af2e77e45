"""Holds what the commands `cycle` and `splits` share: their options, and the choice of the run."""

from collections.abc import Callable, Mapping
from dataclasses import fields

from onward.cli.launching import Function, launch_run, setting_options
from onward.compat.output import earlier_run
from onward.config.settings import Settings
from onward.jobs.program import FOR_ANY_PROGRAM
from onward.runs.launch import Launch


def program_options(*more: str) -> Callable[[Function], Function]:
    """Add the options of only those settings that have an effect on an unchanged program."""
    kept = {*FOR_ANY_PROGRAM, *more}
    return setting_options(*(each.name for each in fields(Settings) if each.name not in kept))


def continue_run(launch: Launch, flags: Mapping[str, object]) -> int:
    """Go on in the run that has written to the command's output, or else begin one."""
    launch = launch.with_flags(flags)
    return launch_run(launch, {"dir": earlier_run(launch)})
