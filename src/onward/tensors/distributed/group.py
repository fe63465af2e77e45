"""The processes that train together, and how they tell each other small things."""

import datetime
import hashlib
import hmac
import os
import pickle
import socket
import struct
import sys
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from onward.errors import UsageError
from onward.tensors.buffers import Flat, can_flatten
from onward.tensors.distributed.mesh import Mesh

T = TypeVar("T")

_HEAD_SIZE = 512  # bytes; nearly every message fits, and so takes a single collective
_SIGNATURE_SIZE = 16
_LENGTH = struct.Struct("<Q")
# A rank may wait for another for as long as that one works. The watchdog judges hangs.
_SUPERVISED_TIMEOUT = datetime.timedelta(days=7)


class Group:
    """The ranks that train together. This base class is a single process, which waits for nobody.

    `exchange`, `broadcast` and `gather` are collectives: all ranks must call them together and in
    the same order. The code that calls them is the same for one rank and for many.
    """

    rank = 0
    size = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def exchange(self, value: T, tag: str) -> list[T]:
        """Return every rank's value, in the order of the ranks. All ranks must call this together.

        `tag` names the occasion, and completes the words "rank 0 is in". Ranks whose tags differ
        have taken different ways through the script, and get an error that says so.
        """
        return [value]

    def broadcast(self, tensors: list[torch.Tensor], source: int) -> None:
        """Overwrite the tensors with those of one rank."""

    def gather(self, data: torch.Tensor, width: int) -> torch.Tensor:
        """Return every rank's bytes as rows of this width, on their device. NCCL does not wait."""
        return torch.nn.functional.pad(data, (0, width - len(data)))[None]

    def close(self) -> None:
        """Leave the process group, if Onward has made it."""


class DistributedGroup(Group):
    """Joins the ranks through `torch.distributed`, in the script's process group if it has one.

    `exchange` pickles each value with its tag, and sends it straight to every other rank: over
    the sockets of a `Mesh` if all are on one machine, and else over gloo. A message that is too
    long for that takes a second collective. Gloo lets anybody connect, so with a `key` each
    message is signed, and is unpickled only if its signature is right.
    """

    def __init__(
        self, rank: int, size: int, address: str, backend: str, supervised: bool, key: bytes = b""
    ) -> None:
        """Meet the others at `address`: `file://PATH`, `tcp://HOST:PORT` or `env://`."""
        self._key = key
        self._is_ours = not dist.is_initialized()
        timeout = _SUPERVISED_TIMEOUT if supervised else None
        if self._is_ours and size == 1:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # Both listen even so.
                os.environ[variable] = socket.if_indextoname(1)
            dist.init_process_group(backend, None, timeout, size, rank, dist.HashStore())  # type: ignore[attr-defined]
        elif self._is_ours:
            dist.init_process_group(backend, address, timeout, size, rank)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Messages stay on the CPU, so that sending one does not wait for the GPU.
        is_gloo = dist.get_backend() == "gloo"
        self._control = dist.group.WORLD if is_gloo else dist.new_group(None, timeout, "gloo")
        self._has_nccl = has_nccl()
        self._flat: Flat | None = None  # of the last broadcast
        self._mesh: Mesh | None = None
        if self.size > 1:
            patience = None if supervised else dist.default_pg_timeout.total_seconds()
            self._mesh = Mesh.connect(
                self.rank, partial(self.exchange, tag="onward.start"), patience
            )

    def exchange(self, value: T, tag: str) -> list[T]:
        is_failing = isinstance(sys.exception(), Exception)
        data = pickle.dumps((tag, is_failing, value))
        if self._key:
            data = self._signature(data) + data
        data = _LENGTH.pack(len(data)) + data
        head = data[:_HEAD_SIZE].ljust(_HEAD_SIZE)
        received = self._mesh.swap(head) if self._mesh else self._swap(head)
        longest = _LENGTH.size + max(map(_LENGTH.unpack_from, received))[0]
        if longest > _HEAD_SIZE:
            received = self._swap(data.ljust(longest))
        messages = [pickle.loads(self._message_in(part)) for part in received]
        tags, failing, values = zip(*messages, strict=True)
        if len(set(tags)) > 1:
            if any(failing):  # It has come here through a `finally`, and a restart may cure that.
                raise sys.exception() or dist.DistError("Another rank has failed.")
            raise _diverged(tags)
        return list(values)

    def _message_in(self, part: memoryview) -> memoryview:
        """Return the pickle in what one rank has sent, if it is signed as it has to be."""
        data = part[_LENGTH.size :]
        if not self._key:
            return data
        message = data[_SIGNATURE_SIZE : _LENGTH.unpack_from(part)[0]]
        if not hmac.compare_digest(data[:_SIGNATURE_SIZE], self._signature(message)):
            raise dist.DistError("A message over gloo does not come from one of the run's ranks.")
        return message

    def _signature(self, message: bytes | memoryview) -> bytes:
        return hashlib.blake2b(message, key=self._key, digest_size=_SIGNATURE_SIZE).digest()

    def _swap(self, data: bytes) -> list[memoryview]:
        """Give every rank these bytes over gloo, and return theirs, which must be as many."""
        size, received = len(data), bytearray(len(data) * self.size)
        all_ = torch.frombuffer(received, dtype=torch.uint8)
        own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        if size > _HEAD_SIZE:
            dist.all_gather(list(all_.split(size)), own, self._control)
        else:  # This takes one hop, where gloo's all-gather goes round a ring.
            dist.all_to_all_single(all_, own.repeat(self.size), group=self._control)
        return [memoryview(received)[at : at + size] for at in range(0, len(received), size)]

    def broadcast(self, tensors: list[torch.Tensor], source: int) -> None:
        if not tensors:
            return
        staged = tensors
        if self._flat and self._flat.is_of(tensors):
            if self.rank == source:
                self._flat.gather()
        else:
            device = self._carrier(tensors[0].device)
            staged = [t if can_flatten(t, device) else _dense_copy(t, device) for t in tensors]
            self._flat = Flat(staged)
        data = self._flat.joined.view(torch.uint8)
        if self._mesh and data.is_cpu:
            self._mesh.broadcast(data.numpy().data, source)
        else:
            dist.broadcast(data, source)
        if self.rank != source:
            self._flat.scatter()
            for tensor, copy in zip(tensors, staged, strict=True) if staged is not tensors else ():
                if copy is not tensor:
                    tensor.data.copy_(copy)

    def gather(self, data: torch.Tensor, width: int) -> torch.Tensor:
        own = super().gather(data.to(self._carrier(data.device)), width)[0]
        rows = own.new_empty(self.size, width)
        dist.all_gather(list(rows), own)
        return rows.to(data.device)

    def _carrier(self, device: torch.device) -> torch.device:
        """Return the device on which the backend sends a tensor that is on this one."""
        if self._has_nccl:
            return torch.device("cuda", torch.cuda.current_device())
        return device if device.type == "cuda" else torch.device("cpu")

    def close(self) -> None:
        if self._mesh:
            self._mesh.close()
        if self._is_ours and dist.is_initialized():
            dist.destroy_process_group()


def has_nccl() -> bool:
    """Tell whether the process group sends a GPU's tensors by NCCL."""
    return "cuda:nccl" in dist.get_backend_config()


def _dense_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def _diverged(tags: Sequence[str]) -> UsageError:
    other = next(rank for rank, tag in enumerate(tags) if tag != tags[0])
    return UsageError(
        f"The ranks have taken different ways: rank 0 is in {tags[0]}, and rank {other} in "
        f"{tags[other]}. All ranks must call run.update and run.evaluate together, under FSDP2 "
        "also run.save(name), and leave a loop at the same step. Look for an `if` on the rank, "
        "or on a value that is each rank's own, or for a stream that splits itself by rank."
    )


def choose_backend(name: str, device: torch.device, is_sharded: bool = False) -> str:
    """Resolve `--backend` for this device."""
    if name == "auto":
        name = "nccl" if device.type == "cuda" else "gloo"
    if name == "nccl" and device.type != "cuda":
        raise UsageError(f"--backend nccl needs CUDA, but the device is {device}. Use gloo.")
    # FSDP2 may offload gradients, whose norm is then summed on the CPU. Otherwise the name stays
    # plain, as scripts and libraries compare `get_backend()` with it.
    return "cpu:gloo,cuda:nccl" if name == "nccl" and is_sharded else name
