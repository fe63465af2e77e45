"""Refuses a path that cannot be meant as one, and puts the system's refusals into words."""

import os
import re

from onward.errors import BAD_PATH, OnwardError, UsageError

# With one slash too, which is what `pathlib` makes of two.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def refuse_url(place: object, what: str) -> None:
    """Refuse a URL for a file or folder, which would become a local folder such as `s3:`."""
    if _URL.match(text := str(place)):
        raise UsageError(
            f"{what} is {re.sub(':/+', '://', text, count=1)!r}; expected a path on a local or "
            "mounted disk, not a URL. To keep a copy of a run in a bucket, give --mirror URL."
        )
    if "\0" in text:
        raise UsageError(f"{what} is {text!r}, which cannot be a path.")


def working_folder() -> str:
    """Return the working folder, or say that it is gone."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError(
            "The working folder has been deleted. Go to one that exists: if it has been made "
            'again, with cd "$PWD".'
        ) from None


def path_error(error: OSError) -> UsageError | None:
    """Return the error to show if a path was at fault, and None for any other failure."""
    if error.filename is None and isinstance(error, FileNotFoundError):
        try:
            working_folder()
        except UsageError as gone:
            return gone
    elif error.filename is not None and error.errno in BAD_PATH:
        return UsageError(f"Cannot use {os.fsdecode(error.filename)!r}: {error.strerror}.")
    return None


def unwritable(path: object, error: OSError) -> OnwardError:
    """Return the error for a launch that cannot write. A wrong path is a usage error."""
    kind = UsageError if error.errno in BAD_PATH else OnwardError
    return kind(
        f"Cannot write to {path}: {error.strerror or error}. "
        "Make room or mend its permissions, or choose another --dir."
    )
