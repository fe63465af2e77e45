"""Writes the batch script of `onward submit`."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence

from onward.config.units import parse_duration
from onward.errors import UsageError
from onward.slurm.commands import SRUN_OPTIONS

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
    return name, match["value"] if match["long"] else match["rest"]


def batch_script(options: Mapping[str, str | None], command: Sequence[str]) -> str:
    """Return a script that runs `command` once on each machine, with these options of sbatch."""
    defaults = {"--ntasks-per-node": "1", "--open-mode": "append"}
    requeue = {} if "--no-requeue" in options else {"--requeue": None}
    directives = [_directive(*each) for each in {**defaults, **requeue, **options}.items()]
    lines = [
        "#!/bin/bash",
        *directives,
        "",
        "# Slurm kills what is left of a job once this shell has ended, so it waits for the save.",
        "trap : TERM USR1",
        f"srun {shlex.join(SRUN_OPTIONS)} \\",
        f"    {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {name}"
    if not value or re.search(r"[\x00-\x1f\x7f]", value):
        raise UsageError(f"{name} is {value!r}; expected one line of text, as sbatch needs.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        # sbatch has quoting rules of its own: a backslash escapes even within single quotes.
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{'=' if name.startswith('--') else ' '}{value}"
