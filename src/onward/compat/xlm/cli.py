"""Defines `onward splits`, with the flags of Large-XLM's `split_trainer.py`."""

import json
import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from onward.cli.launching import Function
from onward.compat.launching import continue_run, program_options
from onward.compat.xlm.job import SplitsOptions, SplitsPlan, Turn, finished
from onward.config.settings import Settings
from onward.config.units import counted
from onward.errors import FINISHED, UsageError, printable
from onward.format import SPLITS_OPTIONS, JobKind, JobOption
from onward.jobs.launches import program_launch
from onward.runs.record import Command


def _flag_option(name: str, meaning: str) -> Callable[[Function], Function]:
    def spelt(context: click.Context, option: click.Parameter, flag: str) -> str:
        return flag if flag.startswith("-") or flag.endswith("=") else f"--{flag}"

    default = getattr(SplitsOptions, f"{name}_flag")
    summary = f"The program's flag for {meaning}. Default: {default}."
    return click.option(
        f"--{name}-flag", default=default, callback=spelt, metavar="FLAG", help=summary
    )


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--command", "command_file", metavar="FILE", help="Holds the training command.")
@click.option(
    "--n_reps",
    "--n-reps",
    type=click.IntRange(1, 10_000),
    default=SplitsOptions.n_reps,
    metavar="N",
    help="Passes over all shards. Default: 1.",
)
@click.option(
    "--delete_old",
    "--delete-old",
    is_flag=True,
    help="After each run, delete its folders that do not hold its checkpoint.",
)
@click.option("--shuffle", is_flag=True, help="Take the shards in a new order in each pass.")
@_flag_option("data", "its data folder")
@_flag_option("dump", "its output folder")
@_flag_option("reload", "the checkpoint to begin with")
@click.option(
    "--checkpoint",
    default=SplitsOptions.checkpoint,
    metavar="NAME",
    help=f"The file to hand on, or a pattern, at any depth. Default: {SplitsOptions.checkpoint}.",
)
@click.option("--dry-run", is_flag=True, help="Check everything, print the plan, launch nothing.")
@click.option("--json", "as_json", is_flag=True, help="With --dry-run: print JSON.")
@program_options("seed")
@click.argument("words", nargs=-1, metavar="[-- COMMAND [ARGS]...]")
def command(words: tuple[str, ...], dry_run: bool, as_json: bool, **flags: Any) -> int:
    """Train shard by shard, each in a fresh process.

    With --command it stands in for Large-XLM's split_trainer.py. The same command goes on after
    a kill, at the shard where it stopped.
    """
    if as_json and not dry_run:
        raise UsageError("--json prints the plan. Add --dry-run, or leave it out.")
    typed = SplitsOptions(**{each.name: flags.pop(each.name) for each in fields(SplitsOptions)})
    if bool(words) == bool(typed.command_file):
        raise UsageError(
            "Give the training command either in a file, with --command FILE, or after `--`."
        )
    shown = list(words) or ["splits", "--command", str(typed.command_file)]
    options = SPLITS_OPTIONS.dump(typed)
    asked = Command(JobKind.SPLITS, shown, os.getcwd(), options)
    plan = SplitsPlan(asked)
    launch = program_launch(replace(asked, options={**options, JobOption.OUTPUT: str(plan.output)}))
    turns = plan.turns(Settings.of(launch.with_flags(flags).given({})).seed)
    done = len(finished(plan, turns))
    if not dry_run:
        return continue_run(launch, flags)
    rows = [_row(plan, turn, turns, done) for turn in turns]
    click.echo(json.dumps({"runs": rows}, indent=2) if as_json else _text(plan, rows))
    return FINISHED


def _row(plan: SplitsPlan, turn: Turn, turns: list[Turn], done: int) -> dict[str, Any]:
    """Describe a turn for `--dry-run`, with placeholders for paths that are not known yet."""
    before = turns[turn.number - 1].folder / "**" / plan.options.checkpoint if turn.number else None
    command = plan.command_for(turn, Path("RUN_FOLDER/shard"), before)
    return {
        "run": turn.number,
        "pass": turn.repetition,
        "shard": turn.shard,
        "folder": str(turn.folder),
        "finished": turn.number < done,
        "command": str(command),
    }


def _text(plan: SplitsPlan, rows: list[dict[str, Any]]) -> str:
    corpus = plan.corpus
    lines = [
        f"{plan.data}: {counted(len(corpus.shards), 'shard')} and "
        f"{counted(len(corpus.common), 'common file')}; {counted(len(rows), 'run')}"
    ]
    for row in rows:
        title = f"run{row['run']}: {row['shard']}"
        lines += [f"{title}, finished"] if row["finished"] else [title, f"  {row['command']}"]
    return "\n".join(map(printable, lines))
