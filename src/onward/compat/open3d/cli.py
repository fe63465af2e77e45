"""Defines `onward pipeline`, with the command line of Open3D-ML's launcher."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onward.cli.launching import Function, launch_run, setting_options
from onward.compat.open3d.job import plan
from onward.compat.open3d.sections import SECTIONS, Sources, merge_sections
from onward.config.layers import dump
from onward.config.registry import FRAMEWORKS
from onward.errors import UsageError

_FILE = click.Path(path_type=Path)
_DOTTED = "dotted"


class _Command(click.Command):
    """Reads two things that click cannot: `--section.key value`, and `--device_ids 0 1`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, known = list(args), []
        dotted = ctx.meta[_DOTTED] = []
        while words:
            word = words.pop(0)
            if re.match(r"--[\w-]+[.\[]", word):
                dotted += [word, *([words.pop(0)] if words and "=" not in word else [])]
                continue
            if word in ("--device_ids", "--device-ids"):
                ids = []
                while words and re.fullmatch(r"[0-9,]+", words[0]):
                    ids.append(words.pop(0))
                word += "=" + ",".join(ids)
            known.append(word)
        return super().parse_args(ctx, known)


def _option(name: str, shape: str, summary: str, **more: Any) -> Callable[[Function], Function]:
    """Add an option under Open3D-ML's spelling and under Onward's."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    return click.option(*spellings, name, metavar=shape, help=summary, **more)


@click.command(cls=_Command)
@click.argument("framework", type=click.Choice(list(FRAMEWORKS), case_sensitive=False))
@click.option(
    *("-c", "--cfg_file", "--config", "files"),
    multiple=True,
    type=_FILE,
    metavar="FILE",
    help="A config with the sections dataset, model and pipeline. May be repeated.",
)
@click.option("-d", "--dataset", metavar="NAME", help="A registered name or an import path.")
@click.option("-m", "--model", metavar="NAME", help="A registered name or an import path.")
@click.option("-p", "--pipeline", metavar="NAME", help="Default: SemanticSegmentation.")
@_option("cfg_dataset", "FILE", "The keys of the dataset section.", type=_FILE)
@_option("cfg_model", "FILE", "The keys of the model section.", type=_FILE)
@_option("cfg_pipeline", "FILE", "The keys of the pipeline section.", type=_FILE)
@click.option(
    *("--import", "imports"),
    multiple=True,
    metavar="MODULE|FILE.py",
    help="Code that registers your own classes. May be repeated.",
)
@click.option(
    "--split",
    type=click.Choice(["train", "valid", "test"]),
    default="train",
    help="Train (default), or score a checkpoint.",
)
@_option("dataset_path", "PATH", "Sets dataset.dataset_path.")
@_option("ckpt_path", "SOURCE", "Sets model.ckpt_path: a run, a checkpoint or a file.")
@_option("main_log_dir", "PATH", "Sets pipeline.main_log_dir, where numbered runs go.")
@_option("mode", "MODE", "Sets model.mode.")
@_option("max_epochs", "N", "Sets pipeline.max_epoch.", type=click.IntRange(min=0))
@_option("batch_size", "N", "Sets pipeline.batch_size.", type=click.IntRange(min=1))
@click.option(
    *("--set", "overrides"),
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a config key; +KEY=VALUE adds one. May be repeated.",
)
@_option("device_ids", "ID...", "The GPUs to use, with one process for each.")
@_option("nodes", "N", "How many machines take part.")
@_option("node_rank", "N|VARIABLE", "This machine's number, or a variable that holds it.")
@_option("host", "HOST", "The address of machine 0.")
@_option("port", "PORT", "The port of machine 0.")
@_option("backend", "NAME", "The backend of torch.distributed.")
@setting_options("framework", "nodes", "node_rank", "host", "port", "backend", "device_ids")
@click.pass_context
def command(context: click.Context, /, framework: str, split: str, **flags: Any) -> int:
    """Build a data set, a model and a pipeline by name, and train or test under the supervisor.

    --SECTION.KEY VALUE sets any key of the config, such as --pipeline.optimizer.lr 1e-4.
    """
    take = flags.pop  # What is left are Onward's settings.
    sources = Sources(
        files=take("files"),
        section_files={section: take(f"cfg_{section}") for section in SECTIONS},
        names={section: take(section) for section in SECTIONS},
        shortcuts={
            ("dataset", "dataset_path"): take("dataset_path"),
            ("model", "ckpt_path"): take("ckpt_path"),
            ("pipeline", "main_log_dir"): take("main_log_dir"),
            ("pipeline", "max_epoch"): take("max_epochs"),
        },
        dotted=context.meta[_DOTTED],
        overrides=take("overrides"),
        on_top={("model", "mode"): take("mode"), ("pipeline", "batch_size"): take("batch_size")},
        imports=take("imports"),
    )
    flags |= _devices(take("device_ids"), flags["device"])
    settings = {name: value for name, value in flags.items() if value is not None}
    launch = plan(FRAMEWORKS[framework], split, merge_sections(sources), settings)
    click.echo(dump(launch.saved_tree), nl=False)
    return launch_run(launch, {})


def _devices(ids: str | None, device: str | None) -> dict[str, object]:
    """Turn `--device_ids` into Onward's settings."""
    if ids is None:
        return {}
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", ids):
        raise UsageError(f"--device_ids is {ids!r}; expected numbers, as in --device_ids 0 1.")
    count = len(ids.split(","))
    processes: dict[str, object] = {"nproc": count} if count > 1 else {}
    if device == "cpu" or ids == "0":
        return processes
    return {"gpus": ids, **processes} if processes else {"device": f"cuda:{ids}"}
