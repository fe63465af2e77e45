"""`--precision`: forward passes in a narrow type, while weights and updates stay in fp32."""

from collections.abc import Callable
from typing import TypeVar

import torch

from onward.frameworks.batches import map_tensors

T = TypeVar("T")

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self._dtype = _TYPES.get(name)
        self._device = device.type
        self.needs_scaling = name == "fp16"

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        if self._dtype is None:
            return function(*arguments)
        with torch.autocast(self._device, self._dtype):
            return function(*arguments)

    def apply_to(self, module: torch.nn.Module) -> None:
        """Make the module's forward pass narrow also where the script calls it by hand."""
        if self._dtype is not None:
            narrowing = _Narrowing(self._device, self._dtype)
            module.register_forward_pre_hook(narrowing.enter, prepend=True)
            module.register_forward_hook(narrowing.leave, always_call=True)


class _Narrowing:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._entered: list[torch.autocast | None] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, module: torch.nn.Module, inputs: object) -> None:
        context = None
        if not torch.is_autocast_enabled(self._device):
            context = torch.autocast(self._device, self._dtype)
            context.__enter__()
        self._entered.append(context)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, module: torch.nn.Module, inputs: object, outputs: object) -> object:
        if not (context := self._entered.pop()):
            return outputs
        context.__exit__(None, None, None)
        # The script's loss is outside the autocast, and expects the type that it always had.
        return map_tensors(lambda t: t.float() if t.dtype == self._dtype else t, outputs)


class LossScale:
    """Keeps fp16 gradients in range. The rule is that of `torch.amp.GradScaler`.

    That class cannot abandon a half-done update, which a retry after running out of memory must.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, scale: float = 2.0**16, good_updates: int = 0) -> None:
        self.scale = scale
        self.good_updates = good_updates

    def succeeded(self) -> None:
        self.good_updates += 1
        if self.good_updates == self.GROWTH_INTERVAL:
            self.scale, self.good_updates = min(2 * self.scale, 2.0**64), 0

    def overflowed(self) -> bool:
        """Lower the scale. False if it is so low that the gradient itself must be at fault."""
        self.good_updates = 0
        if self.scale <= 1:
            return False
        self.scale /= 2
        return True
