"""Defines `onward verify`, which checks a run's checksums."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import click

from onward.cli.looking import complete_run, json_option, root_option
from onward.config.units import format_size
from onward.errors import FAILED, FINISHED, UsageError, printable
from onward.runs.remote import with_urls
from onward.store.audit import Finding, audit, set_aside
from onward.store.select import holds_other_files, locate


@click.command("verify")
@click.argument("run", default="latest", shell_complete=complete_run)
@root_option
@json_option
def command(run: str, root: Path | None, as_json: bool) -> int:
    """Check every checksum of a run, which may be training meanwhile. Exit 1 on damage.

    RUN is a path, a number, a prefix, a name or `latest`, which is the default. It may also be
    one checkpoint's folder. Nothing is changed.
    """
    place = locate(os.path.expanduser(run), root)
    if place.is_file() or holds_other_files(place):
        raise UsageError(f"{place} has no checksums of Onward's. Its files are another tool's.")
    findings, aside = audit(place), set_aside(place)
    damaged = sum(finding.damage is not None for finding in findings)
    if as_json:
        report = {"path": with_urls(place), "sound": not damaged, "set_aside": aside}
        click.echo(json.dumps({**report, "checkpoints": list(map(asdict, findings))}, indent=2))
    else:
        width = max(map(len, [*aside, *(finding.name for finding in findings)]), default=0)
        for finding in findings:
            click.echo(printable(f"{finding.name:<{width}}  {_verdict(finding)}"))
        for name in aside:
            click.echo(printable(f"{name:<{width}}  set aside by a resume, and no longer used"))
        summary = f"{len(findings) - damaged} sound, {damaged} damaged"
        click.echo(printable(f"{with_urls(place)}: {summary if findings else 'no checkpoint yet'}"))
    return FAILED if damaged else FINISHED


def _verdict(finding: Finding) -> str:
    if finding.damage:
        return f"DAMAGED: {finding.damage}"
    return f"sound, {format_size(finding.bytes)}"
