"""Takes fingerprints of hand-written steps, for a restart to compare its redone steps with.

Onward never sees the loss of such a step, so it hashes a few of the weights that the step has left.
A wrong batch, rate or optimizer state shows in those. `protocol/self_check.py` does the comparing.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from onward.loop.attempt import Attempt
from onward.state.tracked import Tracked
from onward.tensors.distributed.sharding import local_part

Fingerprint = tuple[int, int, float]  # step, part and value, as in `protocol.status.FINGERPRINT`

_BYTES = 1024  # of each weight that is read
_MOST_GROUPS = 3  # parameter groups, or modules, that have a weight of their own read


def digest(data: Any) -> float:
    """Hash a buffer to a number that a float holds exactly."""
    return float(xxhash.xxh3_64_intdigest(data) >> 11)


def _can_read(weight: torch.Tensor) -> bool:
    part = local_part(weight)
    is_plain = type(part) in (torch.Tensor, nn.Parameter) and part.layout is torch.strided
    return is_plain and part.is_contiguous() and part.numel() > 0 and not part.is_meta


class _Window:
    """A view of the first bytes of a weight. It follows if the script replaces that weight."""

    def __init__(self, find: Callable[[], torch.Tensor]) -> None:
        self._find = find
        self._memory: tuple[int, int] | None = None
        self._view: Any = None

    def view(self) -> Any:
        """Return an array, on a GPU a tensor, or None if the weight can no longer be read."""
        try:
            weight = self._find()
            if type(weight) is not nn.Parameter:
                weight = local_part(weight)
            memory = weight.data_ptr(), weight.nbytes
        except (LookupError, AttributeError, RuntimeError):
            return None
        if memory != self._memory:
            self._memory, self._view = memory, None
            if _can_read(weight):
                data = weight.detach().view(-1).view(torch.uint8)[:_BYTES]
                # `Tensor.numpy` would forbid resizing the weight from then on.
                self._view = numpy.from_dlpack(data) if data.is_cpu else data
        return self._view


def _choose(groups: Sequence[Sequence[torch.Tensor]]) -> tuple[tuple[int, int], ...]:
    """Pick a few trained weights, by group and index: each group's last, and the smallest.

    Those are mostly an output layer's and a bias, on which every sample leaves its mark.
    """
    trained = [
        (group, index)
        for group, weights in enumerate(groups)
        for index, weight in enumerate(weights)
        if weight.requires_grad and _can_read(weight)
    ]
    if not trained:
        return ()
    lasts = list(dict(trained).items())[-_MOST_GROUPS:]
    smallest = min(trained, key=lambda place: groups[place[0]][place[1]].numel())
    return tuple(sorted({*lasts, smallest}))


def _parameter(optimizer: Optimizer, group: int, index: int) -> torch.Tensor:
    parameter: torch.Tensor = optimizer.param_groups[group]["params"][index]
    return parameter


class WeightSampler:
    """Hashes a few weights after each hand-written optimizer step. It never waits for a GPU.

    Which weights are read is chosen anew in each of the core's generations, as the script may have
    frozen some. The choice is in the fingerprint's part, so that only like is compared with like.
    """

    def __init__(self, attempt: Attempt, tracked: Tracked) -> None:
        self._attempt, self._tracked = attempt, tracked
        self._generation = -1
        # By the optimizer's `id`, or None for the modules: the choice's hash, and its windows.
        self._chosen: dict[int | None, tuple[int, list[_Window]]] = {}
        self._step, self._number = -1, 0  # of the fingerprint within its step
        self._copying: deque[tuple[int, int, torch.Tensor, torch.Event]] = deque()
        attempt.status.varies = attempt.device.type != "cpu" and not attempt.settings.deterministic

    def after_optimizer(self, optimizer: Optimizer, generation: int) -> list[Fingerprint]:
        """Return the fingerprints that are ready, now that this optimizer has stepped."""
        if generation != self._generation:
            self._forget(generation)
        if id(optimizer) not in self._chosen:
            if optimizer not in self._tracked.hand_written.optimizers.values():
                return []
            places = _choose([group["params"] for group in optimizer.param_groups])
            windows = [_Window(partial(_parameter, optimizer, *place)) for place in places]
            self._chosen[id(optimizer)] = hash(places), windows
        return self._take(*self._chosen[id(optimizer)])

    def after_step(self, generation: int) -> list[Fingerprint]:
        """Do the same at the end of a step, for a script that has no optimizer to follow."""
        if generation != self._generation:
            self._forget(generation)
        if None not in self._chosen:
            modules = self._tracked.modules()
            named = [list(module.named_parameters()) for module in modules]
            places = _choose([[weight for _, weight in pairs] for pairs in named])
            finders = [partial(modules[m].get_parameter, named[m][n][0]) for m, n in places]
            self._chosen[None] = hash(places), list(map(_Window, finders))
        return self._take(*self._chosen[None])

    def _forget(self, generation: int) -> None:
        self._generation, self._step = generation, -1
        self._chosen.clear()

    def _take(self, choice: int, windows: list[_Window]) -> list[Fingerprint]:
        step = self._attempt.position.step
        self._step, self._number = step, self._number + 1 if step == self._step else 0
        if self._attempt.status.varies:
            return []
        part, views = hash((choice, self._number)), [window.view() for window in windows]
        kinds = set(map(type, views))
        if kinds == {numpy.ndarray}:
            return [(step, part, digest(b"".join(views)))]
        return self._take_from_gpu(step, part, views) if kinds == {torch.Tensor} else []

    def _take_from_gpu(self, step: int, part: int, views: list[torch.Tensor]) -> list[Fingerprint]:
        """Start a copy to the host, and return the fingerprints whose copies have arrived."""
        device = views[0].device
        if getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)():
            return []
        joined = torch.cat([view for view in views if view.device == device])
        copy = joined.to("cpu", non_blocking=True)
        copied = torch.accelerator.current_stream(device).record_event()
        self._copying.append((step, part, copy, copied))
        ready = []
        while self._copying and self._copying[0][3].query():
            step, part, copy, _ = self._copying.popleft()
            ready.append((step, part, digest(copy.numpy())))
        return ready
