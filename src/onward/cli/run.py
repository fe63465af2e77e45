"""Defines `onward run`, which supervises a script, a function or a program."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from onward.cli.launching import config_options, function_launcher, launch_run, setting_options
from onward.config.settings import flag
from onward.errors import UsageError
from onward.format import JobKind, JobOption
from onward.jobs.launches import kind_of, program_launch, script_launch
from onward.protocol.target import split_target
from onward.runs.launch import Launch
from onward.runs.record import Command

_AFTER_DASHES = "onward.after_dashes"
_FUNCTIONS = function_launcher()
_FUNCTION_OPTIONS = _FUNCTIONS.options()


class RunCommand(click.Command):
    """Leaves what follows a script to that script.

    A function is given only its config, so Onward's options may follow it.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        words = self.make_parser(ctx).parse_args(list(args))[0].get("words")
        words = words if isinstance(words, tuple) else ()
        before = args[: len(args) - len(words)]
        ctx.meta[_AFTER_DASHES] = before[-1:] == ["--"]
        if words and split_target(words[0])[1]:
            ctx.allow_interspersed_args = True
            ctx.meta[_AFTER_DASHES] = "--" in args
        return super().parse_args(ctx, args)


@click.command(cls=RunCommand)
@setting_options()
@config_options
@click.option(
    "--checkpoints",
    metavar="GLOB",
    help="Where an unchanged program saves. Each new checkpoint renews its restarts.",
)
@click.option(
    "--resume-with",
    metavar="ARGS",
    help="Arguments that hand it the newest sound one, such as '--ckpt {checkpoint}'.",
)
@click.argument("words", nargs=-1, required=True, metavar="SCRIPT.py[:FUNCTION] | -- COMMAND")
def command(**given: Any) -> int:
    """Run a script or any program to its end, restarting it whenever it dies.

    \b
    onward run [OPTIONS] SCRIPT.py [ARGS]...
    onward run [OPTIONS] SCRIPT.py:FUNCTION [OPTIONS]   calls FUNCTION(config)
    onward run [OPTIONS] -- COMMAND [ARGS]...
    """
    return launch_run(launch_of(**given), {})


command.params += _FUNCTION_OPTIONS


def is_after_dashes() -> bool:
    """Return whether the command line has `--` before the words to run."""
    return bool(click.get_current_context().meta[_AFTER_DASHES])


def launch_of(
    words: tuple[str, ...], files: tuple[Path, ...], overrides: tuple[str, ...], **flags: Any
) -> Launch:
    """Check the parsed command line of `onward run`, and return the launch that it asks for."""
    after_dashes = is_after_dashes()
    if flags["gpus"] and words[0].isdecimal():
        raise UsageError(f"Found {words[0]} for a script. Join the GPUs with commas: --gpus 0,1.")
    own = _take(flags, {str(option.name): str(option.name) for option in _FUNCTION_OPTIONS})
    options = _take(
        flags, {"checkpoints": JobOption.CHECKPOINTS, "resume_with": JobOption.RESUME_WITH}
    )
    asked = Command(kind_of(words[0], after_dashes), list(words), os.getcwd(), options)
    if split_target(words[0])[1]:
        if words[1:] and not after_dashes:
            raise UsageError(
                f"Found {words[1]!r} after {words[0]}, which is given only its config. "
                "Write --set KEY=VALUE for a config key, or put words for sys.argv after `--`."
            )
        return _FUNCTIONS.launch(asked, files, overrides, flags, own)
    if own:
        raise UsageError(
            f"{flag(next(iter(own)))} is for SCRIPT.py:FUNCTION, such as train.py:main. "
            f"If it is one of {words[0]}'s own flags, put it after that."
        )
    make_launch = program_launch if asked.kind == JobKind.PROGRAM else script_launch
    return make_launch(asked, files, overrides).with_flags(flags)


def _take(flags: dict[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Remove the flags that `keys` names, and return those that were given under their keys."""
    taken = {key: flags.pop(name) for name, key in keys.items()}
    return {key: value for key, value in taken.items() if value is not None}
