"""The errors that Onward explains in words instead of a traceback, and the exit codes."""

import contextlib
import difflib
import errno
import logging
import os
import sys
import traceback
from collections.abc import Iterable

FINISHED = 0
FAILED = 1
WRONG_USAGE = 2
STOPPED = 75
INTERRUPTED = 130

# What the system answers when a path is at fault, and not the disk.
BAD_PATH = (
    errno.EACCES,
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
)


class OnwardError(Exception):
    """A failure that no restart cures. The message gives what was found and what to do."""

    exit_code = FAILED


class UsageError(OnwardError):
    """A wrong command line, config or call."""

    exit_code = WRONG_USAGE


class NoDevice(UsageError):
    """The device that was asked for is not there. If it was a moment ago, it has failed."""


class CheckpointError(OnwardError):
    """State that cannot be stored, is damaged, or does not fit the script."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the nearest known word, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.expandtabs())


def printable_lines(text: str) -> str:
    """Escape control characters, but keep the line breaks of a message or a traceback."""
    return "\n".join(map(printable, text.split("\n")))


def logger(name: str) -> logging.Logger:
    """Return a module's logger, which escapes the control characters in its messages."""

    def escape(record: logging.LogRecord) -> bool:
        record.msg, record.args = printable_lines(record.getMessage()), ()
        return True

    log = logging.getLogger(name)
    log.addFilter(escape)
    return log


def announce(text: str) -> None:
    """Tell the user something, in Onward's name."""
    with contextlib.suppress(OSError):  # A closed terminal must not end the training.
        print(f"onward: {printable_lines(text)}", file=sys.stderr, flush=True)


def flush_output() -> None:
    """Write out what the script has printed, before a fork or an exit that would not."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or replaced
            stream.flush()


def script_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """An exception's frames, without Onward's own."""
    ours = os.path.dirname(__file__) + os.sep
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(ours)]


def describe(error: BaseException) -> str:
    """An exception in one line, with the innermost place in the script's own code."""
    lines = str(error).strip().splitlines()
    # Torch puts a loader worker's whole traceback into the message, the cause last.
    text = lines[-1 if "Original Traceback" in str(error) else 0][:300] if lines else ""
    libraries = (sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib", "<")
    frames = [frame for frame in script_frames(error) if not frame.filename.startswith(libraries)]
    place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' if text else ''}{text}{place}"
