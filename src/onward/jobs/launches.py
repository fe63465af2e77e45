"""Turns a command into a `Launch`: checks it, finds its script, and loads its config."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onward.config.layers import load_files, load_layers, load_saved, resolve
from onward.errors import UsageError, announce
from onward.format import JobKind
from onward.jobs.kinds import job_for
from onward.protocol.target import calls_start, split_target
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.runs.recovery import saved_config
from onward.runs.secrets import check_variables, with_secrets


def kind_of(word: str, after_dashes: bool) -> str:
    """Tell from a command's first word whether it is a program or a Python script.

    A script runs under Onward's own interpreter. `after_dashes` is whether `--` came before it.
    """
    if split_target(word)[0].endswith(".py"):
        is_program = after_dashes and _names_its_interpreter(word)
    else:
        is_script = os.path.exists(word) and not word.endswith(".sh") and not shutil.which(word)
        is_program = after_dashes or not is_script
    return JobKind.PROGRAM if is_program else JobKind.SCRIPT


def _names_its_interpreter(word: str) -> bool:
    if not (executable := shutil.which(word)):
        return False
    with open(executable, "rb") as file:
        return file.read(2) == b"#!"


def script_launch(command: Command, files: Sequence[Path], overrides: Sequence[str]) -> Launch:
    """Return the launch of a script, with the project's config files under the given ones."""
    script = job_for(command).script_of(command)
    return Launch(command, script, load_layers(script, files, overrides).tree)


def program_launch(
    command: Command, files: Sequence[Path] = (), overrides: Sequence[str] = ()
) -> Launch:
    """Return the launch of an unchanged program.

    Its `config.yml` may be written for another reader. If Onward cannot read it, only `files`
    count.
    """
    script = job_for(command).script_of(command)
    try:
        layers = load_layers(script, files, overrides)
        resolve(layers.tree, layers.origins)
    except UsageError as error:
        if script and calls_start(script):
            raise
        layers = load_files(files, overrides)
        resolve(layers.tree, layers.origins)
        announce(f"leaving the project's config files to the program: {error}")
    return Launch(command, script, layers.tree)


def resumed_launch(
    paths: RunPaths, files: Sequence[Path], overrides: Sequence[str], cwd: str | None = None
) -> Launch:
    """Return a launch of a run's saved command and config, and enter the folder it was typed in.

    Relative paths in the command and the config, and the project's source, start from there.
    `cwd` takes that folder's place.
    """
    command = with_secrets(read_record(paths.record).command)
    command = replace(command, cwd=cwd or command.cwd)
    job = job_for(command)
    files = [file.expanduser().absolute() for file in files]
    try:
        os.chdir(command.cwd)
    except OSError as error:
        raise UsageError(
            f"The run was launched from {command.cwd}, which cannot be entered: {error.strerror}. "
            "If the project has moved, repeat the run's command there, with --dir."
        ) from None
    script = job.script_of(command)
    config = load_saved(saved_config(paths), files, overrides, script=script)
    check_variables(config.tree)
    return Launch(command, script, config.tree)
