"""Reads what `torch.save` and safetensors write, onto the CPU, without running code from it.

`store.foreign.pickles` reads the pickle, and says why `torch.load` cannot. This module supplies
what needs torch or NumPy: the storages, and the short list of names that become real values.
"""

import argparse
import collections
import datetime
import io
import mmap
import struct
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import safetensors.torch
import torch

from onward.errors import CheckpointError
from onward.store.foreign.pickles import (
    LEGACY_MAGIC,
    Rules,
    StandIn,
    read_pickle,
    skip_legacy_preamble,
)
from onward.store.layout import TREE

_CHUNK = 4 << 20

_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    # Quantized tensors become stand-ins, which hold these whole numbers.
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
    "Untyped": torch.uint8,
}
_DTYPES = {f"torch.{k}": v for k, v in vars(torch).items() if isinstance(v, torch.dtype)}


class _Unsupported(Exception):
    """Reports a file that is whole but of another kind. The message says what to do."""


class _Storage(NamedTuple):
    data: torch.Tensor  # of bytes
    dtype: torch.dtype


def read_file(path: Path) -> Any:
    """Read a file, whose format is told by its content and not by its name."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if head.startswith(b"PK\x03\x04"):
            return _read_zip(path)
        if head[8:9] == b"{":
            return _read_safetensors(path)
        if LEGACY_MAGIC in head:
            return _read_legacy(path)
        if head.startswith(b"version https://git-lfs"):
            raise _Unsupported("it is a Git LFS pointer. Fetch the file with `git lfs pull`")
        kind = "neither what torch.save writes nor safetensors" if head else "empty"
        raise _Unsupported(f"it is {kind}. Check the path, or copy the file again")
    except _Unsupported as reason:
        raise CheckpointError(f"Cannot read {path}: {reason}.") from None
    except (PermissionError, FileNotFoundError) as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # Damage shows as whatever the next instruction stumbles over.
        cause = str(error).strip().partition("\n")[0][:200]
        raise CheckpointError(
            f"{path} is cut short or damaged ({type(error).__name__}: {cause}). "
            "Copy it again, or use an earlier checkpoint."
        ) from None


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    tensors = safetensors.torch.load_file(path)
    if TREE in tensors:
        raise _Unsupported("it is one file of an Onward checkpoint. Give the checkpoint's folder")
    # The library maps the file, which may be overwritten while the tensors are in use.
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "constants.pkl" in entries:
            raise _Unsupported("it is a TorchScript program. Save its state_dict() instead")
        if "data.pkl" not in entries:
            raise _Unsupported("it is a zip file with no checkpoint of torch's. Check the path")
        if not any(entry.CRC for entry in entries.values()):  # Torch can be told to write none.
            for entry in entries.values():
                del entry.CRC
        if "byteorder" in entries and archive.read(entries["byteorder"]) == b"big":
            raise _Unsupported("it is big-endian. Save it again on a little-endian machine")
        storages: dict[str, torch.Tensor] = {}

        def stored(saved: Any) -> _Storage:
            _, kind, key, _, count = saved
            dtype, entry = _storage_type(kind), entries[f"data/{key}"]
            if entry.file_size != count * dtype.itemsize:
                raise ValueError(f"{entry.filename} has the wrong size")
            if key not in storages:
                with archive.open(entry) as file:
                    storages[key] = _read_bytes(file, entry.file_size)
            return _Storage(storages[key], dtype)

        pickled = io.BytesIO(archive.read(entries["data.pkl"]))
        return read_pickle(pickled, _RULES, stored)


def _read_legacy(path: Path) -> Any:
    """Read the format before PyTorch 1.6: a preamble, the object, and then the storages."""
    dtypes: dict[str, torch.dtype] = {}
    storages: dict[str, torch.Tensor] = {}

    def note(saved: Any) -> Any:
        if saved[0] != "module":
            dtypes[saved[2]] = _storage_type(saved[1])
        return saved[1]

    def stored(saved: Any) -> Any:
        if saved[0] == "module":  # a class, with its source code
            return saved[1]
        _, _, key, _, _, view = saved
        data, dtype = storages[key], dtypes[key]
        return _Storage(data[view[1] * dtype.itemsize :] if view else data, dtype)

    # Mapped, so that no read allocates more than the file holds.
    with path.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as file:
        skip_legacy_preamble(file)
        start = file.tell()
        # Only the object says how wide each storage's elements are, so it is read twice.
        read_pickle(file, stored=note)
        for key in read_pickle(file):
            size = struct.unpack("<Q", file.read(8))[0] * dtypes[key].itemsize
            if size > len(file) - file.tell():
                raise EOFError("a tensor reaches past the end of the file")
            storages[key] = _read_bytes(file, size)
        file.seek(start)
        return read_pickle(file, _RULES, stored)


def _storage_type(name: str) -> torch.dtype:
    """Return the dtype of `torch.FloatStorage`, `torch.cuda.FloatStorage` and the like."""
    return _STORAGE_TYPES[name.rpartition(".")[2].removesuffix("Storage")]


def _read_bytes(file: Any, size: int) -> torch.Tensor:
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    target = data.numpy().data
    for start in range(0, size, _CHUNK):
        target[start : start + _CHUNK] = file.read(min(_CHUNK, size - start))
    return data


def _tensor(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool = False,
    hooks: object = None,
    flags: dict[str, bool] | None = None,
) -> torch.Tensor:
    flat = storage.data.view(storage.dtype) if len(storage.data) else storage.data.to(storage.dtype)
    # Unlike `set_`, which would grow the storage, this refuses a view that reaches past it.
    tensor = flat.as_strided(shape, stride, flat.storage_offset() + offset).detach()
    tensor = tensor.conj().resolve_conj() if flags and flags.get("conj") else tensor
    return -tensor if flags and flags.get("neg") else tensor


def _typed_tensor(storage: _Storage, *rest: Any) -> torch.Tensor:
    offset, shape, stride, _, _, dtype, *flags = rest
    return _tensor(_Storage(storage.data, dtype), offset, shape, stride, False, None, *flags)


def _parameter(data: torch.Tensor, requires_grad: bool, *rest: object) -> torch.Tensor:
    return torch.nn.Parameter(data, requires_grad)


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], check_invariants=True)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)


def _of_items(kind: Callable[..., Any]) -> Callable[..., Any]:
    def build(items: Any = (), *options: Any) -> Any:
        # Given a number or a range, some of these would fill the memory.
        if not isinstance(items, list | tuple | dict | bytes):
            raise ValueError(f"it makes a container of a {type(items).__name__}")
        return kind(items, *options)

    return build


def _default_dict(factory: Any = None) -> Any:
    factories = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str)}
    return collections.defaultdict(factories.get(factory))


def _bytes(data: Any) -> bytes:
    """Return data as bytes, which old pickle protocols hold as text."""
    return data.encode("latin-1") if isinstance(data, str) else bytes(memoryview(data))


def _array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    if not isinstance(dtype, numpy.dtype):
        raise ValueError("it holds an array with no type")
    if dtype.hasobject:
        return numpy.fromiter(_of_items(list)(data), dtype).reshape(shape)
    flat = numpy.frombuffer(_bytes(data), dtype) if dtype.itemsize else numpy.zeros(1, dtype)
    return flat.reshape(shape, order=order).copy(order)


def _array_from_state(args: Any, state: Any) -> Any:
    _, shape, dtype, fortran, data = state
    return _array(data, dtype, shape, "F" if fortran else "C")


def _dtype(args: Any, state: Any) -> Any:
    """Build a dtype anew, since NumPy's own `__setstate__` trusts its input with raw pointers."""
    code = args[0]
    _, order, subarray, names, fields, size = state[:6]
    if subarray:
        return numpy.dtype(subarray)
    if names:
        formats, offsets = ([fields[name][part] for name in names] for part in (0, 1))
        return numpy.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
        )
    if code in ("M8", "m8") and (unit := _bytes(state[8][1][0]).decode()) != "generic":
        code += f"[{state[8][1][1]}{unit}]"
    return numpy.dtype("O" if code.startswith("O") else order + code)


_PLAIN_BUILDERS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{k.__name__}": _of_items(k) for k in (set, frozenset, list, tuple, dict)},
    **{f"builtins.{kind.__name__}": kind for kind in (complex, range, slice)},
    "builtins.bytes": lambda data=b"": _bytes(data),
    "builtins.bytearray": lambda data=b"", encoding=None: bytearray(_bytes(data)),
    "_codecs.encode": lambda text, encoding: _bytes(text),
    "copyreg._reconstructor": lambda kind, base, state: StandIn(kind, (state,) if state else ()),
    "collections.OrderedDict": _of_items(collections.OrderedDict),
    "collections.Counter": _of_items(collections.Counter),
    "collections.deque": _of_items(collections.deque),
    "collections.defaultdict": _default_dict,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    **{f"pathlib.{name}": Path for name in ("Path", "PosixPath", "PurePosixPath")},
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype, ())[()],
    "numpy.core.numeric._frombuffer": _array,
}
_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
_TORCH_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *rest: data,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *rest: torch.from_numpy(data),
    "torch.serialization._get_layout": _LAYOUTS.__getitem__,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}
_RULES = Rules(
    builders=_PLAIN_BUILDERS | _TORCH_BUILDERS,
    late_builders={"numpy.dtype": _dtype, "numpy.core.multiarray._reconstruct": _array_from_state},
    constants=_DTYPES,
)
