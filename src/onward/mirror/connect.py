"""Opens the store that a mirror's URL names, and puts its failures at the start into words."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from onward.errors import OnwardError, UsageError
from onward.mirror.bucket import Bucket, Refused, Unreachable
from onward.mirror.folder_bucket import FolderBucket


def folder_of(url: str) -> Path | None:
    """Return the folder that a `file://` URL names, or None for any other URL."""
    parts = urlsplit(url)
    return Path(unquote(parts.path)) if parts.scheme == "file" else None


def open_bucket(url: str) -> Bucket:
    """Return the store behind a URL that `config.settings.mirror_url` has checked."""
    if folder := folder_of(url):
        return FolderBucket(folder)
    try:
        from onward.mirror.cloud import CloudBucket
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{url} needs the package {error.name}. Install Onward with its extra `mirror`, or: "
            "pip install obstore"
        ) from None
    return CloudBucket(url)


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    """Give a failure of the store, where nothing will retry it, its URL and a remedy."""
    try:
        yield
    except Refused as error:
        what = "path and its permissions" if folder_of(url) else "bucket's name and the credentials"
        raise UsageError(f"Cannot use the mirror {url}: {error}. Check the {what}.") from None
    except Unreachable as error:
        raise OnwardError(
            f"Cannot reach the mirror {url}: {error}. What it holds is not known, so nothing was "
            "done. Check the endpoint and the network, and try again."
        ) from None
