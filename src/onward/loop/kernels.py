"""Watches what decides which kernels a GPU runs, since a restart has to run the same."""

import torch
from torch import nn

from onward.loop.attempt import Attempt
from onward.state.tracked import Tracked
from onward.tensors.memory import REFUSALS

_FIRST_STEPS, _LOOK_EVERY = 3, 100  # Reading the allocator's figures is too slow for every step.


class KernelWatch:
    """Keeps `--deterministic` in force, and names what it cannot cure. Each thing is said once."""

    def __init__(self, attempt: Attempt, tracked: Tracked) -> None:
        self._attempt, self._tracked = attempt, tracked
        self._said: set[str] = set()

    def begin_loop(self) -> None:
        """Name a recurrent layer whose dropout cuDNN draws from a state of its own.

        Nothing can save that state. Seeding each step has cuDNN build it anew, which is exact.
        """
        layers = (layer for module in self._tracked.modules() for layer in module.modules())
        if layer := next(filter(has_own_dropout, layers), None):
            self._say(
                f"cuDNN keeps the random state of the dropout in your {type(layer).__name__} to "
                "itself. In Onward's loop it is built anew for each step, which waits for the GPU; "
                "in another library's, a resume is not exact. Stack single layers with nn.Dropout "
                "between them instead."
            )

    def at_safe_point(self) -> None:
        """Undo a late `cudnn.benchmark = True`, and look for engines that had no room."""
        if torch.backends.cudnn.benchmark:
            torch.backends.cudnn.benchmark = False
            self._say(
                "the script sets cudnn.benchmark, under which each attempt may pick other "
                "algorithms. It is turned off again, for --deterministic."
            )
        steps = self._attempt.status.steps_here
        if (steps <= _FIRST_STEPS or steps % _LOOK_EVERY == 0) and REFUSALS.take():
            self._say(
                "the GPU has refused memory with no error coming of it. If cuDNN has passed over "
                "an algorithm for that, a restart with more or less free memory may give other "
                "bits. Leave more room, as with a smaller batch or with --lanes."
            )

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._attempt.say(text)


def has_own_dropout(layer: nn.Module) -> bool:
    """Tell whether cuDNN would run dropout within this layer."""
    has_dropout = isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1
    return has_dropout and torch.backends.cudnn.enabled and next(layer.parameters()).is_cuda
