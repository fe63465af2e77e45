"""Notices ranks that train different weights, of which a snapshot would keep only rank 0's."""

from onward.loop.attempt import Attempt
from onward.state.tracked import Tracked
from onward.tensors.modules import is_lazy

_ROUNDING = 1e-6  # Two kinds of GPU may differ by this much.


class DriftGuard:
    """Compares the norms of the weights across the ranks, and says once if they differ."""

    def __init__(self, attempt: Attempt, tracked: Tracked) -> None:
        self._attempt, self._tracked = attempt, tracked
        self._next_step: float = 1

    def check(self) -> None:
        """Compare now, on all ranks together. It reads every weight, so ever more rarely."""
        step = self._attempt.position.step
        if step < self._next_step:
            return
        self._next_step = 2 * step
        weights = [p for p in self._tracked.parameters() if p.requires_grad and not is_lazy(p)]
        own = [weight.detach().norm().item() for weight in weights]
        by_rank = self._attempt.group.exchange(own, "a snapshot")
        for weight, *norms in zip(weights, *by_rank, strict=False):
            if max(norms) - min(norms) > _ROUNDING * max(norms):
                self._next_step = float("inf")
                self._attempt.say(
                    f"step {step}: {self._name_of(weight)} differs between the ranks, so each "
                    "trains alone on its share of the data. A hand-written backward averages only "
                    "what goes through a call of the module that run.prepare has returned. "
                    "run.update and run.lanes cover every weight."
                )
                return

    def _name_of(self, weight: object) -> str:
        names = (
            f"{name}/{key}"
            for name, module in self._tracked.named_modules().items()
            for key, parameter in module.named_parameters()
            if parameter is weight
        )
        return next(names, "a weight outside the tracked modules")
