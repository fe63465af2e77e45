"""Describes what a mirror holds: the files of one moment of a run, each as a list of pieces.

A piece is an object of at most `PIECE_SIZE` bytes, whose key is used only once. So a transfer needs
little memory whatever the file's size, a file that grows is sent only from where it has changed,
and a killed upload leaves ordinary objects, which the next launch can list and delete.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import xxhash

from onward.format import MIRROR_FILE, MIRROR_INDEX, PIECE_SIZE, MirrorKey
from onward.runs.paths import step_of
from onward.store.checkpoints import Damaged

_LABELLED = re.compile(r".*@([0-9]+)-[0-9]+")
_LONGEST_STEM = 200


class Piece(NamedTuple):
    label: str  # `TURN-NUMBER`: which holder of the lease wrote it, and as which of its objects
    checksum: str


@dataclass(frozen=True)
class StoredFile:
    stem: str  # what its pieces' keys begin with
    size: int
    modified: int  # in nanoseconds
    pieces: list[Piece]

    def key(self, number: int) -> str:
        return f"{self.stem}@{self.pieces[number].label}"

    def piece_size(self, number: int) -> int:
        return min(PIECE_SIZE, self.size - number * PIECE_SIZE)

    def sizes(self) -> dict[str, int]:
        """Return the size of each piece, by its key."""
        return {self.key(n): self.piece_size(n) for n in range(len(self.pieces))}


Files = dict[str, StoredFile]  # by path


@dataclass(frozen=True)
class Index:
    """Lists a run's files. Those of one checkpoint count together or not at all."""

    created: float  # as in `run.json`; it tells one run from another
    files: Files = field(default_factory=dict)  # all that is no checkpoint, by path in the run
    # By path in the run, such as `checkpoints/best` or `loops/0`.
    checkpoints: dict[str, Files] = field(default_factory=dict)
    # What `--checkpoints` matches, by path, oldest first. One that is a file has the one file ".".
    program: dict[str, Files] = field(default_factory=dict)

    def by_step(self) -> list[tuple[int, str]]:
        """List the checkpoints that the run can go on from, with their steps, newest first."""
        steps = ((step_of(PurePosixPath(name).name), name) for name in self.checkpoints)
        return sorted(((step, name) for step, name in steps if step is not None), reverse=True)

    @property
    def saved_step(self) -> int | None:
        return next((step for step, _ in self.by_step()), None)

    @property
    def has_state(self) -> bool:
        """Tell whether the run has saved anything, which another run must then not replace."""
        has_own = any(name.startswith("checkpoints/") for name in self.files)
        return bool(self.checkpoints or self.program or has_own)

    def every_file(self) -> Iterator[StoredFile]:
        for files in (self.files, *self.checkpoints.values(), *self.program.values()):
            yield from files.values()

    def render(self) -> bytes:
        return json.dumps(MIRROR_INDEX.dump(self), default=MIRROR_FILE.dump).encode()


def parse_index(content: bytes) -> Index:
    """Read an index, and refuse one whose paths lead out of the folder that they are fetched to."""
    try:
        stored = MIRROR_INDEX.load(json.loads(content))
        return Index(
            created=stored["created"],
            files=_files(stored["files"]),
            checkpoints={_inside(name): _files(f) for name, f in stored["checkpoints"].items()},
            program={name: _files(files) for name, files in stored["program"].items()},
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        raise Damaged("its index is not one of Onward's") from None


def _files(stored: dict[str, Any]) -> Files:
    files = {}
    for name, entry in stored.items():
        fields = MIRROR_FILE.load(entry)
        pieces = [Piece(*piece) for piece in fields.pop("pieces")]
        files[_inside(name)] = StoredFile(**fields, pieces=pieces)
    return files


def _inside(name: str) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError
    return name


def stem_for(path: str) -> str:
    """Return how a file's keys begin: with its path, in letters that every store takes."""
    parts = [re.sub(r"^\.|[^A-Za-z0-9_.=-]", "_", part) for part in path.split("/") if part]
    return f"{MirrorKey.FILES}/" + "/".join(parts)[:_LONGEST_STEM].rstrip("/")


def turn_of(key: str) -> int | None:
    """Return the turn of the lease in which an object was written, or None if it is not ours."""
    match = _LABELLED.fullmatch(key)
    return int(match[1]) if match else None


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)
