"""State files: copying tensors into one, and reading them out of one.

A state file is one rank's part of a snapshot or a checkpoint, laid out as safetensors.
"""

import contextlib
import ctypes
import errno
import functools
import gc
import json
import math
import mmap
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from onward.format import Tree
from onward.runs.paths import rank_file
from onward.store.layout import TREE, Layout, Spec, lay_out, read_header
from onward.tensors.distributed.sharding import Sharder, rows_of

# Tensors of any other type are stored as their bytes.
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, from Linux 5.14 on
_CHUNK = 16 << 20


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause Python's collector while a state is taken or restored.

    Each tensor makes several small objects. With many tensors, the collections that those set off
    would take as long as the work itself, and find nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StateFile:
    """Lays out one state file, ready to be copied into a `Buffer` or written to disk.

    It refers to the script's live tensors until `release`. Given the file before it as `last`, it
    shares that one's layout if no name, type or shape has changed.
    """

    def __init__(
        self,
        tree: Any,
        tensors: Mapping[str, torch.Tensor],
        weights: Sequence[str],
        last: "StateFile | None" = None,
        stamps: Mapping[str, object] | None = None,
    ) -> None:
        """`stamps` has, for tensors that hardly ever change, a value that changes when they do."""
        self.stamps = stamps or {}
        text = json.dumps(tree, separators=(",", ":"), check_circular=False).encode()
        # Spare room keeps the layout, and so all that is cached for it, while the text grows.
        self.text = text.ljust(1 << (len(text) + 1024).bit_length())
        self.tensors = {name: _storable(tensor) for name, tensor in tensors.items()}
        self._key = (
            [(n, t.dtype, t.shape) for n, t in self.tensors.items()],
            len(self.text),
            weights,
        )
        self.layout: Layout
        if last and last._key == self._key:
            self.layout = last.layout
        else:
            specs = [
                Spec(name, DTYPE_NAMES[t.dtype], t.element_size(), tuple(t.shape), t.nbytes)
                for name, t in self.tensors.items()
            ]
            size = len(self.text)
            self.layout = lay_out([*specs, Spec(TREE, "U8", 1, (size,), size)], weights)

    def __getstate__(self) -> dict[str, Any]:
        """Copy the tensors to the CPU for another rank, which must not touch this GPU.

        The copy also keeps pickle from sending all the storage behind a view.
        """
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors.items()}
        return {**vars(self), "tensors": tensors}

    def release(self) -> None:
        """Let go of the tensors, which the script may be about to free."""
        self.tensors = {}

    def write(self, path: Path) -> None:
        """Write straight to disk, holding no more than one tensor in host memory."""
        with path.open("wb") as file:
            file.write(self.layout.header)
            for name in self.layout.offsets:
                if name == TREE:
                    file.write(self.text)
                elif self.tensors[name].numel():
                    file.write(_as_bytes(self.tensors[name].cpu()).numpy().data)
            file.flush()
            os.fsync(file.fileno())  # The store may be on another machine, and cannot do it.


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad or type(tensor) is not torch.Tensor:
        tensor = tensor.detach()
    return tensor if tensor.dtype in DTYPE_NAMES else _as_bytes(tensor)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _view(memory: mmap.mmap, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Make a tensor over mapped memory, in as few calls as may be: a state can have very many."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


class Buffer:
    """Maps one file of the snapshot store's memory into a worker, to be filled many times.

    A large one is *warm* once a thread has faulted its pages in, and pinned them for CUDA.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        with path.open("r+b") as file:
            self.identity = identify(path)
            self._mapping = mmap.mmap(file.fileno(), 0)
        self._bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self._device = device
        self._pinned = False
        self._layout: Layout | None = None
        self._views: list[torch.Tensor] = []
        self._stamps: Mapping[str, object] = {}  # of the tensors that it holds
        self._warming: threading.Thread | None = None
        if len(self._mapping) > _CHUNK:
            self._warming = threading.Thread(target=self._warm, name="onward-warm", daemon=True)
            self._warming.start()

    @property
    def warm(self) -> bool:
        return not (self._warming and self._warming.is_alive())

    def _warm(self) -> None:
        """Fault the pages in. A first touch takes many times as long as the copy itself."""
        madvise = ctypes.CDLL(None, use_errno=True).madvise
        address, size = self._bytes.data_ptr(), len(self._mapping)
        # In chunks, since the call holds a lock that the training thread needs to allocate.
        for start in range(0, size, _CHUNK):
            length = ctypes.c_size_t(min(_CHUNK, size - start))
            if madvise(ctypes.c_void_p(address + start), length, _POPULATE_WRITE) != 0:
                if ctypes.get_errno() != errno.EINVAL:  # which an older kernel gives
                    return  # The store has shrunk the file, and a touch would be a SIGBUS.
                self._bytes.numpy()[start : start + _CHUNK : mmap.PAGESIZE] = 0
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            self._pinned = int(torch.cuda.cudart().cudaHostRegister(address, size, 0)) == 0

    def fill(self, state_file: StateFile) -> None:
        """Copy a state file in. When this returns, the script may change its tensors again."""
        if self._warming:
            self._warming.join()
        layout = state_file.layout
        if self._layout is not layout:
            self._layout, self._stamps = layout, {}
            with torch.inference_mode(False):
                self._views = [
                    _view(self._mapping, layout.offsets[name], tensor.dtype, tensor.shape)
                    for name, tensor in state_file.tensors.items()
                ]
        self._mapping[: len(layout.header)] = layout.header
        self._mapping[layout.offsets[TREE] : layout.offsets[TREE] + len(state_file.text)] = (
            state_file.text
        )
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The script may compute on streams of its own.
        held, self._stamps = self._stamps, {}
        for view, (name, tensor) in zip(self._views, state_file.tensors.items(), strict=True):
            if name not in held or held[name] != state_file.stamps.get(name):
                view.copy_(tensor, non_blocking=self._pinned)
        self._stamps = state_file.stamps
        if self._pinned:
            torch.cuda.synchronize(self._device)

    def close(self) -> None:
        """Unpin. The mapping itself ends with the last reference to it."""
        if self._warming:
            self._warming.join()
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())
            self._pinned = False


def identify(path: Path) -> tuple[int, int]:
    """Return what changes when the file behind a path is another, or has another size."""
    status = os.stat(path)
    return status.st_ino, status.st_size


class StoredStateFile:
    """Maps one state file of a snapshot or a checkpoint for reading.

    The safetensors library would copy each tensor before a restore copies it again.
    """

    def __init__(
        self, path: Path, files: Mapping[str, Path] | None = None, read_only: bool = False
    ) -> None:
        """Open the file. `files` has the other ranks' files, unless they lie beside it.

        With `read_only` a write into one of its tensors is a crash, but the mapping does not count
        against a limit on the data segment.
        """
        self._path, self._files = path, files or {}
        with path.open("rb") as file:
            access = mmap.ACCESS_READ if read_only else mmap.ACCESS_COPY
            self._mapping = mmap.mmap(file.fileno(), 0, access=access)
        self._entries, self._start = read_header(memoryview(self._mapping))
        with warnings.catch_warnings():  # Torch warns of a read-only buffer, the first time.
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.tree = json.loads(self._own(TREE).numpy().tobytes())

    def tensor(self, name: str) -> torch.Tensor:
        """Return a view of the file, or a copy if it has to be put together from shards."""
        shape = self.tree[Tree.SHARDED].get(name)
        return self._rows(name, range(shape[0])) if shape else self._own(name)

    def sharded_reader(self, sharder: Sharder | None) -> Callable[[str], torch.Tensor] | None:
        """Make a reader of this rank's rows of a tensor, however many ranks stored it."""

        def read(name: str) -> torch.Tensor:
            assert sharder
            shape = self.tree[Tree.SHARDED][name]
            rows = rows_of(sharder.rank, sharder.ranks, shape[0])
            return sharder.wrap(self._rows(name, rows), shape)

        return read if sharder else None

    def _rows(self, name: str, wanted: range) -> torch.Tensor:
        parts = [self._own(name)[:0]]
        for rank in range(self.tree[Tree.RANKS]):
            held = rows_of(rank, self.tree[Tree.RANKS], self.tree[Tree.SHARDED][name][0])
            start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
            if start < stop:
                parts.append(
                    self.of_each_rank[rank]._own(name)[start - held.start : stop - held.start]
                )
        return torch.cat(parts)

    @functools.cached_property
    def of_each_rank(self) -> list["StoredStateFile"]:
        """The files of all the ranks that took this snapshot, in their order."""
        names = map(rank_file, range(self.tree[Tree.RANKS]))
        return [StoredStateFile(self._files.get(n) or self._path.with_name(n)) for n in names]

    def _own(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        offset = self._start + entry["data_offsets"][0]
        return _view(self._mapping, offset, _DTYPES[entry["dtype"]], entry["shape"])
