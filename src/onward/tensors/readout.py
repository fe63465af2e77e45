"""Brings values from a device to the host without waiting for them.

The host runs ahead of a GPU, and queues the next kernels while that computes. Each `.item()` ends
this: the host waits until the queue is empty, and the device then idles until it fills again.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from onward.protocol.status import WorkerStatus
from onward.tensors.torch_private import is_like_cuda
from onward.tensors.writing import in_a_row

T = TypeVar("T")
U = TypeVar("U")
Layout = list[tuple[torch.dtype, tuple[int, ...]]]  # of tensors that are packed as bytes


class Readout(Generic[T]):
    """A value that is on its way to the host. Only `get` waits, and only if it has not arrived."""

    def __init__(self, is_ready: Callable[[], bool], finish: Callable[[], T]) -> None:
        self._pending: tuple[Callable[[], bool], Callable[[], T]] | None = is_ready, finish
        self._value: Any = None

    def is_ready(self) -> bool:
        return not self._pending or self._pending[0]()

    def get(self) -> T:
        if self._pending:
            self._value, self._pending = self._pending[1](), None
        value: T = self._value
        return value

    def then(self, function: Callable[[T], U]) -> "Readout[U]":
        """Return the readout of what a function makes of this value."""
        return Readout(self.is_ready, lambda: function(self.get()))


def read_out(tensor: torch.Tensor, status: WorkerStatus) -> Readout[torch.Tensor]:
    """Queue a copy to the host, behind the kernels that compute the tensor."""
    if not is_like_cuda(tensor.device):
        with status.awaiting_device():
            copy = tensor.to("cpu", copy=True)
        return Readout(lambda: True, lambda: copy)
    copy = tensor.to("cpu", non_blocking=True)  # Torch gives it pinned memory.
    event = torch.accelerator.current_stream(tensor.device).record_event()

    def finish() -> torch.Tensor:
        if not event.query():
            with status.awaiting_device():
                event.synchronize()
        return copy

    return Readout(event.query, finish)


def to_bytes(tensors: Sequence[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, Layout]:
    """Copy tensors from any devices into one row of bytes. `from_bytes` needs the layout."""
    parts = [tensor.detach().to(device, non_blocking=True).contiguous() for tensor in tensors]
    layout = [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]
    return torch.cat([in_a_row(part).view(torch.uint8) for part in parts]), layout


def sizes_in(layout: Layout) -> list[int]:
    """Return the bytes that each tensor takes."""
    return [dtype.itemsize * math.prod(shape) for dtype, shape in layout]


def from_bytes(data: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
    """Return copies of the tensors at the start of a row of bytes."""
    sizes = sizes_in(layout)
    parts = zip(data[: sum(sizes)].split(sizes), layout, strict=True)
    return [part.clone().view(dtype).view(shape) for part, (dtype, shape) in parts]


class Backlog(deque[Readout[None]]):
    """What is left to do for earlier steps once their values have arrived, in their order."""

    def then(self, function: Callable[[], object]) -> None:
        """Call a function once all that is here now has been done: at once, if there is nothing."""

        def call(_: None) -> None:
            function()

        if self:
            self.append(self[-1].then(call))
        else:
            function()

    def work_off(self, wait: bool) -> None:
        """Do all of it or, without `wait`, as much as can be done at once."""
        while self and (wait or self[0].is_ready()):
            self.popleft().get()
