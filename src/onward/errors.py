"""The errors that Onward explains in words instead of a traceback, and the exit codes."""

import difflib
from collections.abc import Iterable

FINISHED = 0
FAILED = 1
WRONG_USAGE = 2
STOPPED = 75
INTERRUPTED = 130


class OnwardError(Exception):
    """A failure that no restart cures. The message gives what was found and what to do."""

    exit_code = FAILED


class UsageError(OnwardError):
    """A wrong command line, config or call."""

    exit_code = WRONG_USAGE


class CheckpointError(OnwardError):
    """State that cannot be stored, is damaged, or does not fit the script."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the nearest known word, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
