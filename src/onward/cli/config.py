"""Defines `onward config`, which prints the merged config, and where each value comes from."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from onward.cli.launching import config_options, function_launcher
from onward.cli.looking import json_option
from onward.config.layers import Layer, dump, load_files, load_layers, resolve
from onward.config.merging import SETTINGS_SECTION
from onward.config.reading import missing_file
from onward.config.settings import tidy
from onward.config.tree import Config, dotted, leaves, value_at
from onward.errors import printable_lines
from onward.protocol.target import split_target
from onward.report.terminal import escape_unencodable

_WIDEST_COLUMN = 60


@click.command("config")
@click.argument("target", required=False)
@config_options
@click.option("--explain", is_flag=True, help="Say which file and line set each value.")
@json_option
def command(
    target: str | None,
    files: tuple[Path, ...],
    overrides: tuple[str, ...],
    explain: bool,
    as_json: bool,
) -> None:
    """Print the merged config of a script or a config file.

    With no TARGET, start from the working folder's config.yml.
    """
    merged = _load(target, files, overrides)
    config = resolve(merged.tree, merged.origins)
    # A wrong setting is refused here as it would be at a launch.
    tidy(config.get(SETTINGS_SECTION) or {})
    if as_json:
        click.echo(json.dumps(_explanation(merged, config) if explain else config, indent=2))
    else:
        text = _table(_explanation(merged, config)) if explain else dump(config)
        escape_unencodable()
        click.echo(printable_lines(text), sys.stdout, nl=False)


def _load(target: str | None, files: tuple[Path, ...], overrides: tuple[str, ...]) -> Layer:
    if target is None:
        return load_layers(None, files, overrides)
    name, function = split_target(target)
    path = Path(name)
    if path.suffix != ".py":
        return load_files([path, *files], overrides)
    if not path.is_file():
        raise missing_file(path, str(path))
    if function:
        return function_launcher().config(path, files, overrides)
    return load_layers(path, files, overrides)


def _explanation(merged: Layer, config: Config) -> dict[str, dict[str, Any]]:
    rows = {}
    for path, written in leaves(merged.tree):
        value = value_at(config, path)
        rows[dotted(path)] = {"value": value, "origin": merged.origins[path]}
        if repr(written) != repr(value):
            rows[dotted(path)]["written"] = written
    return rows


def _table(rows: dict[str, dict[str, Any]]) -> str:
    values = [f"{key}: {json.dumps(row['value'], ensure_ascii=False)}" for key, row in rows.items()]
    width = min(max(map(len, values), default=0), _WIDEST_COLUMN)
    lines = []
    for value, row in zip(values, rows.values(), strict=True):
        reference = f", as {row['written']}" if "written" in row else ""
        lines.append(f"{value:<{width}}  # {row['origin']}{reference}\n")
    return "".join(lines)
