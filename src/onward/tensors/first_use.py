"""Notices when a device or the process group is first used, by the script or by any library.

Neither survives a fork. So under `--restart warm` they are started as late as possible, and torch
has to look meanwhile as if they had been started already.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from onward.tensors import torch_private

# The functions of `torch.distributed` that can be answered with no connection to the other ranks.
_QUESTIONS = ("is_initialized", "get_rank", "get_world_size")


@dataclass(frozen=True)
class _PromisedGroup:
    """Answers `_QUESTIONS` in place of the default process group."""

    own_rank: int
    ranks: int

    def rank(self) -> int:
        return self.own_rank

    def size(self) -> int:
        return self.ranks


class FirstUse:
    """Calls a function just before the first use of what it watches, which `close`s it."""

    def __init__(self, before_use: Callable[[], None]) -> None:
        self._before_use = before_use
        self._patches = contextlib.ExitStack()
        self._promised: _PromisedGroup | None = None

    def watch_device(self, module: ModuleType) -> None:
        """Watch a type of device, given its module, such as `torch.cuda`."""
        for holder, name in torch_private.device_entry_points(module):
            self._patch(holder, name, self._announcing(getattr(holder, name)))
        # Pinning calls none of those, yet starts the driver, and would do so on the first GPU.
        self._patch(torch.Tensor, "pin_memory", self._announcing(torch.Tensor.pin_memory))

    def _announcing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def announced(*arguments: Any, **keywords: Any) -> Any:
            self._before_use()
            return function(*arguments, **keywords)

        return announced

    def watch_group(self, promised: tuple[int, int] | None = None) -> None:
        """Watch the default process group. `promised` are its rank and size, if one is to come."""
        if not dist.is_available():
            return
        holder, name = torch_private.default_group_property()
        original, self._promised = vars(holder)[name], promised and _PromisedGroup(*promised)

        def get(world: object) -> object:
            if _entry_point(sys._getframe(1)) in _QUESTIONS:
                return self._promised
            self._before_use()
            return original.fget(world)

        self._patch(holder, name, original.getter(get))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Have torch tell the truth within: that there is no process group yet."""
        promised, self._promised = self._promised, None
        try:
            yield
        finally:
            self._promised = promised

    def _patch(self, holder: object, name: str, value: object) -> None:
        if name in vars(holder):
            self._patches.callback(setattr, holder, name, vars(holder)[name])
        else:  # It is inherited.
            self._patches.callback(delattr, holder, name)
        setattr(holder, name, value)

    def close(self) -> None:
        self._patches.close()


def _entry_point(frame: FrameType | None) -> str | None:
    """Name the function of `torch.distributed` that was called from outside, and has led here."""
    name = None
    while frame and frame.f_globals is vars(dist.distributed_c10d):
        name, frame = frame.f_code.co_name, frame.f_back
    return name
