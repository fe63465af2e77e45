"""The entry point: finds a subcommand, and turns Onward's errors into a line and an exit code."""

import importlib
import logging
import os
import pkgutil
import sys

import click

from onward.errors import INTERRUPTED, OnwardError, suggestion


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs, so that none pays for another's imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Every module of this package defines `command`, unless its name begins with `_`."""
        names = (module.name for module in pkgutil.iter_modules([os.path.dirname(__file__)]))
        return sorted(name for name in names if name != "main" and not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"onward.cli.{cmd_name}").command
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
    logging.basicConfig(format="onward: %(message)s")
    try:
        sys.exit(onward(prog_name="onward", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except OnwardError as error:
        click.echo(f"onward: {error}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(INTERRUPTED)
