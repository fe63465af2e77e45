"""Weights that have turned non-finite: finding the step that did it, and leaving that step out.

Checking every weight after every step would be slow. The keeper checks each snapshot instead. If
one is spoilt, the run goes back, and only then checks each step up to there.
"""

from onward.errors import OnwardError, announce
from onward.frameworks.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.faults import Diverged, Restart
from onward.loop.skips import Skips
from onward.runs.journal import POISONOUS_STEP
from onward.store.keeper import Poisoned


class PoisonWatch:
    def __init__(self, attempt: Attempt, tracked: Tracked, skips: Skips) -> None:
        self._attempt, self._tracked, self._skips = attempt, tracked, skips

    def check_now(self) -> None:
        """A loss or gradient is non-finite. Spoilt weights would explain that."""
        if weight := next(self._tracked.nonfinite_weights(), None):
            raise Poisoned(weight, self._attempt.position.step + 1)

    def at_safe_point(self) -> None:
        attempt = self._attempt
        if not 0 < attempt.position.step <= attempt.suspect_until:
            return
        if not (weight := next(self._tracked.nonfinite_weights(), None)):
            return
        step = attempt.position.step - 1
        if not attempt.settings.max_nonfinite:
            raise Diverged(f"Step {step} made {weight} non-finite, and --max-nonfinite is 0.", step)
        if step in attempt.lessons(POISONOUS_STEP):
            raise OnwardError(
                f"{weight} is non-finite after step {step} even with that step left out. "
                "Look at the code that changes weights between steps."
            )
        attempt.learn(POISONOUS_STEP, step=step, weight=weight)
        announce(f"skipped: step {step}, which made {weight} non-finite")
        raise Restart(f"step {step} has to be undone", attempt.suspect_until)

    def count_skipped_step(self) -> None:
        self._skips.nonfinite("A weight")
