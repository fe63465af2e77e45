"""Nothing public may vanish or change its meaning. `surface.txt` lists what users rely on.

Additions pass. To promise them too, run `python -m tests.release.test_surface`, which only adds.
"""

import dataclasses
import inspect
import re
import tempfile
from itertools import filterfalse
from pathlib import Path

import click

import onward
from onward import errors
from onward.cli.main import onward as commands
from onward.config.components import build
from onward.worker.start import end_current_run

PROMISED = Path(__file__).with_name("surface.txt")
# The lines that tests/compat/test_surface.py checks, since they go with onward/compat.
OF_COMPAT = re.compile(
    r"onward (cycle|splits|pipeline)\b|onward (run|submit) --(exp-name|workers|batch-size|ngpus"
    r"|resume-exp|resume-prefix|start-epoch|temp-model-path|local.rank) "
)


def parameters(name, function):
    """A line for each way to pass each argument, and one for its default."""
    listed = inspect.signature(function).parameters.values()
    for place, each in enumerate(each for each in listed if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind == each.VAR_POSITIONAL else '**'})"
            continue
        default = "" if each.default is each.empty else f"={each.default!r}"
        where = "keyword" if each.kind == each.KEYWORD_ONLY else place
        yield f"{name}({where}: {each.name}{default})"


def members(name, owner):
    fields = [f.name for f in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    for member in {*dir(owner), *fields}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(owner, member, None)):
                yield from parameters(f"{name}.{member}", value)


def library(run):
    for name in onward.__all__:
        value = getattr(onward, name)
        yield f"onward.{name}"
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [base for base in value.__mro__[1:] if base.__name__ in onward.__all__]
            yield from (f"onward.{name} is an {base.__name__}" for base in bases)
        elif name != "Run":  # Only `start` makes one, and it is listed below.
            yield from parameters(f"onward.{name}", value)
            if isinstance(value, type):
                yield from members(f"onward.{name}", value)
    yield from parameters("onward.config.components.build", build)
    yield from members("run", run)
    yield from members("loader", run.loader([0], batch_size=1))


def command_line():
    context = click.Context(commands)
    for name in commands.list_commands(context):
        yield f"onward {name}"
        for option in commands.get_command(context, name).params:
            if isinstance(option, click.Option):
                value = "" if option.is_flag else " VALUE"
                flags = (*option.opts, *option.secondary_opts)
                yield from (f"onward {name} {flag}{value}" for flag in flags)
    for name in ("FINISHED", "FAILED", "WRONG_USAGE", "STOPPED", "INTERRUPTED"):
        yield f"exit {getattr(errors, name)}: {name.lower()}"


def test_all_that_was_promised_is_still_there(start):
    promised = set(filterfalse(OF_COMPAT.match, PROMISED.read_text().splitlines()))

    assert "run.update(0: optimizer)" in promised
    assert sorted(promised - {*library(start()), *command_line()}) == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = {*library(onward.start(dir=folder, device="cpu")), *command_line()}
        end_current_run()
    lines |= set(PROMISED.read_text().splitlines())
    PROMISED.write_text("".join(line + "\n" for line in sorted(lines)))
