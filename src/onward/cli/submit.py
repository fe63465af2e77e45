"""Defines `onward submit`, which hands a run to Slurm."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from onward.cli import run
from onward.cli.looking import json_option
from onward.config.merging import SETTINGS_SECTION
from onward.config.settings import Settings, flag, tidy
from onward.errors import UsageError, announce
from onward.jobs.command import ShellCommand
from onward.protocol.target import split_target
from onward.report.terminal import print_json
from onward.runs.launch import Launch
from onward.slurm.commands import own_command, submit
from onward.slurm.submit import batch_script, exported, parse_option, slurm_time

# Options of sbatch, under its own names: the shape of the value, and the help.
_SBATCH = {
    "time": ("TIME", "The limit of each turn in the queue: minutes, 4:00:00, 2-12 or 1h30m."),
    "partition": ("NAME", "The partition to run in."),
    "account": ("NAME", "The account to charge."),
    "qos": ("NAME", "The quality of service."),
    "gpus_per_node": ("[TYPE:]N", "GPUs on each machine. Add --nproc auto to train on them all."),
    "gres": ("LIST", "Generic resources on each machine, such as gpu:4."),
    "cpus_per_task": ("N", "CPUs on each machine."),
    "mem": ("SIZE", "Memory on each machine, such as 64G."),
    "constraint": ("LIST", "Features that the machines must have."),
    "array": ("INDEXES", "One run for each index, such as 0-3."),
    "dependency": ("LIST", "Wait for other jobs, such as afterok:812."),
    "job_name": ("NAME", "Default: --name, or else the script's name."),
    "output": ("FILE", "Where the job's output goes. Default: slurm-%j.out."),
}
_SHORT = {"time": ["-t"], "partition": ["-p"], "account": ["-A"], "job_name": ["-J"]}


@click.command(cls=run.RunCommand)
@click.option(
    "--sbatch",
    "more",
    multiple=True,
    metavar="OPTION",
    help="Any other option of sbatch, such as --sbatch=--mail-type=END. May be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
@json_option
def command(more: tuple[str, ...], dry_run: bool, as_json: bool, **given: Any) -> int:
    """Submit a run to Slurm, where it goes on through time limits and pre-emptions.

    \b
    onward submit [OPTIONS] SCRIPT.py[:FUNCTION] [ARGS]...
    onward submit [OPTIONS] -- COMMAND [ARGS]...

    Takes the usual options of sbatch, and all those of `onward run`.
    """
    asked = {name: given.pop(name) for name in _SBATCH}
    launch = run.launch_of(**given)  # A mistake must not wait in the queue to be found.
    options = _sbatch_options(asked, launch) | dict(map(parse_option, more))
    _check(options, given)
    script = _script_without_secrets(options, launch, _run_arguments(given))
    job = None if dry_run else submit(script)
    if as_json:
        print_json({"job": job, "script": script})
    elif dry_run:
        click.echo(os.fsencode(script), nl=False)
    else:
        click.echo(f"Submitted batch job {job}")
    return 0


command.params[:0] = [
    click.Option([flag(name), *_SHORT.get(name, [])], metavar=shape, help=f"Slurm: {summary}")
    for name, (shape, summary) in _SBATCH.items()
]
command.params += run.command.params


def _script_without_secrets(
    options: dict[str, str | None], launch: Launch, arguments: list[str]
) -> str:
    """Return the batch script, and put its secrets into the environment that sbatch passes on."""
    references = launch.export_secrets()
    arguments = references.in_words(arguments)
    made = dict(references.made)
    if value := options.get("--export"):
        options["--export"], secrets = exported(value, references.used)
        made |= secrets
    if made:
        os.environ.update(made)
        announce(
            f"secrets are not stored; the job gets {', '.join(made)} from the environment of "
            "sbatch, and `onward resume` from its own"
        )
    return batch_script(options, own_command(["run", *arguments]))


def _sbatch_options(asked: Mapping[str, Any], launch: Launch) -> dict[str, str | None]:
    # Not resolved, since the config may refer to variables that only the job has.
    section = launch.tree.get(SETTINGS_SECTION)
    chosen = section if isinstance(section, Mapping) else {}
    least, most = Settings.of(tidy({"nodes": chosen.get("nodes")})).nodes
    program = ShellCommand.of(launch.command.words, "The command line").words[0]
    name = chosen.get("name") or Path(split_target(program)[0]).stem
    options: dict[str, str | None] = {
        "--job-name": str(name or "onward"),
        "--chdir": os.getcwd(),
        "--nodes": str(least) if least == most else f"{least}-{most}",
    }
    for key, value in asked.items():
        if value is not None:
            options[flag(key)] = slurm_time(value) if key == "time" else value
    return options


def _check(options: Mapping[str, str | None], given: Mapping[str, Any]) -> None:
    if given["node_rank"] is not None:
        raise UsageError("Slurm numbers the machines of a job. Leave --node-rank out.")
    if given["dir"] and options.keys() & {"--array", "-a"}:
        raise UsageError(
            f"Every task of the array would run in {given['dir']}. Leave --dir out: each gets a "
            "numbered folder, and comes back to it."
        )
    for name in options.keys() & {"--output", "-o", "--error", "-e"}:
        folder = os.path.dirname(options[name] or "")
        if folder and "%" not in folder and not os.path.isdir(folder):
            raise UsageError(
                f"{name} is in {folder}, which is not a folder. Slurm would fail the job without "
                "a word. Make the folder first."
            )


def _run_arguments(given: Mapping[str, Any]) -> list[str]:
    """Spell the options of `onward run` out again, for the batch script."""
    arguments = []
    for option in run.command.params:
        value = given[str(option.name)]
        if not isinstance(option, click.Option) or value is None:
            continue
        if option.is_flag:
            arguments += option.opts[:1] if value else option.secondary_opts[:1]
        else:
            spelling = next(each for each in option.opts if each.startswith("--"))
            arguments += [f"{spelling}={each}" for each in (value if option.multiple else [value])]
    words: Sequence[str] = given["words"]
    if run.is_after_dashes():
        arguments.append("--")
    return [*arguments, *words]
