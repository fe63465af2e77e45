"""Reads and overwrites tensors of any layout, dense or sparse."""

import ctypes
import mmap

import torch

from onward.tensors.distributed.sharding import local_part
from onward.tensors.torch_private import sparse_indices, sparse_values

_FEW_PAGES = 64 * mmap.PAGESIZE


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that a sparse one is made of: its indices, and last its values."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return [sparse_indices(tensor), sparse_values(tensor)]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a sparse tensor's values, or a dense tensor itself."""
    return tensor if tensor.layout == torch.strided else sparse_parts(tensor)[-1]


def in_a_row(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor with one dimension, such that it can be viewed as another type."""
    # That needs a stride of 1, while a single value counts as contiguous with any.
    return tensor.as_strided((tensor.numel(),), (1,))


def storage_address(tensor: torch.Tensor) -> int:
    """Return a number that is the same for tensors which may share memory."""
    tensor = local_part(tensor)
    has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_dense = has_memory and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense else id(tensor)


def write_into(live: torch.Tensor, saved: torch.Tensor) -> bool:
    """Give a tensor the values of another of its shape and type. False if that cannot be done."""
    if (live.shape, live.dtype, live.layout) != (saved.shape, saved.dtype, saved.layout):
        return False
    try:
        if live.layout == torch.strided:
            live.detach().copy_(saved.detach())
            return True
        with torch.no_grad():  # A detached sparse tensor would take the new indices for itself.
            if live.layout != torch.sparse_coo:  # These must have as many values beforehand.
                live.resize_as_sparse_(saved.to(live.device))
            live.copy_(saved)
    except RuntimeError:  # It is expanded, or was made in inference mode.
        return False
    return True


def write_into_new_pages(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Overwrite a large host tensor whose pages a fork still shares with its parent.

    Written as they are, each would first be copied, at several times the cost of getting a new one.
    """
    is_plain = type(live) in (torch.Tensor, torch.nn.Parameter) and live.layout == torch.strided
    if not (is_plain and live.is_cpu and live.nbytes > _FEW_PAGES and live.is_contiguous()):
        return
    if (live.shape, live.dtype) != (saved.shape, saved.dtype) or live.is_pinned():
        return
    if live.is_inference() or saved.layout != torch.strided:
        return
    start = live.data_ptr() + -live.data_ptr() % mmap.PAGESIZE
    size = (live.data_ptr() + live.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    live.detach().copy_(saved)
