"""Runs Open3D-ML's own configs, made small, in forks of a process that has imported it."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

from onward.compat.open3d import cli
from onward.compat.open3d.bridge import library
from onward.compat.open3d.worker import import_code, run_pipeline
from onward.importing import import_quickly
from onward.worker.start import end_current_run, flush_current_run, start

library.load()
import_quickly("torch._dynamo")

from tests.compat.open3d import real_data  # noqa: E402

CONFIGS = Path(library.module("configs").__file__).parent
SMALL = {
    "RandLANet": {"num_points": 1024, "num_neighbors": 4, "dim_output": [4, 4, 8, 8, 8]},
    "KPFCNN": {
        "first_features_dim": 16,
        "num_kernel_points": 4,
        "min_in_points": 300,
        "max_in_points": 600,
    },
    "PointTransformer": {"blocks": [1] * 5, "max_voxels": 4100},
    "SparseConvUnet": {"multiplier": 2},
    "PointPillars": {
        "backbone.layer_nums": [1, 1, 1],
        **dict.fromkeys(
            ["backbone.out_channels", "neck.in_channels", "neck.out_channels"], [8] * 3
        ),
        **dict.fromkeys(["head.in_channels", "head.feat_channels"], 24),
        "head.iou_thr": [[0.01, 0.02]],
        "head.score_thr": 0,
        "head.nms_pre": 20,
    },
    "PointRCNN": {
        "npoints": 512,
        "rpn.backbone.SA_config.npoints": [64, 32, 16, 8],
        "rpn.head.nms_pre": 100,
        "rpn.head.nms_post": 16,
        "rpn.head.nms_post_val": 4,
        "rcnn.SA_config.npoints": [8, 4, -1],
        "rcnn.SA_config.nsample": [4, 4, 4],
        "rcnn.target_head.num_points": 32,
        "rcnn.target_head.roi_per_image": 4,
    },
}


def prepare(name):
    """Write data for a config into the working folder, and return a command line for it."""
    path = CONFIGS / f"{name}.yml"
    config = yaml.safe_load(path.read_text())
    model, dataset = config["model"], config["dataset"]
    # Waymo looks for a split's name in the whole path, and Pandaset takes its tenth part.
    root = Path(*"abcdefghi") if dataset["name"] == "Pandaset" else Path("data/scans")
    sizes = [4400] if model["name"] == "PointTransformer" else []
    getattr(real_data, dataset["name"].lower())(root, dataset, *sizes)
    small = dict(SMALL[model["name"]])
    if name == "randlanet_semantickitti":
        small["in_channels"] = 4  # The config says 3, but the data set adds the intensity.
    if model["name"] == "PointPillars":
        bounds = model["point_cloud_range"]
        voxel = [(bounds[3] - bounds[0]) / 32, (bounds[4] - bounds[1]) / 32, bounds[5] - bounds[2]]
        small |= {"voxelize.voxel_size": voxel, "voxel_encoder.voxel_size": voxel}
        small |= {"scatter.output_shape": [32, 32]}
    words = ["torch", "-c", str(path), "--dataset_path", str(root), "--device", "cpu"]
    words += [f"--model.{key}={json.dumps(value)}" for key, value in small.items()]
    words += ["--dataset.steps_per_epoch_train=4", "--dataset.steps_per_epoch_valid=2"]
    return [*words, "--max_epochs", "2", "--batch_size", "2"]


def in_fork(function, *arguments):
    """Call a function in a fork, and return its exit code and its output."""

    def main():
        sys.stdout = sys.stderr = open("output", "w", buffering=1)  # noqa: SIM115
        multiprocessing.process._parent_process = None  # It is to pass for a main process.
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, Path("output").read_text()


def launch(words, kill_at=None):
    """Run a command line of `onward pipeline` in a fork, with no supervisor."""
    return in_fork(_pipeline, words, kill_at)


def _pipeline(words, kill_at):
    torch.set_num_threads(1)
    cli.launch_run = lambda launch, flags: launch
    planned = cli.command(list(words), standalone_mode=False)
    modules = [import_code(name) for name in planned.config.get("imports", ())]
    saving = {} if kill_at is None else {"save_every": f"{kill_at}steps"}
    run = start(**planned.given({}), **saving, tensorboard=False)
    run.config = planned.config

    def kill(*arguments):
        if run.step == kill_at:
            flush_current_run()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(kill)
    try:
        run_pipeline(run, *planned.command.words, modules)
    finally:
        end_current_run()
