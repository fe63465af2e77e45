"""Defines `onward cycle`, with the flags of dcm-net's `train_wrapper.py`."""

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from onward.cli.launching import Function
from onward.compat.dcm_net.job import CycleOptions, CyclePlan
from onward.compat.launching import continue_run, program_options
from onward.format import CYCLE_OPTIONS, JobKind, JobOption
from onward.jobs.launches import program_launch
from onward.runs.record import Command


def _code_option(name: str, meaning: str) -> Callable[[Function], Function]:
    default = getattr(CycleOptions, f"{name}_code")
    summary = f"The exit code for: {meaning}. Default: {default}."
    return click.option(f"--{name}-code", type=click.IntRange(0, 255), metavar="N", help=summary)


@click.command()
@click.option("-c", "--config", metavar="FILE", help="dcm-net's JSON config.")
@click.option("-z", "--only_training", "--only-training", is_flag=True, help="Never evaluate.")
@click.option("-s", "--s3dis_gt_pcd", is_flag=True, help="Hand -s to every process.")
@click.option(
    "--train", metavar="COMMAND", help="Trains one epoch. Default: python run.py -c {config}."
)
@click.option(
    "--eval",
    "evaluate",
    metavar="COMMAND",
    help="Evaluates a {checkpoint}. Default: the training command with -e.",
)
@click.option(
    "--checkpoints", metavar="GLOB", help="Each epoch's file, with the epoch in its name."
)
@click.option("--current", metavar="FILE", help="The mid-epoch checkpoint.")
@click.option("--limit-file", metavar="FILE", help="Holds EPOCH;SIZE after running out of memory.")
@click.option("--resume-with", metavar="ARGS", help=f"Default: {CycleOptions.resume_with}.")
@click.option("--limit-with", metavar="ARGS", help=f"Default: {CycleOptions.limit_with}.")
@_code_option("trained", "an epoch is trained and saved")
@_code_option("evaluated", "an evaluation is done")
@_code_option("oom", "training ran out of memory")
@_code_option("finished", "no epoch is left")
@program_options()
def command(**flags: Any) -> int:
    """Train and evaluate in turn, each in a fresh process.

    With only -c it stands in for dcm-net's train_wrapper.py. The same command goes on after a kill.
    """
    typed = {each.name: flags.pop(each.name) for each in fields(CycleOptions)}
    stored = CYCLE_OPTIONS.dump(SimpleNamespace(**typed))
    options = {key: value for key, value in stored.items() if value is not None}
    plan = CyclePlan(CycleOptions(**CYCLE_OPTIONS.load(options)), Path.cwd())
    options[JobOption.OUTPUT] = os.path.realpath(plan.folder)
    # Only for showing. A variable in --train stays unexpanded, as it may hold a secret.
    words = typed["train"].split() if typed["train"] else plan.training(None, None).words
    asked = Command(JobKind.CYCLE, words, os.getcwd(), options)
    return continue_run(program_launch(asked), flags)
