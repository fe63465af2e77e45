"""`--weights`: a new run begins with weights from elsewhere."""

import torch

from onward.loop.attempt import Attempt


class StartingWeights:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def offer(self, module: torch.nn.Module, name: str | None) -> None:
        """The script has prepared a module (`name` is None), or tracked it under a name."""

    def loop_begins(self) -> None:
        """Called on entering or leaving any loop or epoch."""
