"""Describes what a job asks a supervisor to run."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onward.protocol.target import calls_start, split_target
from onward.supervisor.failures import Failure

# `-c` puts the working folder on the path, where `python script.py` does not.
_BOOT = (
    "import sys; sys.flags.safe_path or sys.path.pop(0); import onward.worker.boot as b; b.main()"
)


@dataclass(frozen=True)
class Program:
    """A command line to launch once for each rank."""

    words: Sequence[str]
    cwd: str
    environment: Mapping[str, str] = field(default_factory=dict)  # on top of the supervisor's
    # Whether it is expected to call `onward.start`, so that silence until then is no hang.
    uses_onward: bool = False
    may_fit: bool = False  # whether an adapter is expected to start a run for its trainer

    @classmethod
    def for_script(cls, words: Sequence[str], cwd: str) -> "Program":
        """Run `SCRIPT.py` or `SCRIPT.py:FUNCTION` with its arguments, under this interpreter."""
        uses_onward = calls_start(Path(cwd, split_target(words[0])[0]))
        return cls([sys.executable, "-c", _BOOT, *words], cwd, uses_onward=uses_onward)


class Task:
    """One program to get to its end. A job overrides what its own kind of program needs."""

    # Exit codes with which the program says that it has done its part.
    accepted: frozenset[int] = frozenset({0})

    def __init__(self, program: Program) -> None:
        self._program = program

    def program(self, failure: Failure | None) -> Program:
        """Return what to launch: at first, when `failure` is None, or for a restart."""
        return self._program

    def progress(self) -> object:
        """Return a value that changes when a program that reports no steps has got further.

        It is asked after each failure. One with a new value is no repeat, and so renews the
        restarts.
        """
        return None
