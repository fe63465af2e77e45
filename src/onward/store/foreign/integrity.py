"""Judges whether another program's checkpoint is whole, from its container and without torch."""

import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

from onward.store.foreign.pickles import LEGACY_MAGIC, read_pickle, skip_legacy_preamble

_CUT_SHORT = "it is cut short"
_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF\r\n\x1a\n"
_PICKLES = tuple(pickle.PROTO + bytes([version]) for version in range(2, 6))
_LONGEST_HEADER = 100_000_000  # the safetensors format's own limit
_STATE_SUFFIXES = {
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npz", ".pkl", ".json"),
    *(".h5", ".hdf5", ".keras"),
}
_ITEM_SIZES = {
    f"{kind}Storage": size
    for size, kinds in {
        1: ("Byte", "Char", "Bool"),
        2: ("Half", "BFloat16", "Short"),
        4: ("Float", "Int"),
        8: ("Double", "Long"),
    }.items()
    for kind in kinds
}


def damage_of(path: Path) -> str | None:
    """Say what is wrong with a file or a folder of files, or return None. Unknown formats pass."""
    try:
        if path.is_dir():
            return _folder_damage(path)
        if path.exists() and not path.is_file():
            return "it is not a file"
        with path.open("rb") as file:
            return _file_damage(file, path.suffix)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"


def _folder_damage(folder: Path) -> str | None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in files:
        if file.suffix in _STATE_SUFFIXES and (damage := damage_of(file)):
            return f"{file.relative_to(folder)}: {damage}"
    return None if files else "it is empty"


def _file_damage(file: IO[bytes], suffix: str) -> str | None:
    size, head = os.fstat(file.fileno()).st_size, file.read(32)
    file.seek(0)
    if not size:
        return "it is empty"
    if suffix == ".safetensors":
        return _safetensors_damage(file, size)
    if suffix == ".json":
        return _json_damage(file)
    if _ZIP.startswith(head[:4]):
        return _zip_damage(file)
    if _HDF5.startswith(head[:8]):
        return _hdf5_damage(file, size)
    if head.startswith(_PICKLES):
        return _legacy_damage(file, size) if LEGACY_MAGIC in head else _pickle_damage(file)
    if head[4:10] == b'\0\0\0\0{"':
        return _safetensors_damage(file, size)
    # After a power cut, a file may have its length and none of its data.
    if not any(head) and suffix in _STATE_SUFFIXES:
        return "it begins with zeros"
    return _zip_damage(file) if zipfile.is_zipfile(file) else None


def _zip_damage(file: IO[bytes]) -> str | None:
    """Have `zipfile` check each member. Its `testzip` would fail a file that has no checksums."""
    try:
        archive = zipfile.ZipFile(file)
    except Exception:  # A damaged directory raises half a dozen kinds of error.
        return _CUT_SHORT
    for member in archive.infolist():
        try:
            with archive.open(member) as content:
                # torch.serialization.set_crc32_options(False) leaves zeros for checksums.
                while member.CRC and content.read(1 << 20):
                    pass
        except Exception:
            return f"the checksum of {member.filename} is wrong"
    return None


def _safetensors_damage(file: IO[bytes], size: int) -> str | None:
    """Compare the file's length with its header's.

    `safetensors.safe_open` would import NumPy or torch, would not give the missing length, and
    would refuse a dtype that is newer than itself.
    """
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        return _CUT_SHORT
    try:
        header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "its header is damaged"
    expected = 8 + length + end
    return None if size == expected else f"it has {size:,} bytes instead of {expected:,}"


def _hdf5_damage(file: IO[bytes], size: int) -> str | None:
    """Compare the file's length with the superblock's, which a writer sets as it flushes."""
    block = file.read(96)
    if len(block) < 96:
        return _CUT_SHORT
    version = block[8]
    width, first = (block[13], 24 + 4 * version) if version < 2 else (block[9], 12)
    length = int.from_bytes(block[first + 2 * width : first + 3 * width], "little")
    return None if size == length else f"it has {size:,} bytes instead of {length:,}"


def _legacy_damage(file: IO[bytes], size: int) -> str | None:
    """Check torch's old format, which has no checksums, against the length of each storage."""
    lengths: dict[str, int] = {}

    def note(saved: Any) -> Any:
        if saved[0] == "storage":
            _, kind, key, _, count, *_ = saved
            lengths[key] = 8 + count * _ITEM_SIZES.get(kind.rpartition(".")[2], 1)
        return saved[1]  # the storage's type, or the class of a module that was pickled whole

    try:
        skip_legacy_preamble(file)
        read_pickle(file, stored=note)
        read_pickle(file)  # the storages' order
    except (EOFError, LookupError, pickle.UnpicklingError):
        return _CUT_SHORT
    except Exception:  # Short of the end, it may be that only the file's own classes can read it.
        return _CUT_SHORT if file.tell() >= size else None
    return _CUT_SHORT if size < file.tell() + sum(lengths.values()) else None


def _pickle_damage(file: IO[bytes]) -> str | None:
    file.seek(-1, os.SEEK_END)
    return None if file.read(1) == pickle.STOP else _CUT_SHORT


def _json_damage(file: IO[bytes]) -> str | None:
    try:
        json.load(file)
    except (ValueError, RecursionError):
        return "it is not whole JSON"
    return None
