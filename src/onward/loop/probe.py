"""Lets `onward check` and `onward replay` look into a worker's loop."""

from onward.loop.engine import Engine


def attach(engine: Engine) -> None:
    """Called once in each attempt, before the script gets its `Run`."""
