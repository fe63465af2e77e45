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
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.errors import UsageError

T = TypeVar("T")

_BUFFER_SIZE = 512  # bytes; nearly every message fits, and so takes a single collective
_SIGNATURE_SIZE = 16
_LENGTH = struct.Struct("<Q")
# A rank may wait for another for as long as that one works. The watchdog judges hangs.
_SUPERVISED_TIMEOUT = datetime.timedelta(days=7)


class Group:
    """The ranks that train together. This base class is a single process, which waits for nobody.

    `exchange` and `broadcast` are collectives: all ranks must call them together and in the same
    order. The code that calls them is the same for one rank and for many.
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

    def close(self) -> None:
        """Leave the process group, if Onward has made it."""


class DistributedGroup(Group):
    """Joins the ranks through `torch.distributed`, in the script's process group if it has one.

    `exchange` pickles each value with its tag, and gathers them on the CPU over gloo. A message
    that is too long for the standing buffers takes a second collective. Gloo lets anybody connect,
    so with a `key` each message is signed, and is unpickled only if its signature is right.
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
        self._device = "cuda" if dist.get_backend() == "nccl" else None  # NCCL takes no other.
        self._buffers = self._new_buffers(_BUFFER_SIZE)

    def _new_buffers(self, size: int) -> tuple[bytearray, bytearray, Any, Any]:
        own, all_ = bytearray(size), bytearray(size * self.size)
        views = (torch.frombuffer(data, dtype=torch.uint8) for data in (own, all_))
        return own, all_, next(views), list(next(views).split(size))

    def exchange(self, value: T, tag: str) -> list[T]:
        is_failing = isinstance(sys.exception(), Exception)
        data = pickle.dumps((tag, is_failing, value))
        if self._key:
            data = self._signature(data) + data
        data = _LENGTH.pack(len(data)) + data
        received = self._gather(data, self._buffers)
        longest = _LENGTH.size + max(_LENGTH.unpack_from(part)[0] for part in received)
        if longest > _BUFFER_SIZE:
            received = self._gather(data, self._new_buffers(longest))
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

    def _gather(self, data: bytes, buffers: Any) -> list[memoryview]:
        own, all_, own_tensor, all_tensors = buffers
        size = len(own)
        own[: min(len(data), size)] = data[:size]
        dist.all_gather(all_tensors, own_tensor, self._control)
        return [memoryview(all_)[start : start + size] for start in range(0, len(all_), size)]

    def broadcast(self, tensors: list[torch.Tensor], source: int) -> None:
        if not tensors:
            return
        # As bytes, so that tensors of every type travel in one collective.
        parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors]
        joined = torch.cat([part.to(self._device or parts[0].device) for part in parts])
        dist.broadcast(joined, source)
        if self.rank != source:
            for tensor, part in zip(tensors, joined.split([len(p) for p in parts]), strict=True):
                tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def close(self) -> None:
        if self._is_ours and dist.is_initialized():
            dist.destroy_process_group()


def _diverged(tags: Sequence[str]) -> UsageError:
    other = next(rank for rank, tag in enumerate(tags) if tag != tags[0])
    return UsageError(
        f"The ranks have taken different ways: rank 0 is in {tags[0]}, and rank {other} in "
        f"{tags[other]}. All ranks must call run.update and run.evaluate together, under FSDP2 "
        "also run.save(name), and leave a loop at the same step. Look for an `if` on the rank, "
        "or on a value that is each rank's own, or for a stream that splits itself by rank."
    )


def choose_backend(name: str, device: torch.device) -> str:
    """Resolve `--backend` for this device."""
    if name == "auto":
        return "nccl" if device.type == "cuda" else "gloo"
    if name == "nccl" and device.type != "cuda":
        raise UsageError(f"--backend nccl needs CUDA, but the device is {device}. Use gloo.")
    return name
