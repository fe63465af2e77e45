"""`onward run`."""

import os
import shutil
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from onward.cli._launching import config_options, launch_run, program_launch, setting_options
from onward.cli._ritm import RitmFlags, function_launch, ritm_options
from onward.config.layers import load_layers
from onward.config.settings import flag
from onward.errors import UsageError
from onward.jobs.script import script_of
from onward.protocol.target import split_target
from onward.runs.launch import Launch
from onward.runs.record import Command

_AFTER_DASHES = "onward.after_dashes"


class RunCommand(click.Command):
    """What follows a script is its own. A function has only its config, so options may follow."""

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
@ritm_options
@click.argument("words", nargs=-1, required=True, metavar="SCRIPT.py[:FUNCTION] | -- COMMAND")
def command(**given: Any) -> int:
    """Run a script or any program to its end, restarting it whenever it dies.

    \b
    onward run [OPTIONS] SCRIPT.py [ARGS]...
    onward run [OPTIONS] SCRIPT.py:FUNCTION [OPTIONS]   calls FUNCTION(config)
    onward run [OPTIONS] -- COMMAND [ARGS]...
    """
    return launch_run(launch_of(**given), {})


def is_after_dashes() -> bool:
    """Whether the command line has `--` before the words to run."""
    return bool(click.get_current_context().meta[_AFTER_DASHES])


def launch_of(
    words: tuple[str, ...], files: tuple[Path, ...], overrides: tuple[str, ...], **flags: Any
) -> Launch:
    """What the command line asks for, checked."""
    after_dashes = is_after_dashes()
    if flags["gpus"] and words[0].isdecimal():
        raise UsageError(f"Found {words[0]} for a script. Join the GPUs with commas: --gpus 0,1.")
    ritm = RitmFlags(**{each.name: flags.pop(each.name) for each in fields(RitmFlags)})
    typed = {name: flags.pop(name) for name in ("checkpoints", "resume_with")}
    options = {name: value for name, value in typed.items() if value is not None}
    kind = "program" if _is_program(words[0], after_dashes) else "script"
    asked = Command(kind, list(words), os.getcwd(), options)
    if split_target(words[0])[1]:
        if words[1:] and not after_dashes:
            raise UsageError(
                f"Found {words[1]!r} after {words[0]}, which is given only its config. "
                "Write --set KEY=VALUE for a config key, or put words for sys.argv after `--`."
            )
        return function_launch(asked, ritm, files, overrides, flags)
    if given := [name for name, value in asdict(ritm).items() if value is not None]:
        raise UsageError(
            f"{flag(given[0])} is for SCRIPT.py:FUNCTION, such as train.py:main. "
            f"If it is one of {words[0]}'s own flags, put it after that."
        )
    if kind == "program":
        return program_launch(asked, files, overrides).with_flags(flags)
    script = script_of(asked)
    return Launch(asked, script, load_layers(script, files, overrides).tree).with_flags(flags)


def _is_program(word: str, after_dashes: bool) -> bool:
    """As against a Python script, which runs under Onward's own interpreter."""
    if split_target(word)[0].endswith(".py"):
        return after_dashes and bool(shutil.which(word)) and _has_interpreter(word)
    is_script = os.path.exists(word) and not word.endswith(".sh") and not shutil.which(word)
    return after_dashes or not is_script


def _has_interpreter(word: str) -> bool:
    with open(shutil.which(word) or word, "rb") as file:
        return file.read(2) == b"#!"
