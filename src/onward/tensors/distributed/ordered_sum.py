"""Adds a tensor up over the ranks in the order of the ranks, as one process would add its lanes.

An all-reduce adds in an order that depends on the number of ranks and on where a value lies in
its bucket. So each rank collects one slice from every rank, adds those up in order, and passes
the sum round. For a rank that is the traffic of a ring all-reduce, but several times as much of it
crosses between machines. So it is done only where the bits can be the same.
"""

import queue
import threading

import torch
import torch.distributed as dist
from torch.futures import Future

from onward.tensors.distributed.group import has_nccl


class OrderedSum:
    """Sums flat tensors over the ranks in the background: on a CUDA stream, or in a thread."""

    def __init__(self, device: torch.device, is_exact: bool) -> None:
        """Without `is_exact`, the sum is a plain all-reduce."""
        self._size = dist.get_world_size()
        self._keeps_order = is_exact and self._size > 2  # Two numbers have one sum in any order.
        self._stream = torch.cuda.Stream(device) if has_nccl() else None
        self._jobs: queue.SimpleQueue[tuple[torch.Tensor, Future[torch.Tensor]]]
        self._jobs = queue.SimpleQueue()
        self._group = None
        if self._keeps_order and not self._stream:
            # Gloo's calls block, so a thread makes them, on a group that nothing else uses.
            self._group = dist.new_group()
            threading.Thread(target=self._work, name="onward-sum", daemon=True).start()

    def start(self, flat: torch.Tensor) -> Future[torch.Tensor]:
        """Sum in place, while the caller goes on. All ranks must start the same sums in order."""
        if not self._keeps_order:
            work = dist.all_reduce(flat, async_op=True)
            return work.get_future().then(lambda done: _once(done, flat))  # type: ignore[no-any-return]
        future: Future[torch.Tensor] = Future(devices=[flat.device] if flat.is_cuda else None)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(flat.device))
            with torch.cuda.stream(self._stream):
                future.set_result(self._sum(flat))
        else:
            if flat.is_cuda:
                torch.cuda.current_stream(flat.device).synchronize()
            self._jobs.put((flat, future))
        return future

    def _work(self) -> None:
        while True:
            flat, future = self._jobs.get()
            try:
                future.set_result(flat.copy_(self._sum(flat.cpu())))
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]

    def _sum(self, flat: torch.Tensor) -> torch.Tensor:
        width = -(-len(flat) // self._size)
        padded = torch.nn.functional.pad(flat, (0, width * self._size - len(flat)))
        slices = torch.empty_like(padded)
        dist.all_to_all_single(slices, padded, group=self._group)
        total, *others = slices.split(width)
        for other in others:
            total += other
        dist.all_gather(list(padded.split(width)), total, self._group)
        return flat.copy_(padded[: len(flat)])


def _once(done: Future[object], flat: torch.Tensor) -> torch.Tensor:
    done.value()  # This raises if the sum has failed. Its own tensor is real where ours is complex.
    return flat
