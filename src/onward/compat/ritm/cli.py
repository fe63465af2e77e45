"""Adds RITM's flags to `onward run SCRIPT.py:FUNCTION`, and makes the launch they describe."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from onward.cli.launching import FunctionLauncher
from onward.compat.ritm import NO_RESUME, RITM_DEFAULTS
from onward.compat.ritm.job import script_of
from onward.config.layers import Layer, load_layers, overridden
from onward.config.overrides import OWN_KEYS
from onward.errors import OnwardError, UsageError
from onward.format import JobOption
from onward.runs.find import model_folder, runs_root, split_folder_name
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.store.foreign.outputs import choose_files
from onward.store.select import Choice, holds_other_files, locate, split_source


@dataclass(frozen=True)
class RitmFlags:
    """Holds RITM's flags. One that is not given is None."""

    exp_name: str | None = None
    workers: int | None = None
    batch_size: int | None = None
    ngpus: int | None = None
    resume_exp: str | None = None
    resume_prefix: str | None = None
    start_epoch: int | None = None
    temp_model_path: str | None = None
    local_rank: int | None = None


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


class RitmLauncher(FunctionLauncher):
    """Launches a function with RITM's flags, and with its defaults in the config."""

    def options(self) -> list[click.Option]:
        return [
            click.Option(names, type=kind, metavar=shape, help=f"With :FUNCTION, {summary}")
            for names, kind, shape, summary in _OPTIONS
        ]

    def config(self, script: Path, files: Sequence[Path], overrides: Sequence[str]) -> Layer:
        return _function_config(script, files, overrides, RitmFlags())

    def launch(
        self,
        command: Command,
        files: Sequence[Path],
        overrides: Sequence[str],
        flags: Mapping[str, Any],
        own: Mapping[str, Any],
    ) -> Launch:
        ritm = RitmFlags(**own)
        command = replace(command, options=command.options | _own_options(ritm))
        script = script_of(command)
        tree = _function_config(script, files, overrides, ritm).tree
        launch = Launch(command, script, tree).with_flags(_settings(ritm, flags))
        launch = launch.with_flags(_settings_in_files(launch))
        root = runs_root(launch.config, launch.given({}).get("root"))
        if weights := flags["weights"] and _weights_file(flags["weights"], root):
            launch = launch.with_flags({"weights": weights})
        if ritm.resume_exp is None:
            return launch
        if weights:
            command.options[JobOption.KEYS]["weights"] = weights
        if flags["dir"]:
            raise UsageError("--resume-exp and --dir both name the run. Give one of them.")
        folder = _find_experiment(model_folder(script, root), ritm.resume_exp)
        if ritm.resume_prefix is not None:
            _check_resume_prefix(folder, ritm.resume_prefix)
        return launch.with_flags({"dir": folder, "name": split_folder_name(folder.name)[1] or None})


def _own_options(ritm: RitmFlags) -> dict[str, Any]:
    """Return the flags that hold for this command only, and so are not kept in the config."""
    keys = {key: value for key in NO_RESUME if (value := getattr(ritm, key)) is not None}
    options: dict[str, Any] = {JobOption.KEYS: keys, JobOption.ASKED_AT: time.time()}
    if ritm.temp_model_path:
        if not os.path.isfile(ritm.temp_model_path):
            raise UsageError(f"--temp-model-path is {ritm.temp_model_path}, which is no file.")
        options[JobOption.TEMP_MODEL_PATH] = ritm.temp_model_path
    return options


def _function_config(
    script: Path, paths: Sequence[Path], overrides: Sequence[str], ritm: RitmFlags
) -> Layer:
    """Merge RITM's defaults, the files, the overrides and the flags, in rising precedence."""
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
        if (value := getattr(ritm, name)) is not None
        for key in (name, name.upper())
        if key == name or key in files.tree
    ]
    return overridden(Layer.of(defaults, "default").under(files), [*overrides, *given])


def _settings(ritm: RitmFlags, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return Onward's settings, with those that RITM's flags spell otherwise."""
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
    """Return the settings that RITM's files hold as keys, where nothing else has chosen them."""
    config, given = launch.config, launch.given({})
    settings = {} if "name" in given else {"name": config.get("exp_name") or None}
    if given.keys() & {"gpus", "nproc"}:
        return settings
    # Elsewhere `gpus: 2` is a count, which must not be taken for a GPU's number.
    if isinstance(gpus := config.get("gpus"), str | list) and gpus:
        return {**settings, "gpus": gpus}
    return {**settings, "nproc": config.get("ngpus") or None}


def _weights_file(source: str, root: Path) -> str:
    """Return the file that `--weights 7` means, if RITM's trainer wrote it. It takes no run."""
    spec, choice = split_source(source, Choice())
    try:
        place = locate(spec, root, choice)
    except OnwardError:
        return source  # The function may know what it is.
    if choice.step is not None or not holds_other_files(place):
        return source
    return str(choose_files(place, choice.name, choice.epoch)[0])


def _find_experiment(model_folder: Path, prefix: str) -> Path:
    """Return the folder that `--resume-exp` means. It may be one that RITM made."""
    folders = sorted(path for path in model_folder.glob("*") if path.is_dir())
    parts = {folder: split_folder_name(folder.name) for folder in folders}
    numbered = sorted((number, path) for path, (number, _) in parts.items() if number is not None)
    is_number = prefix.isascii() and prefix.isdigit()
    readings = [
        [path for number, path in numbered if is_number and number == int(prefix)],
        [path for path in folders if prefix in (path.name, parts[path][1])],
        [path for _, path in numbered[-1:] if prefix == "latest"],
        # Where run 7 is gone, `7` must not resume run 700.
        [p for p in folders if p.name.startswith(prefix) and (prefix[:1] == "0" or not is_number)],
    ]
    matches: list[Path] = next(filter(None, readings), [])
    if len(matches) == 1 and prefix:
        return matches[0]
    listed = "".join(f"\n  {path.name}" for path in (matches or folders)[-20:])
    raise UsageError(
        f"--resume-exp {prefix!r} matches {len(matches) or 'no'} runs in {model_folder}."
        + (f" Name one of these:{listed}" if listed else " Leave it out to begin one.")
    )


def _check_resume_prefix(run: Path, prefix: str) -> None:
    """Refuse a `--resume-prefix` that does not name exactly one of the run's files."""
    paths = RunPaths(run)
    if prefix == NO_RESUME["resume_prefix"]:
        return
    if paths.record.exists() and read_record(paths.record).saved_step is not None:
        raise UsageError(
            f"--resume-prefix is {prefix!r}, but {run} uses Onward's loop, which goes on from its "
            "newest checkpoint. To begin a new run from an earlier one, give that as --weights."
        )
    names = sorted(path.name for path in paths.checkpoints.glob("*.pth"))
    matches = [name for name in names if name.startswith(prefix)]
    if names and len(matches) != 1:
        raise UsageError(
            f"--resume-prefix {prefix!r} matches {len(matches) or 'no'} files in "
            f"{paths.checkpoints}; expected one of {', '.join((matches or names)[-20:])}."
        )
