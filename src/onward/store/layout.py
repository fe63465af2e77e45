"""Lays out a state file. It is a safetensors file in memory too, so saving it converts nothing."""

import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from onward.format import StateFileMetadata

# The tensor of bytes that holds, as JSON, all state that is not a tensor.
TREE = "__tree__"

_ALIGNMENT = 64


class Spec(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    item_size: int
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Layout:
    header: bytes
    offsets: Mapping[str, int]  # from the start of the file
    size: int


def lay_out(specs: Sequence[Spec], weights: Sequence[str]) -> Layout:
    """Give each tensor its offset. `weights` names those that `first_nonfinite` will scan."""
    metadata = {StateFileMetadata.FRAMEWORK: "pt", StateFileMetadata.WEIGHTS: json.dumps(weights)}
    entries: dict[str, Any] = {"__metadata__": metadata}
    starts, end = {}, 0
    # The format allows no gaps, so wide types go first to keep every tensor aligned.
    for spec in sorted(specs, key=lambda spec: (-spec.item_size, spec.size % _ALIGNMENT != 0)):
        starts[spec.name], end = end, end + spec.size
        entries[spec.name] = {
            "dtype": spec.dtype,
            "shape": spec.shape,
            "data_offsets": [starts[spec.name], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    header = struct.pack("<Q", len(text)) + text
    offsets = {name: len(header) + start for name, start in starts.items()}
    return Layout(header, offsets, len(header) + end)


def read_header(content: memoryview) -> tuple[dict[str, Any], int]:
    """Return the header's entries by name, and the offset at which the data begins."""
    (length,) = struct.unpack_from("<Q", content)
    return json.loads(bytes(content[8 : 8 + length])), 8 + length


def checksum_rows(size: int) -> int:
    """Return into how many rows a tensor of so many bytes is cut for its checksum.

    Each row is summed as 64-bit integers. That is exact in any order, so a device and the host
    agree, and it takes a device one kernel and no memory to speak of.
    """
    return math.gcd(size // 8, 256)


def checksum_of(row_sums: Any) -> int:
    return xxhash.xxh3_64_intdigest(row_sums.tobytes())


def torn_tensors(content: memoryview, checksums: Mapping[str, int]) -> Iterator[str]:
    """Name the tensors whose copy does not have the checksum that their device gave."""
    import numpy

    entries, header_size = read_header(content) if checksums else ({}, 0)
    for name, expected in checksums.items():
        start, end = (header_size + offset for offset in entries[name]["data_offsets"])
        rows = numpy.frombuffer(content[start:end], "<i8").reshape(checksum_rows(end - start), -1)
        if checksum_of(rows.sum(1)) != expected:
            yield name


# By type: a NumPy type of the same width, and the bits that are all set in NaN and infinity.
_EXPONENTS = {
    "F64": ("<u8", 0x7FF << 52),
    "F32": ("<u4", 0xFF << 23),
    "F16": ("<u2", 0x1F << 10),
    "BF16": ("<u2", 0xFF << 7),
}
_CHUNK = 1 << 18


def first_nonfinite(content: memoryview) -> str | None:
    """Return the name of a weight that holds NaN or infinity, if there is one."""
    import numpy  # Not at the top: the launch should not wait for it.

    entries, header_size = read_header(content)
    data = content[header_size:]
    names: list[str] = json.loads(entries["__metadata__"][StateFileMetadata.WEIGHTS])
    for name in names:
        if entries[name]["dtype"] not in _EXPONENTS:
            continue
        dtype, exponent = _EXPONENTS[entries[name]["dtype"]]
        start, end = entries[name]["data_offsets"]
        bits = numpy.frombuffer(data[start:end], dtype)
        for first in range(0, len(bits), _CHUNK):
            if (bits[first : first + _CHUNK] & exponent).max() == exponent:
                return name
    return None
