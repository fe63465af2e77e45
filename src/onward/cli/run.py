"""`onward run`."""

import os
from pathlib import Path

import click

from onward.cli._launching import config_options, launch_run, setting_options
from onward.config.layers import load_layers
from onward.jobs.kinds import job_for
from onward.runs.launch import Launch
from onward.runs.record import Command


@click.command(context_settings={"allow_interspersed_args": False})
@setting_options()
@config_options
@click.argument("words", nargs=-1, required=True, metavar="SCRIPT.py [ARGS]...")
def command(
    words: tuple[str, ...], files: tuple[Path, ...], overrides: tuple[str, ...], **flags: object
) -> int:
    """Run a script to its end, restarting it whenever it dies.

    Onward's options go before the script; whatever follows the script is its own.
    """
    asked = Command("script", list(words), os.getcwd())
    script = job_for(asked).script_of(asked)
    return launch_run(Launch(asked, script, load_layers(script, files, overrides).tree), flags)
