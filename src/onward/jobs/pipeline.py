"""The job of `onward pipeline`: one split of a pipeline that is built by name."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.config.sections import arguments_of, imports_of, name_of, set_keys
from onward.config.tree import Tree, plain
from onward.errors import UsageError, announce
from onward.runs.find import all_runs, runs_root
from onward.runs.launch import Launch
from onward.runs.numbering import new_run_folder
from onward.runs.paths import RunPaths
from onward.runs.record import Command, read_record
from onward.store.checkpoints import Checkpoints
from onward.store.choosing import choose_checkpoint
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

KIND = "pipeline"
TRAIN = "train"
# By path, since importing it would import torch.
_WORKER = Path(__file__).parents[1] / "pipelines" / "worker.py"


def script_of(command: Command) -> None:
    """No script names the run. The working folder is its source."""
    framework, _ = command.words
    if framework != "torch":
        raise UsageError(f"This release runs torch pipelines only, not {framework}.")


def run(command: Command, supervisor: Supervisor) -> None:
    imports = imports_of(supervisor.home.folder.launch.config)
    supervisor.run(Task(Program.for_script([str(_WORKER), *command.words, *imports], command.cwd)))


def plan(framework: str, split: str, tree: Tree, flags: Mapping[str, object]) -> Launch:
    """A launch with its folder made, and for `valid` and `test` with its checkpoint chosen."""
    command = Command(KIND, [framework, split], os.getcwd())
    script_of(command)
    launch = Launch(command, None, tree)
    launch = launch.with_flags(_settings_in(launch) | launch.given({})).with_flags(flags)
    given = launch.given({})
    parent = runs_root(launch.config, given.get("root")) / _folder_name(launch.config, framework)
    folder = Path(os.path.abspath(os.path.expanduser(given["dir"]))) if "dir" in given else None
    holds = _split_of(folder) if folder else None
    if split != TRAIN:
        launch = _with_checkpoint(
            launch, [folder] if folder and holds == TRAIN else all_runs(parent)
        )
        # Scoring a run must not replace its command, config and metrics.
        folder = None if holds == TRAIN else folder
    if folder and holds not in (None, split):
        raise UsageError(f"{folder} holds no --split {split} run. Choose another --dir.")
    suffix = given.get("name") or (None if split == TRAIN else split)
    return launch.with_flags({"dir": folder or new_run_folder(parent, suffix and str(suffix))})


def _settings_in(launch: Launch) -> dict[str, Any]:
    """Onward's settings for two keys of Open3D-ML's pipeline section."""
    section = arguments_of(launch.config["pipeline"])
    # There a config's `gpu` runs on the CPU if it must, which is what the default does here.
    device = None if section.get("device") in ("gpu", "cuda") else section.get("device")
    return {"root": section.get("main_log_dir"), "device": device}


def _folder_name(config: Mapping[str, Any], framework: str) -> str:
    names = (re.split(r"[.:/\\]", name_of(config, kind))[-1] for kind in ("model", "dataset"))
    return "_".join([*names, framework])


def _split_of(folder: Path) -> str | None:
    """None if there is no run. A script's run counts as training."""
    record = RunPaths(folder).record
    command = read_record(record).command if record.exists() else None
    return command and (command.words[1] if command.kind == KIND else TRAIN)


def _with_checkpoint(launch: Launch, runs: list[Path]) -> Launch:
    """The checkpoint is written into the config, so that a restart scores the same weights."""
    if arguments_of(launch.config["model"]).get("ckpt_path"):
        return launch
    if not (source := launch.given({}).get("weights")):
        saved = [run for run in runs if Checkpoints(RunPaths(run).checkpoints).by_step()]
        if not (trained := [run for run in saved if _split_of(run) == TRAIN]):
            raise UsageError(
                f"--split {launch.command.words[1]} needs a checkpoint, and no run of this model "
                "and data set has one. Train first, or give --ckpt_path."
            )
        source, _ = choose_checkpoint(trained[-1])
        announce(f"no --ckpt_path is given, so the newest is used: {source}")
    tree = plain(launch.tree)
    set_keys(tree, {("model", "ckpt_path"): str(source)})
    return replace(launch, tree=tree)
