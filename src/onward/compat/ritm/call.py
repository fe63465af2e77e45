"""Calls a script's function with the config, to which it adds the keys that RITM's scripts use."""

import glob
import json
import os
import sys
from pathlib import Path
from typing import Any

from onward.compat.ritm import KEYS_VARIABLE, NO_RESUME, RITM_DEFAULTS
from onward.config.settings import Settings
from onward.config.tree import Config
from onward.protocol.messages import ConfigRequest, RunInfo
from onward.protocol.target import calls_start
from onward.runs.find import split_folder_name
from onward.runs.paths import RunPaths
from onward.worker.connection import SupervisorConnection
from onward.worker.function import load_function


def call_function(script: str, name: str, supervisor: SupervisorConnection) -> None:
    """Call the function as RITM's launcher would: with its keys, and in a process group."""
    run_info = supervisor.ask(ConfigRequest())
    of_attempt = json.loads(os.environ.pop(KEYS_VARIABLE, "{}"))
    file = Path(of_attempt.get("temp_model_path") or script).absolute()
    function = load_function(file, script, name)
    supervisor.config = config = _filled(run_info, script)
    config.update(of_attempt)
    if config.distributed and "torch" in sys.modules:
        _join_group(config.device, [file, *_project_files(Path(script))])
    function(config)


def _filled(run_info: RunInfo, script: str) -> Config:
    """Return the config with RITM's keys, and make the folders that they name."""
    config, settings, paths = run_info.config, run_info.settings, RunPaths(run_info.dir)
    for folder in (paths.checkpoints, paths.vis, paths.logs):
        folder.mkdir(exist_ok=True)
    number, name = split_folder_name(paths.root.name)
    folder_name = "" if number is None else name
    given = {"exp_name": settings.name or folder_name, "weights": settings.weights}
    defaults = {
        **RITM_DEFAULTS,
        **NO_RESUME,
        "exp_name": "",
        "weights": None,
        "temp_model_path": "",
    }
    for key, value in defaults.items():
        config.setdefault(key, value)
    config.update({key: value for key, value in given.items() if value})
    config.update(
        model_path=script,
        EXP_PATH=paths.root,
        CHECKPOINTS_PATH=paths.checkpoints,
        VIS_PATH=paths.vis,
        LOGS_PATH=paths.logs,
        **_hardware_keys(settings),
    )
    return config


def _hardware_keys(settings: Settings) -> dict[str, Any]:
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    world_size, here = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    # The supervisor has hidden the other GPUs, so those that were asked for count from 0.
    gpu_ids = list(range(len(settings.gpus) or here))
    return {
        "distributed": world_size > 1,
        "rank": rank,
        "local_rank": local_rank,
        "gpus": ",".join(map(str, settings.gpus or gpu_ids)),
        "gpu_ids": gpu_ids,
        "ngpus": len(gpu_ids),
        "multi_gpu": world_size > 1 or len(gpu_ids) > 1,
        "device": _device(settings.device, local_rank),
    }


def _device(name: str, local_rank: int) -> Any:
    """Return a `torch.device` if the script has imported torch, and else only its name."""
    torch = sys.modules.get("torch")
    if name == "auto":
        has_gpu = torch.cuda.is_available() if torch else glob.glob("/dev/nvidia[0-9]*")
        name = "cuda" if has_gpu else "cpu"
    name = f"cuda:{local_rank}" if name == "cuda" else name
    return torch.device(name) if torch else name


def _project_files(script: Path) -> list[Path]:
    """List the modules that the script has imported, other than libraries."""
    folders = (script.resolve().parent, Path.cwd())
    libraries = (os.path.join(sys.prefix, "lib"), str(Path(__file__).parents[2]))
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    files = (Path(name) for name in names if name and not name.startswith(libraries))
    return [file for file in files if any(map(file.is_relative_to, folders)) and file.is_file()]


def _join_group(device: Any, project: list[Path]) -> None:
    """Join the process group, unless the script does so itself or through `onward.start`."""
    import torch

    if any(calls_start(file) for file in project):
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Only the script counts: RITM's project has the call too, for its launcher.
    joins_itself = b"init_process_group" in project[0].read_bytes()
    if not joins_itself and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
