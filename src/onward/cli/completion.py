"""Defines `onward completion`, which prints a shell's completion script."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and runs in a shell.

    \b
    ~/.bashrc:    eval "$(onward completion bash)"
    ~/.zshrc:     eval "$(onward completion zsh)"
    config.fish:  onward completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(ctx.find_root().command, {}, "onward", "_ONWARD_COMPLETE").source())
