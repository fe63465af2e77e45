"""Copies modules' buffers: many small tensors as one, with one kernel and not one for each."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy
import torch

from onward.tensors.modules import BufferSlots, is_lazy
from onward.tensors.torch_private import foreach_copy
from onward.tensors.writing import in_a_row, write_into

_MOST_BY_FLAG = 1 << 28  # bytes of buffers, which the device goes through three times for that
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHAPE = operator.attrgetter("shape")


def can_flatten(tensor: torch.Tensor, device: torch.device) -> bool:
    """Tell whether a tensor is just a row of bytes on this device."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    is_plain = is_dense and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj())
    return is_plain and tensor.device == device and tensor.is_contiguous()


class Flat:
    """One tensor with room for the bits of several, whatever their types.

    Torch's kernels for lists go one by one through a list of mixed types, so all are viewed as
    integers of one width. Autograd does not see the writes, as it may still hold the tensors.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        word = _WORDS[math.gcd(8, *(tensor.element_size() for tensor in tensors))]
        self._memory = _memory_of(tensors)
        self.views = [in_a_row(tensor.data).view(word) for tensor in tensors]
        self.joined = torch.cat(self.views)
        self._parts = self.joined.split([len(view) for view in self.views])
        # On the CPU, NumPy joins them in a third of the time. `Tensor.numpy` would forbid resizing.
        self._arrays = list(map(numpy.from_dlpack, self.views)) if self.joined.is_cpu else None
        self._joined_array = self.joined.numpy() if self._arrays else None

    def is_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell whether these are its tensors, and still have the memory and shape that they had."""
        return _memory_of(tensors) == self._memory

    def gather(self) -> None:
        """Copy the tensors into `joined`."""
        if self._arrays:
            numpy.concatenate(self._arrays, out=self._joined_array)
        else:
            torch.cat(self.views, out=self.joined)

    def scatter(self) -> None:
        """Copy `joined` into the tensors."""
        foreach_copy(self.views, self._parts)

    def scatter_if(self, condition: torch.Tensor) -> None:
        """Do so if a flag on the device is set, without reading it. It uses `joined` up."""
        torch.where(condition.bool(), self.joined, torch.cat(self.views), out=self.joined)
        self.scatter()


def _memory_of(tensors: Sequence[torch.Tensor]) -> list[object]:
    return [*map(torch.Tensor.data_ptr, tensors), *map(_SHAPE, tensors)]


class BufferCopy:
    """The modules' buffers as they were at one moment, in memory that is used again.

    Nearly all are copied as one `Flat`. The odd ones, sparse or on another device, are cloned.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.slots = BufferSlots([])
        self._held: list[torch.Tensor | None] = []
        self._flat: Flat | None = None
        self._dense: list[torch.Tensor] = []
        self._memories: list[torch.Tensor] = []  # of those, which a forward pass may exchange
        self._odd: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with its copy
        self._has_lazy = False

    def take(self, slots: BufferSlots) -> None:
        if slots is not self.slots or not self._is_in_place():
            self.slots, self._held = slots, [owner[key] for owner, key in slots.each]
            self._has_lazy, self._flat = any(map(is_lazy, self._held)), None
            self._dense = [b for b in slots.present() if can_flatten(b, self._device)]
            self._memories = [buffer.data for buffer in self._dense]
            self._flat = Flat(self._dense) if self._dense else None
            odd = [b for b in slots.present() if not can_flatten(b, self._device)]
            self._odd = [(buffer, buffer.detach().clone()) for buffer in odd]
            return
        if self._flat:
            self._flat.gather()
        if self._odd:
            self._odd = [(buffer, buffer.detach().clone()) for buffer, _ in self._odd]

    def _is_in_place(self) -> bool:
        """Tell whether each slot still has its buffer, and each dense buffer its memory."""
        held = itertools.starmap(operator.getitem, self.slots.each)
        is_same = not self._has_lazy and all(map(operator.is_, held, self._held))
        return is_same and (not self._flat or self._flat.is_of(self._dense))

    def put_back(self) -> None:
        for (owner, key), buffer in zip(self.slots.each, self._held, strict=True):
            owner[key] = buffer
        if self._flat:
            self._flat.scatter()
            if not self._flat.is_of(self._dense):
                for buffer, memory in zip(self._dense, self._memories, strict=True):
                    buffer.data = memory
        for buffer, copy in self._odd:
            # Through `data`, as autograd may still hold the buffer for a backward pass.
            if buffer.layout != torch.strided:
                write_into(buffer, copy)
            elif buffer.shape == copy.shape:
                buffer.data.copy_(copy)
            else:
                buffer.data = copy.clone()

    def can_put_back_by_flag(self) -> bool:
        """Tell whether `put_back_if` would undo all, and take less time than a wait."""
        is_small = not self._flat or self._flat.joined.nbytes <= _MOST_BY_FLAG
        return is_small and not self._odd and self._is_in_place()

    def put_back_if(self, flag: torch.Tensor) -> None:
        """Put the buffers back if a flag on the device is set. It uses the copy up."""
        if self._flat:
            self._flat.scatter_if(flag)
