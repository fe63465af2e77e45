"""Defines `onward export`, which writes a module's weights as a plain file."""

import json
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from onward.cli.looking import LocalPath, complete_run, json_option, root_option
from onward.config.units import format_size
from onward.errors import UsageError, printable
from onward.runs.remote import with_urls
from onward.store.select import Choice, is_checkpoint, locate, split_source


def _complete_source(
    ctx: click.Context, param: click.Parameter, begun: str
) -> list[CompletionItem]:
    runs = [item for item in complete_run(ctx, param, begun) if item.type == "plain"]
    return runs or [CompletionItem(begun, type="file")]


@click.command("export")
@click.argument("source", shell_complete=_complete_source)
@click.argument("file", required=False, type=LocalPath(dir_okay=False, path_type=Path))
@click.option(
    "-o", "--output", type=LocalPath(dir_okay=False, path_type=Path), help="The same as FILE."
)
@click.option("--name", metavar="NAME", help="A named checkpoint, such as best.")
@click.option("--epoch", type=int, metavar="N", help="The checkpoint after N epochs.")
@click.option("--step", type=int, metavar="N", help="The checkpoint after N steps.")
@click.option("--field", metavar="NAME", help="Which tracked module, if there are several.")
@root_option
@json_option
def command(
    source: str,
    file: Path | None,
    output: Path | None,
    name: str | None,
    epoch: int | None,
    step: int | None,
    field: str | None,
    root: Path | None,
    as_json: bool,
) -> None:
    """Write a module's weights as a plain .safetensors or .pt file.

    A name that ends in .pth.tar gives pytracking's format, and one in .weights.h5 Keras's.

    SOURCE is a run, a checkpoint, or another tool's file or folder. The default is its newest
    checkpoint.
    """
    if (file is None) == (output is None):
        raise UsageError("Give one file to write, such as model.safetensors or model.pt.")
    target = Path(str(file or output)).expanduser().absolute()
    spec, choice = split_source(source, Choice(name, epoch, step))
    place = locate(spec, root, choice)
    # Not at the top, since `onward --help` imports every command.
    from onward.weights.export import check_format, export
    from onward.weights.pytracking_files import needed_fields
    from onward.weights.sources import main_field, origin, read_source, weights_of

    check_format(target)
    loaded = read_source(place, choice, needed_fields)
    if target.exists() and (target.samefile(loaded.path) or is_checkpoint(target.parent)):
        raise UsageError(f"Writing {target} would overwrite a checkpoint. Choose another file.")
    field = main_field(loaded, field)
    weights = weights_of(loaded)[field]
    export(loaded, field, target)
    size = target.stat().st_size
    if as_json:
        facts = {"file": str(target), "source": with_urls(loaded.path), "field": field or None}
        counts = {"step": loaded.step, "epoch": loaded.epoch, "tensors": len(weights)}
        click.echo(json.dumps({**facts, **counts, "bytes": size}, indent=2))
    else:
        where = origin(loaded.path, field)
        content = f"{len(weights)} tensors, {format_size(size)}, of {where}"
        click.echo(printable(f"Wrote {target}: {content}"))
