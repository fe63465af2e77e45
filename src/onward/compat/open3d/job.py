"""Runs one split of a pipeline that is built by name: the job of `onward pipeline`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.adapters.tensorflow.detect import check_for_tensorflow
from onward.compat.open3d.sections import SECTIONS, arguments_of, imports_of, name_of, set_keys
from onward.config.settings import AUTO, TENSORFLOW, Settings
from onward.config.tree import Tree, plain
from onward.errors import UsageError, announce
from onward.format import JobKind
from onward.runs.find import all_runs, new_run_folder, runs_root
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.runs.remote import is_url
from onward.store.checkpoints import Checkpoints
from onward.store.select import Choice, choose_checkpoint, locate, split_source
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

TRAIN = "train"
# By path, since importing it would import torch.
_WORKER = Path(__file__).with_name("worker.py")


def script_of(command: Command) -> None:
    """Return None, since no script names the run. The working folder is its source."""


def run(command: Command, supervisor: Supervisor) -> None:
    """Supervise `worker.py`, which builds the pipeline."""
    config = supervisor.folder.launch.config
    names = [name_of(config, section) for section in SECTIONS]
    words = [str(_WORKER), *command.words, *names, *imports_of(config)]
    supervisor.run(Task(Program.for_script(words, command.cwd)))


def plan(framework: str, split: str, tree: Tree, flags: Mapping[str, object]) -> Launch:
    """Return the launch, with its checkpoint chosen and its folder made."""
    command = Command(JobKind.PIPELINE, [framework, split], os.getcwd())
    launch = Launch(command, None, tree)
    launch = launch.with_flags(_settings_in(launch) | launch.given({})).with_flags(flags)
    given = launch.given({})
    _check_framework(framework, Settings.of(given))
    root = runs_root(launch.config, given.get("root"))
    parent = root / _folder_name(launch.config, framework)
    folder = Path(os.path.abspath(os.path.expanduser(given["dir"]))) if "dir" in given else None
    holds = _split_of(folder) if folder else None
    source = arguments_of(launch.config["model"]).get("ckpt_path")
    if source and "weights" in given:
        raise UsageError("Both model.ckpt_path and --weights are given. Leave one out.")
    if split != TRAIN:
        runs = [folder] if folder and holds == TRAIN else all_runs(parent)
        source = source or given.get("weights") or _newest_trained(runs, split)
        launch = _with_checkpoint(launch, _pinned(source, root, to_checkpoint=True))
        # Scoring a run must not replace its command, config and metrics.
        folder = None if holds == TRAIN else folder
    elif source and not holds:
        launch = _with_checkpoint(launch, _pinned(source, root, to_checkpoint=False))
    if folder and holds not in (None, split):
        raise UsageError(f"{folder} holds no --split {split} run. Choose another --dir.")
    if Settings.of(given).node_rank:  # Machine 0 makes the folder.
        return launch
    suffix = given.get("name") or (None if split == TRAIN else split)
    return launch.with_flags({"dir": folder or new_run_folder(parent, suffix and str(suffix))})


def _check_framework(framework: str, settings: Settings) -> None:
    if settings.framework not in (AUTO, framework):
        raise UsageError(
            f"The config's onward.framework is {settings.framework}, but the command says "
            f"{framework}. Leave the setting out."
        )
    if framework == TENSORFLOW:
        check_for_tensorflow(settings)


def _settings_in(launch: Launch) -> dict[str, Any]:
    """Return Onward's settings for two keys of Open3D-ML's pipeline section."""
    section = arguments_of(launch.config["pipeline"])
    # There a config's `gpu` runs on the CPU if it must, which is what the default does here.
    device = None if section.get("device") in ("gpu", "cuda") else section.get("device")
    return {"root": section.get("main_log_dir"), "device": device}


def _folder_name(config: Mapping[str, Any], framework: str) -> str:
    names = (re.split(r"[.:/\\]", name_of(config, kind))[-1] for kind in ("model", "dataset"))
    return "_".join([*names, framework])


def _split_of(folder: Path) -> str | None:
    """Return the split that a folder's run has run, if any. A script's run counts as training."""
    if not (record := RunPaths(folder).record).exists():
        return None
    command = read_record(record).command
    return command.words[1] if command.kind == JobKind.PIPELINE else TRAIN


def _newest_trained(runs: list[Path], split: str) -> Path:
    for run in reversed(runs):
        if Checkpoints(RunPaths(run).checkpoints).by_step() and _split_of(run) == TRAIN:
            announce(f"no --ckpt_path is given, so the newest checkpoint of {run} is scored")
            return run
    raise UsageError(
        f"--split {split} needs a checkpoint, and no run of this model and data set has one. "
        "Train first, or give --ckpt_path."
    )


def _pinned(source: Any, root: Path, to_checkpoint: bool) -> str:
    """Spell a checkpoint so that it means the same after a restart, as `latest` does not."""
    spec, choice = split_source(source, Choice())
    if is_url(spec):
        return str(source)
    place = locate(spec, root)
    if to_checkpoint and RunPaths(place).record.is_file():
        return str(choose_checkpoint(place, **vars(choice))[0])
    if os.path.abspath(spec) == str(place):
        return str(source)
    return str(place) + str(source).removeprefix(spec)


def _with_checkpoint(launch: Launch, source: str) -> Launch:
    tree = plain(launch.tree)
    set_keys(tree, {("model", "ckpt_path"): source})
    return replace(launch, tree=tree)
