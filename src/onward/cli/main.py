"""Finds the subcommand, and turns Onward's errors into one line and an exit code."""

import importlib
import logging
import sys
from typing import NoReturn

import click

from onward import compat_table
from onward.errors import INTERRUPTED, OnwardError, printable_lines, suggestion
from onward.runs.places import path_error
from onward.runs.remote import with_urls

# Each is a module of this package that defines `command`.
_COMMANDS = (
    "check",
    "completion",
    "config",
    "demo",
    "diff",
    "export",
    "fork",
    "logs",
    "ls",
    "replay",
    "report",
    "resume",
    "run",
    "show",
    "stop",
    "submit",
    "verify",
)


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs, so that none pays for another's imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        optional = compat_table.COMMANDS if compat_table.is_installed() else {}
        return sorted([*_COMMANDS, *optional])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in _COMMANDS:
            command = importlib.import_module(f"onward.cli.{cmd_name}").command
        elif cmd_name in compat_table.COMMANDS:
            command = compat_table.load(compat_table.COMMANDS[cmd_name])
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if (
            not ctx.resilient_parsing
            and args[0] not in names
            and (hint := suggestion(args[0], names))
        ):
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="onward")
def onward() -> None:
    """Run a training job to its end."""


def main() -> None:
    """Run the command line and exit. This is the entry point of `onward`."""
    logging.basicConfig(format="onward: %(message)s")
    try:
        sys.exit(onward(prog_name="onward", standalone_mode=False))
    except click.ClickException as error:
        if type(error) is click.UsageError:  # It may quote an argument as it was typed.
            error = click.UsageError(printable_lines(error.message), error.ctx)
        error.show()
        sys.exit(error.exit_code)
    except OnwardError as error:
        _exit_with(error)
    except OSError as error:
        if not (explained := path_error(error)):
            raise
        _exit_with(explained)
    except click.Abort:
        sys.exit(INTERRUPTED)


def _exit_with(error: OnwardError) -> NoReturn:
    click.echo(f"onward: {printable_lines(with_urls(error))}", err=True)
    sys.exit(error.exit_code)
