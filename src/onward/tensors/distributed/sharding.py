"""FSDP2: modules whose weights are cut by rows, and the tensors that hold one rank's rows."""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from onward.tensors import torch_private
from onward.tensors.trees import map_tensors


def is_sharded(tensor: object) -> bool:
    """Tell whether this is a `DTensor`."""
    # The module takes long to import, and no tensor can be of its class before that.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    """Return this rank's rows of a sharded tensor, or any other tensor itself."""
    part: torch.Tensor = torch_private.local_tensor(tensor) if is_sharded(tensor) else tensor
    return part


def reshard(modules: Iterable[nn.Module]) -> None:
    """Drop the whole weights that a forward pass with no backward pass has left gathered."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in modules:
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def is_cut_by_rows(tensor: Any) -> bool:
    return len(tensor.placements) == 1 and bool(tensor.placements[0].is_shard(0))


def rows_of(rank: int, ranks: int, rows: int) -> range:
    """Return a rank's rows, as `torch.chunk` cuts them: the last ranks may get few or none."""
    each = -(-rows // ranks)
    return range(min(rank * each, rows), min((rank + 1) * each, rows))


class Sharder:
    """Shards modules and tensors over all ranks, by rows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()

    @functools.cached_property
    def _mesh(self) -> Any:
        """Made at the first use, as it starts the device and the process group."""
        from torch.distributed.device_mesh import init_device_mesh

        return init_device_mesh(self._device.type, (self.ranks,))

    def shard(self, module: nn.Module, narrow: torch.dtype | None, **options: Any) -> None:
        """Shard a module so that one block is whole at a time. `blocks=` overrules `_blocks`.

        Unless `mp_policy=` says otherwise, weights are gathered in the `narrow` type. Autocast
        would else make a copy of each, which autograd holds until the backward pass.
        """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        blocks = options.pop("blocks", None)
        parts, wide = [*(_blocks(module) if blocks is None else blocks), module], []
        narrowed = options
        if narrow and "mp_policy" not in options:
            # Autocast narrows the inputs where that is safe, and not, say, a diffusion's time step.
            policy = MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
            narrowed = {**options, "mp_policy": policy}
            wide = [layer for layer in module.modules() if _has_statistics(layer)]
            if self._device.type == "cpu":
                for layer in module.modules():
                    if _is_norm(layer) and layer not in wide:
                        layer.register_forward_pre_hook(functools.partial(_narrow_input, narrow))
        for part in dict.fromkeys([*wide, *parts]):
            part.register_forward_hook(_without_views)
            fully_shard(part, mesh=self._mesh, **(options if part in wide else narrowed))

    def wrap(self, rows: torch.Tensor, shape: list[int]) -> torch.Tensor:
        """Make a sharded tensor of this shape from this rank's rows, on the rows' own device.

        That may be the CPU under a mesh of GPUs, as for weights that FSDP2 offloads.
        """
        from torch.distributed.tensor import DTensor, Shard

        whole = torch.empty(shape, device="meta")
        is_on_mesh = rows.device.type == self._device.type
        # `from_local` would move rows from any other device but this one to the mesh.
        local = rows if is_on_mesh else rows.to("meta")
        sharded: torch.Tensor = DTensor.from_local(
            local, self._mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
        if not is_on_mesh:
            sharded = torch.empty_like(sharded, device=rows.device)
            local_part(sharded).copy_(rows)
        return sharded


def _is_norm(layer: nn.Module) -> bool:
    """Tell whether a layer looks like a norm: with no children, and only gains to learn."""
    weights = list(layer.parameters(recurse=False))
    is_leaf = next(layer.children(), None) is None
    is_known = isinstance(layer, nn.LayerNorm | nn.RMSNorm)
    return bool(weights) and is_leaf and (is_known or all(w.dim() == 1 for w in weights))


def _has_statistics(layer: nn.Module) -> bool:
    """Tell whether it has running statistics, which stay in fp32 and need weights that match."""
    return _is_norm(layer) and getattr(layer, "running_mean", None) is not None


def _narrow_input(narrow: torch.dtype, layer: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Match a norm's input to its weights. A GPU's autocast widens both, and the CPU's neither."""
    return map_tensors(lambda t: t.to(narrow) if t.is_floating_point() else t, inputs)


def _without_views(module: nn.Module, inputs: object, outputs: Any) -> Any:
    """Copy outputs that are views, which would lose FSDP2's hook to a `ReLU(inplace=True)`."""
    return map_tensors(
        lambda t: t.clone() if t.requires_grad and torch_private.is_view(t) else t, outputs
    )


def _blocks(root: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost lists and sequences, unless they share weights."""
    uses = Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = Counter(id(p) for _, p in child.named_parameters(remove_duplicate=False))
            is_member = isinstance(module, nn.ModuleList | nn.Sequential)
            can_run = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if is_member and can_run and own and all(uses[key] == n for key, n in own.items()):
                yield child
            else:
                yield from within(child)

    return within(root)
