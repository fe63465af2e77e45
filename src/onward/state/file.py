"""State files: copying tensors into one, and reading them out of one.

A state file is one rank's part of a snapshot or a checkpoint, laid out as safetensors.
"""

import contextlib
import errno
import gc
import json
import math
import mmap
import os
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from onward.format import Tree
from onward.runs.paths import rank_file
from onward.store.layout import TREE, Layout, Spec, lay_out, read_header
from onward.tensors.distributed.sharding import Sharder, rows_of
from onward.tensors.host_copy import HostCopy, Pair, can_be_late, pin, unpin
from onward.tensors.pages import fault_in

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
        _wait_for(tensor.device for tensor in self.tensors.values())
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

    A large one is *warm* once a thread has faulted its pages in. The first `fill` from a device
    pins them.
    """

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._path, self._identity = path, _identify(path)
            self._mapping = mmap.mmap(file.fileno(), 0)
        self._bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self._pinned_for: torch.device | None = None
        self.seconds_pinning = 0.0  # zero until it has been tried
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

    @property
    def is_stale(self) -> bool:
        """Tell whether the store has given the file up, or resized it."""
        try:
            return _identify(self._path) != self._identity
        except OSError:
            return True

    def _warm(self) -> None:
        """Fault the pages in. A first touch takes many times as long as the copy itself."""
        address, size = self._bytes.data_ptr(), len(self._mapping)
        # In chunks, since the call holds a lock that the training thread needs to allocate.
        for start in range(0, size, _CHUNK):
            if error := fault_in(address + start, min(_CHUNK, size - start), for_writing=True):
                if error != errno.EINVAL:  # which an older kernel gives
                    return  # The store has shrunk the file, and a touch would be a SIGBUS.
                self._bytes.numpy()[start : start + _CHUNK : mmap.PAGESIZE] = 0

    def fill(self, state_file: StateFile, late: Collection[str] = ()) -> HostCopy | None:
        """Copy a state file in, and return what is still on its way from a device, if anything.

        The script may change its tensors again at once, or those named `late` after the fence.
        """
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
        held, self._stamps = self._stamps, {}
        on_devices: dict[str, Pair] = {}
        for view, (name, tensor) in zip(self._views, state_file.tensors.items(), strict=True):
            if name in held and held[name] == state_file.stamps.get(name):
                continue
            if tensor.is_cpu:
                view.copy_(tensor)
            else:
                on_devices[name] = view, tensor
        late = set(late) - state_file.stamps.keys()  # A stamp would vouch for a torn copy.
        copy = self._copy_from_devices(on_devices, late) if on_devices else None
        self._stamps = state_file.stamps
        return copy

    def _copy_from_devices(self, pairs: dict[str, Pair], late: set[str]) -> HostCopy | None:
        devices = dict.fromkeys(tensor.device for _, tensor in pairs.values())
        if not self.seconds_pinning:
            began, device = time.perf_counter(), next(iter(devices))
            self._pinned_for = device if pin(self._bytes, device) else None
            self.seconds_pinning = time.perf_counter() - began
        if self._pinned_for:
            later = {n: pair for n, pair in pairs.items() if n in late and can_be_late(pair[1])}
            return HostCopy([pair for name, pair in pairs.items() if name not in later], later)
        _wait_for(devices)
        for view, tensor in pairs.values():
            view.copy_(tensor)
        return None

    def close(self) -> None:
        """Unpin, without which the memory is not freed. The mapping ends with its last user."""
        if self._warming:
            self._warming.join()
        if self._pinned_for:
            unpin(self._bytes, self._pinned_for)
            self._pinned_for = None


def _wait_for(devices: Iterable[torch.device]) -> None:
    """Wait for all streams of these devices, as the script may compute on some of its own."""
    for device in set(devices):
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def _identify(path: Path) -> tuple[int, int]:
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
        self._of_rank: dict[int, StoredStateFile] = {}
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
                parts.append(self._file_of(rank)._own(name)[start - held.start : stop - held.start])
        return torch.cat(parts)

    @property
    def of_each_rank(self) -> list["StoredStateFile"]:
        """The files of the ranks that took this snapshot, in their order.

        Of one that is spread over several machines, only those on this one. The ranks are then the
        same as before, so each finds its share in its own file.
        """
        ranks = range(self.tree[Tree.RANKS])
        return [self._file_of(r) for r in ranks if not self._files or rank_file(r) in self._files]

    def _file_of(self, rank: int) -> "StoredStateFile":
        if rank not in self._of_rank:
            path = self._files.get(name := rank_file(rank)) or self._path.with_name(name)
            self._of_rank[rank] = StoredStateFile(path)
        return self._of_rank[rank]

    def _own(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        offset = self._start + entry["data_offsets"][0]
        return _view(self._mapping, offset, _DTYPES[entry["dtype"]], entry["shape"])
