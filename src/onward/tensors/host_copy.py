"""Copies tensors from accelerators into pinned host memory, beside the training."""

import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from onward.store.layout import checksum_of, checksum_rows

Pair = tuple[torch.Tensor, torch.Tensor]  # a target on the host, and its source

_SMALLEST_LATE = 256 << 10  # bytes. Anything less is copied sooner than its checksum is launched.
_POOL_SIZE = 32  # streams of each priority, which `torch.Stream` hands out in turn
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_POLL = 0.001


def can_pin(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "cudart")


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Pin host memory for the devices of this type, and return whether that has worked.

    The caller waits, as pinning would spoil a CUDA graph that it captured meanwhile. Yet it happens
    on another thread: CUDA keeps a thread's last error, and the next kernel would raise it.
    """
    codes: list[int] = []

    def register() -> None:
        module = torch.get_device_module(device)
        with module.device(device):
            code = module.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)
        codes.append(int(code))

    if can_pin(device):
        thread = threading.Thread(target=register, name="onward-pin")
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting, and this is the last save.
            return False
        thread.join()
    return codes == [0]


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    torch.get_device_module(device).cudart().cudaHostUnregister(memory.data_ptr())


def can_be_late(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is worth a checksum, and can have one without a copy of itself."""
    is_aligned = not (tensor.nbytes % 8 or tensor.storage_offset() * tensor.itemsize % 8)
    return tensor.nbytes >= _SMALLEST_LATE and is_aligned and tensor.is_contiguous()


class Stopwatch:
    """Times what a device loses to something that the host does, from its creation until `stop`.

    The host's own clock would also count the work that the device still has in its queue.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.accelerator.current_stream(device)
        self._start = self._end = _mark(self._stream)

    def stop(self) -> None:
        self._end = _mark(self._stream)

    def seconds(self) -> float | None:
        """Return the time, or None if the device has not come to the end yet."""
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None


class HostCopy:
    """The values that tensors have now, on their way to pinned memory. The host does not wait.

    The *first* tensors are copied on each device's current stream, so the script may go on to
    change them. The *late* ones are copied on a side stream while training goes on, and must stay
    as they are until `fence`. Nothing can hold a script to that: a write through `.data`, a kernel
    of its own or a replayed graph leaves no trace. So the current stream takes a checksum of each
    late tensor, with which the finished copy is compared.
    """

    def __init__(self, first: Sequence[Pair], late: Mapping[str, Pair]) -> None:
        by_device: dict[torch.device, tuple[list[Pair], dict[str, Pair]]]
        by_device, began = defaultdict(lambda: ([], {})), time.monotonic()
        for pair in first:
            by_device[pair[1].device][0].append(pair)
        for name, pair in late.items():
            by_device[pair[1].device][1][name] = pair
        self._parts = [_DeviceCopy(device, *pairs) for device, pairs in by_device.items()]
        self.seconds_to_launch = time.monotonic() - began

    def fence(self) -> None:
        """Hold up what is launched from now on, but not the host, until all has been read."""
        for part in self._parts:
            part.fence()

    def is_done(self, patience: float = 0) -> bool:
        """Tell whether all has arrived, or does within so many seconds."""
        deadline = time.monotonic() + patience
        while not all(event.query() for part in self._parts for event in part.ends):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL)
        return True

    def wait(self) -> None:
        """Wait until all has arrived, from every device."""
        for part in self._parts:
            for event in part.ends:
                event.synchronize()

    def checksums(self) -> dict[str, int]:
        """Return what the late tensors held at the start, by name. The copy must be done."""
        return {name: value for part in self._parts for name, value in part.checksums()}

    def seconds_at_fence(self) -> float:
        """Return the longest that the fence has held a device up. The copy must be done."""
        return max((part.seconds_at_fence() for part in self._parts), default=0.0)


class _DeviceCopy:
    """One device's part of a `HostCopy`."""

    def __init__(self, device: torch.device, first: list[Pair], late: dict[str, Pair]) -> None:
        self._device = device
        self._late = late  # held, or the allocator could hand their memory out under the copy
        self._at_fence: torch.Event | None = None
        current = torch.accelerator.current_stream(device)
        side, *_ = pool = _streams_of(device)
        # The script may compute on streams of its own, as some do for a moving average.
        others = [stream for stream in pool if stream != current]
        for stream in others:
            current.wait_stream(stream)
        for target, source in first:
            target.copy_(source, non_blocking=True)
        sums = [_row_sums(source) for _, source in late.values()]
        self._sums = torch.cat(sums).to("cpu", non_blocking=True) if sums else torch.empty(0)
        ready = _mark(current)
        for stream in others:
            stream.wait_event(ready)
        with _on_stream(side):
            for target, source in late.values():
                target.copy_(source, non_blocking=True)
        self._done = _mark(side)
        self.ends = ready, self._done

    def fence(self) -> None:
        module = torch.get_device_module(self._device)
        # A capture runs nothing, and may not wait for work from outside itself.
        if self._at_fence or module.is_current_stream_capturing():
            return
        current = torch.accelerator.current_stream(self._device)
        self._at_fence = _mark(current)
        current.wait_event(self._done)

    def checksums(self) -> Iterator[tuple[str, int]]:
        start = 0
        for name, (target, _) in self._late.items():
            end = start + checksum_rows(target.nbytes)
            yield name, checksum_of(self._sums[start:end].numpy())
            start = end

    def seconds_at_fence(self) -> float:
        if not (self._at_fence and self._at_fence.query()):  # The copy was there first.
            return 0.0
        return max(self._at_fence.elapsed_time(self._done) / 1000, 0.0)


def _mark(stream: torch.Stream) -> torch.Event:
    event = torch.Event(stream.device, enable_timing=True)
    event.record(stream)
    return event


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.int64).view(checksum_rows(tensor.nbytes), -1).sum(1)


@functools.cache
def _streams_of(device: torch.device) -> list[torch.Stream]:
    """List the streams that a script can have: the pools of both usual priorities, the default."""
    pool = [torch.Stream(device, priority=level) for level in (0, -1) for _ in range(_POOL_SIZE)]
    default = torch.Stream(0, pool[0].device_index, pool[0].device_type)
    return [*pool, default]


@contextlib.contextmanager
def _on_stream(stream: torch.Stream) -> Iterator[None]:
    """Do as `with stream` does from torch 2.7 on."""
    before = torch.accelerator.current_stream(stream.device), torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        for earlier in before:  # Each makes its device the current one.
            torch.accelerator.set_stream(earlier)
