"""Writes the batch script of `onward submit`."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from onward.config.units import parse_duration
from onward.errors import UsageError
from onward.runs.secrets import holds_secret, split_at_references
from onward.slurm.commands import EXIT_FILE_VARIABLE, SRUN_OPTIONS

_SLURM_TIME = re.compile(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}|unlimited|infinite", re.IGNORECASE)
_OPTION = re.compile(
    r"(?:--)?(?P<long>[a-z][a-z0-9-]+)(?:[= ](?P<value>.*))?|-(?P<short>[A-Za-z]) ?(?P<rest>.+)?",
    re.DOTALL,
)
_RESERVED = {
    "--wrap": "Onward writes the job's command itself",
    "--test-only": "pipe the script of --dry-run into sbatch --test-only instead",
    **dict.fromkeys(["--chdir", "-D"], "the job runs in the folder that you submit it from"),
    **dict.fromkeys(
        ["--ntasks", "-n", "--ntasks-per-node"],
        "Onward runs one task on each machine; give --nodes and --nproc",
    ),
}
_SRUN = f"""\
# Slurm kills what is left of a job once this shell has ended, so it waits for the save. It passes
# on the warnings that only it is sent. And it exits as the run does, where srun itself would fail
# for any kill for memory, even one that the run has got over.
srun() {{
    local file=$(mktemp) pid code
    trap : TERM
    trap 'kill -USR1 $pid' USR1
    trap 'kill -USR2 $pid' USR2
    {EXIT_FILE_VARIABLE}=$file exec srun "$@" &
    pid=$!
    while kill -0 $pid 2> /dev/null; do sleep 0.5; done  # `wait` misses one of two close signals.
    wait $pid
    code=$?
    [ -s "$file" ] && read -r code < "$file"
    rm -f "$file"
    return $code
}}"""
# `B:` asks for a signal to the shell alone. Passed on, any but these would make srun kill the run.
_TO_THE_SHELL_ALONE = re.compile(r"^(?=R?B)(R?)B(R?):(?!(SIG)?USR[12]|1[02]\b)", re.IGNORECASE)


def slurm_time(text: str) -> str:
    """Spell a time limit for Slurm. Its own spellings stay, so `90` is minutes; `1h30m` works."""
    if _SLURM_TIME.fullmatch(text):
        return text
    try:
        if not text[-1:].isalpha():
            raise ValueError
        hours, minutes = divmod(math.ceil(parse_duration(text) / 60), 60)
    except ValueError:
        raise UsageError(
            f"--time is {text!r}; expected minutes, or a time such as 4:00:00, 2-12 or 1h30m."
        ) from None
    return f"{hours}:{minutes:02d}:00"


def parse_option(text: str) -> tuple[str, str | None]:
    """Split one option of sbatch into its name and its value."""
    if not (match := _OPTION.fullmatch(text)):
        raise UsageError(
            f"--sbatch is {text!r}; expected one option of sbatch, such as --mail-type=END."
        )
    name = f"--{match['long']}" if match["long"] else f"-{match['short']}"
    if name in _RESERVED:
        raise UsageError(f"--sbatch cannot take {name}: {_RESERVED[name]}.")
    value = match["value"] if match["long"] else match["rest"]
    if name == "--signal" and value:
        value = _TO_THE_SHELL_ALONE.sub(r"\1\2:", value).removeprefix(":")
    return name, value


def exported(value: str, needed: Iterable[str]) -> tuple[str, dict[str, str]]:
    """Return `--export` with the `needed` variables and no secret's value, and those secrets."""
    items, secrets = [], {}
    for item in value.split(","):
        name, _, given = item.partition("=")
        if holds_secret(name, given):
            secrets[name] = given
        items.append(name if name in secrets else item)
    if (more := [name for name in needed if name not in items]) and items[0].upper() != "ALL":
        items = [item for item in items if item.upper() not in ("NONE", "NIL")] + more
    return ",".join(items), secrets


def batch_script(options: Mapping[str, str | None], command: Sequence[str]) -> str:
    """Return a script that runs `command` once on each machine, with these options of sbatch.

    The shell fills in the command's references to secrets, from the job's environment.
    """
    defaults = {"--ntasks-per-node": "1", "--open-mode": "append"}
    requeue = {} if "--no-requeue" in options else {"--requeue": None}
    directives = [_directive(*each) for each in {**defaults, **requeue, **options}.items()]
    lines = [
        "#!/bin/bash",
        *directives,
        "",
        _SRUN,
        f"srun {shlex.join(SRUN_OPTIONS)} \\",
        f"    {' '.join(map(_shell_word, command))}",
    ]
    return "\n".join(lines) + "\n"


def _shell_word(word: str) -> str:
    parts = split_at_references(word)
    parts[::2] = [text and shlex.quote(text) for text in parts[::2]]
    parts[1::2] = [f'"${{{name}:?}}"' for name in parts[1::2]]
    return "".join(parts) or "''"


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {name}"
    if not value or re.search(r"[\x00-\x1f\x7f]", value):
        raise UsageError(f"{name} is {value!r}; expected one line of text, as sbatch needs.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        # sbatch has quoting rules of its own: a backslash escapes even within single quotes.
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{'=' if name.startswith('--') else ' '}{value}"
