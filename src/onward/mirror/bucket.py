"""Defines the few operations that the mirror needs of an object store, and their errors."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

from onward.errors import OnwardError


class Unreachable(OnwardError):
    """The store did not do what it was asked to. That says nothing about what it holds."""


class Refused(Unreachable):
    """The store has answered that the credentials or the bucket's name are wrong."""


class Conflict(Exception):
    """A conditional write found another version than the one that it expected."""


@dataclass(frozen=True)
class Version:
    """Holds one version of an object that is written conditionally."""

    content: bytes
    tag: str  # names this version to `Bucket.swap`
    modified: float  # by the store's clock


class Bucket(Protocol):
    """Stores objects under keys, below one URL. Any call may raise `Unreachable`.

    An object is either written once with `put`, or kept up to date with `swap`.
    """

    def put(self, key: str, content: bytes) -> None:
        """Write an object."""

    def get(self, key: str) -> Iterator[memoryview]:
        """Yield an object's content as it arrives, or nothing if the store says there is none."""

    def sizes(self, folder: str) -> dict[str, int]:
        """List the objects below a folder, with their sizes."""

    def delete(self, keys: Collection[str]) -> None:
        """Remove objects, whether they are there or not."""

    def read(self, key: str) -> Version | None:
        """Return what `swap` has last written, or None if the store says that there is nothing."""

    def swap(self, key: str, content: bytes, expected: str | None) -> str:
        """Replace the version with the tag `expected`, or create the first; return the new tag.

        Raises `Conflict` if that is not how the object stands.
        """
