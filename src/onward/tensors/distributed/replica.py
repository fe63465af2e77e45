"""The DDP wrapper that `run.prepare` returns. To the script it looks like the module inside."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from onward.errors import UsageError, suggestion
from onward.tensors import torch_private
from onward.tensors.distributed.ordered_sum import OrderedSum
from onward.tensors.modules import BufferSlots

# Torch has renamed this option.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers"
# With these of the module inside, no name, key or walk through the children shows the wrapper.
_TAKEN_OVER = (*torch_private.MODULE_CONTENTS, "named_modules", "state_dict", "load_state_dict")


class Traffic:
    """Holds what all of a process's replicas share: how they sum, and whether in lanes."""

    def __init__(
        self, adder: OrderedSum, unguarded: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        self.adder = adder
        # In `update` and `lanes` the gradients are weighted already, and are only added up.
        # Anywhere else they are averaged, as DDP does, and each forward pass is `unguarded`.
        self.in_lanes = False
        self.unguarded = unguarded


class Replica(DistributedDataParallel):
    """Wraps a module in DDP, with the ordered sum in place of DDP's all-reduce.

    It passes any attribute that it lacks to the module inside. So that none of the script's names
    is hidden, what it shares with the `Replicated` strategy begins with an underscore:

    - `_reduced`: the parameters whose gradients DDP sums.
    - `_is_armed`: whether DDP will sum the next backward pass, whichever that is.
    - `_is_summed`: None until a bucket of this pass is summed, then whether the last one has been.
    """

    def __init__(self, module: torch.nn.Module, traffic: Traffic, **options: Any) -> None:
        # Onward hands the buffers round itself, once per step, and never during validation.
        options.pop("broadcast_buffers", None)
        with _without_sparse_buffers(module):
            super().__init__(module, **{**options, _SYNC_BUFFERS: False})
        vars(self).update(
            {name: getattr(module, name) for name in _TAKEN_OVER},
            module=module,
            _traffic=traffic,
            _reduced=[parameter for parameter in module.parameters() if parameter.requires_grad],
            _is_summed=False,
            _is_armed=False,
        )
        del vars(self)["training"]  # The mode is that of the module inside.
        self.register_comm_hook(None, self._sum_bucket)

    def _sum_bucket(
        self,
        state: None,
        bucket: dist.GradBucket,  # type: ignore[name-defined]
    ) -> torch.futures.Future[torch.Tensor]:
        vars(self).update(_is_summed=bucket.is_last(), _is_armed=False)
        gradients = bucket.buffer()
        if not self._traffic.in_lanes:
            gradients.div_(dist.get_world_size())
        if gradients.is_sparse:
            work = dist.all_reduce(gradients, async_op=True)
            return work.get_future().then(lambda _: _.value()[0])  # type: ignore[no-any-return]
        future: torch.futures.Future[torch.Tensor] = self._traffic.adder.start(gradients)
        return future

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled() and self.require_backward_grad_sync:
            vars(self)["_is_armed"] = True
        is_guarded = self._traffic.in_lanes or not torch.is_grad_enabled()
        with contextlib.nullcontext() if is_guarded else self._traffic.unguarded():
            return super().forward(*inputs, **keywords)  # type: ignore[no-untyped-call]

    def _reset(self) -> None:
        """Forget earlier passes. All ranks must do so together, as DDP may regroup its buckets."""
        torch_private.reset_reducer(self.reducer)
        vars(self)["_is_armed"] = False

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_traffic" not in vars(self):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = "_traffic" not in vars(self) or name in vars(self) or name.startswith("_")
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.module

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:
        return bool(self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Copy only the module, since a copy, as for an average of weights, is not trained."""
        return copy.deepcopy(self.module, memo)

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self


@contextlib.contextmanager
def _without_sparse_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Hide the sparse buffers, which DDP would fail to send to the other ranks at its start."""
    hidden = [
        (owner, key, buffer)
        for owner, key in BufferSlots([module]).each
        if (buffer := owner[key]) is not None and buffer.layout != torch.strided
    ]
    for owner, key, _ in hidden:
        owner[key] = None
    try:
        yield
    finally:
        for owner, key, buffer in hidden:
            owner[key] = buffer


def options_for(strategy: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the keywords of `run.prepare` that this strategy's wrapper takes.

    One script serves every launch, so it may give those of both. One that neither takes is an
    error.
    """
    known = {"ddp": set(inspect.signature(DistributedDataParallel).parameters)}
    if options.keys() - known["ddp"]:
        from torch.distributed.fsdp import fully_shard  # This takes long.

        known["fsdp"] = {"blocks", *inspect.signature(fully_shard).parameters}
    names = sorted(set().union(*known.values()))
    for name in options:
        if name not in names:
            raise UsageError(
                f"run.prepare was given {name}=; expected compile, blocks, or a keyword of "
                f"DistributedDataParallel or fully_shard.{suggestion(name, names)}"
            )
    return {name: value for name, value in options.items() if name in known.get(strategy or "", ())}
