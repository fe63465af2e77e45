"""`manifest.json`: what a checkpoint is, and the size and checksum of each of its files."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from onward.errors import CheckpointError
from onward.runs.paths import MANIFEST
from onward.runs.record import FORMAT

_CHUNK = 1 << 20


class Damaged(CheckpointError):
    """A checkpoint is not what was written. The message says how it differs."""


@dataclass(frozen=True)
class Manifest:
    step: int
    epoch: int
    epoch_ended: bool  # whether it was taken between two epochs
    name: str | None
    time: float
    metrics: dict[str, Any]
    files: dict[str, dict[str, Any]]  # by file name: "bytes" and "xxh3"

    def render(self) -> bytes:
        return _render({"format": FORMAT, **asdict(self)})


def _render(fields: dict[str, Any]) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
    return json.dumps({**fields, "checksum": checksum}, indent=2).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
        fields = dict(json.loads(content))
        checksum, version = fields.pop("checksum", None), fields.pop("format")
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except OSError as error:
        raise Damaged(f"{MANIFEST} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged(f"{MANIFEST} is cut short or is no manifest") from None
    expected = _render({"format": FORMAT, **fields})
    # If only the version differs from what the checksum covers, the version is the damage.
    if (
        isinstance(version, int)
        and version > FORMAT
        and json.loads(expected)["checksum"] != checksum
    ):
        raise CheckpointError(
            f"{folder} has format {version}, and this Onward reads up to {FORMAT}. Upgrade Onward."
        )
    if content != expected:
        raise Damaged(f"{MANIFEST} does not match its checksum")
    try:
        manifest = Manifest(**fields)
        plain_names = all(Path(name).name == name for name in manifest.files)
    except TypeError:
        plain_names = False
    if not plain_names:
        raise Damaged(f"{MANIFEST} is no manifest of Onward's")
    return manifest


def verify(folder: Path) -> Manifest:
    """Read a whole checkpoint and compare it with its manifest."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        try:
            size = (folder / name).stat().st_size
            if size != expected["bytes"]:
                raise Damaged(f"{name} has {size:,} bytes instead of {expected['bytes']:,}")
            if file_checksum(folder / name) != expected["xxh3"]:
                raise Damaged(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None
    return manifest


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()
