"""Holds what the commands that look at runs share: their options, and finding RUN."""

import contextlib
import os
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from onward.config.layers import load_config
from onward.errors import OnwardError, UsageError
from onward.report.listing import run_name
from onward.runs.find import LATEST, all_runs, find_run, runs_root
from onward.runs.paths import RunPaths
from onward.runs.places import refuse_url
from onward.runs.remote import Extent, is_url, local_copy


class LocalPath(click.Path):
    """Takes a path that is no URL, and refuses a wrong one in a single line."""

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> str | bytes | os.PathLike[str]:
        name = param.opts[-1] if param else "The path"
        if not (ctx and ctx.resilient_parsing):
            refuse_url(value, name)
            with contextlib.suppress(FileNotFoundError):  # Any other error names a bad path.
                os.stat(value)
        try:
            return super().convert(value, param, ctx)
        except click.BadParameter as error:
            raise UsageError(f"Invalid value for {name}: {error.message}") from None


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
root_option = click.option(
    "--root",
    type=LocalPath(file_okay=False, path_type=Path),
    metavar="PATH",
    help="The folder of numbered runs, if not the one that a launch from here would use.",
)


def root_of(given: Path | None) -> Path:
    """Return the folder of numbered runs: the given one, or else that of a launch from here."""
    return Path(os.path.abspath(given.expanduser())) if given else runs_root(load_config(None))


def locate(spec: str, root: Path | None) -> tuple[Path, str]:
    """Return the folder of the run that `spec` names, and what to call the run."""
    if is_url(spec):
        return local_copy(spec, Extent.OUTLINE), spec
    paths = RunPaths(Path(os.path.abspath(os.path.expanduser(spec))))
    # A run that has lost its record can still be looked at.
    has_journal = spec and os.path.isfile(paths.journal)
    folder = paths.root if has_journal else find_run(spec, root)
    try:
        return folder, run_name(folder, root_of(root))
    except OnwardError:  # A path needs no root, so a broken config.yml must not matter.
        return folder, str(folder)


def complete_run(ctx: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    """Offer a shell the runs whose names begin so, or else folders."""
    names = [LATEST]
    with contextlib.suppress(OnwardError, OSError):
        given = ctx.params.get("root")
        root = root_of(Path(given) if isinstance(given, str | Path) else None)
        runs = all_runs(root)
        names += [run_name(run, root) for run in runs] + [run.name for run in runs if begun]
    matches = [CompletionItem(name) for name in dict.fromkeys(names) if name.startswith(begun)]
    return matches or [CompletionItem(begun, type="dir")]
