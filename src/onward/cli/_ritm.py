"""RITM's flags, which `onward run SCRIPT.py:FUNCTION` takes, and the launch that they describe."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from onward.cli._launching import Function
from onward.compat.ritm.job import check_resume_prefix, find_experiment, weights_file
from onward.config.layers import Layer, load_layers, overridden
from onward.config.overrides import OWN_KEYS
from onward.errors import UsageError
from onward.jobs.script import script_of
from onward.protocol.target import NO_RESUME, RITM_DEFAULTS
from onward.runs.find import runs_root
from onward.runs.launch import Launch
from onward.runs.find import model_folder, split_folder_name
from onward.runs.record import Command


@dataclass(frozen=True)
class RitmFlags:
    """One that is not given is None."""

    exp_name: str | None
    workers: int | None
    batch_size: int | None
    ngpus: int | None
    resume_exp: str | None
    resume_prefix: str | None
    start_epoch: int | None
    temp_model_path: str | None
    local_rank: int | None


_COUNT = click.IntRange(0)
_OPTIONS: list[tuple[list[str], Any, str, str]] = [
    (["--exp-name"], str, "NAME", "the same as --name."),
    (["--workers"], _COUNT, "N", "config.workers. Default: 4."),
    (["--batch-size"], click.IntRange(-1), "N", "config.batch_size. Default: -1."),
    (["--ngpus"], click.IntRange(1), "N", "the same as --nproc; --gpus beats it."),
    (["--resume-exp"], str, "RUN", "go on in this run of the same model."),
    (["--resume-prefix"], str, "TEXT", "how the .pth file to go on from begins."),
    (["--start-epoch"], _COUNT, "N", "config.start_epoch."),
    (["--temp-model-path"], str, "FILE", "move this file into the run, and run it instead."),
    (["--local_rank", "--local-rank"], _COUNT, "N", "has no effect; Onward numbers the ranks."),
]


def ritm_options(function: Function) -> Function:
    for names, kind, shape, summary in reversed(_OPTIONS):
        option = click.option(*names, type=kind, metavar=shape, help=f"With :FUNCTION, {summary}")
        function = option(function)
    return function


def function_launch(
    command: Command,
    ritm: RitmFlags,
    files: Sequence[Path],
    overrides: Sequence[str],
    flags: Mapping[str, Any],
) -> Launch:
    command = replace(command, options=command.options | _own_options(ritm))
    script = script_of(command)
    tree = function_config(script, files, overrides, ritm).tree
    launch = Launch(command, script, tree).with_flags(_settings(ritm, flags))
    launch = launch.with_flags(_settings_in_files(launch))
    root = runs_root(launch.config, launch.given({}).get("root"))
    if weights := flags["weights"] and weights_file(flags["weights"], root):
        launch = launch.with_flags({"weights": weights})
    if ritm.resume_exp is None:
        return launch
    if weights:
        command.options["keys"]["weights"] = weights
    if flags["dir"]:
        raise UsageError("--resume-exp and --dir both name the run. Give one of them.")
    folder = find_experiment(model_folder(script, root), ritm.resume_exp)
    if ritm.resume_prefix is not None:
        check_resume_prefix(folder, ritm.resume_prefix)
    return launch.with_flags({"dir": folder, "name": split_folder_name(folder.name)[1] or None})


def _own_options(ritm: RitmFlags) -> dict[str, Any]:
    """What holds for this command and not for the run as a whole, and so is no config."""
    keys = {key: value for key in NO_RESUME if (value := getattr(ritm, key)) is not None}
    options = {"keys": keys, "asked_at": time.time()}
    if ritm.temp_model_path:
        if not os.path.isfile(ritm.temp_model_path):
            raise UsageError(f"--temp-model-path is {ritm.temp_model_path}, which is no file.")
        options["temp_model_path"] = ritm.temp_model_path
    return options


def function_config(
    script: Path, paths: Sequence[Path], overrides: Sequence[str], ritm: RitmFlags | None = None
) -> Layer:
    files = load_layers(script, paths)
    # RITM's files may spell these keys in capitals.
    defaults = {
        key: f"${{{key.upper()}}}" if key.upper() in files.tree else default
        for key, default in RITM_DEFAULTS.items()
    }
    if not files.tree.keys() - OWN_KEYS:
        # With no keys of the user's, there are none to misspell.
        overrides = [f"+{override.removeprefix('+')}" for override in overrides]
    given = [
        f"{key}={value}"
        for name in RITM_DEFAULTS
        if (value := getattr(ritm, name, None)) is not None
        for key in (name, name.upper())
        if key == name or key in files.tree
    ]
    return overridden(Layer.of(defaults, "default").under(files), [*overrides, *given])


def _settings(ritm: RitmFlags, flags: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**flags, "gpus": flags["gpus"] or None}  # RITM's default is the empty text.
    if ritm.exp_name:
        if flags["name"] not in (None, ritm.exp_name):
            raise UsageError("--exp-name and --name are the same option. Give one of them.")
        settings["name"] = ritm.exp_name
    if ritm.ngpus and not flags["gpus"]:
        if flags["nproc"] not in (None, str(ritm.ngpus)):
            raise UsageError("--ngpus and --nproc are the same option. Give one of them.")
        settings["nproc"] = ritm.ngpus
    return settings


def _settings_in_files(launch: Launch) -> dict[str, Any]:
    """RITM's files may hold its flags as keys. They count where nothing else has chosen."""
    config, given = launch.config, launch.given({})
    settings = {} if "name" in given else {"name": config.get("exp_name") or None}
    if given.keys() & {"gpus", "nproc"}:
        return settings
    # Elsewhere `gpus: 2` is a count, which must not be taken for a GPU's number.
    if isinstance(gpus := config.get("gpus"), str | list) and gpus:
        return {**settings, "gpus": gpus}
    return {**settings, "nproc": config.get("ngpus") or None}
