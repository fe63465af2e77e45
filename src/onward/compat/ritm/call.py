"""Calls a script's function with the config, to which it adds the keys that RITM's scripts use."""

import glob
import json
import multiprocessing.util
import os
import re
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
    """Call the function as RITM's launcher would: with its keys, and with torch set up."""
    run_info = supervisor.ask(ConfigRequest())
    of_attempt = json.loads(os.environ.pop(KEYS_VARIABLE, "{}"))
    file = Path(of_attempt.get("temp_model_path") or script).absolute()
    function = load_function(file, script, name)
    supervisor.config = config = _filled(run_info, script)
    config.update(of_attempt)
    # `onward.start` does its own set-up, and promises the same bits at each try.
    if "torch" in sys.modules and not any(map(calls_start, [file, *_project_files(Path(script))])):
        _set_up_torch(config, run_info.settings, file.read_bytes())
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
    visible = list(range(len(settings.gpus) or here))
    ngpus = world_size if world_size > 1 else len(visible)  # RITM divides the batch size by it.
    return {
        "distributed": world_size > 1,
        "rank": rank,
        "local_rank": local_rank,
        "gpus": ",".join(map(str, settings.gpus or visible)),
        "gpu_ids": [local_rank] if world_size > 1 else visible,
        "ngpus": ngpus,
        "multi_gpu": ngpus > 1,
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


def _set_up_torch(config: Config, settings: Settings, script: bytes) -> None:
    """Do what RITM's launcher does before the call, apart from what the script does itself.

    Only the script's own text counts, since RITM's project has these calls too, for its launcher.
    """
    import torch

    from onward.data.workers import redirect_leftovers

    if not re.search(rb"cudnn\.benchmark\s*=[^=]", script):
        torch.backends.cudnn.benchmark = not settings.deterministic
    if b"set_sharing_strategy" not in script:
        torch.multiprocessing.set_sharing_strategy("file_system")
        # The batches of a loader worker that is killed would then stay in /dev/shm.
        multiprocessing.util.register_after_fork(torch, lambda _: redirect_leftovers())
    if not config.distributed:
        return
    is_cuda = config.device.type == "cuda"
    if is_cuda:
        torch.cuda.set_device(config.device)
    if b"init_process_group" not in script and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if is_cuda else "gloo")
