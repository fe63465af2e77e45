"""Non-finite values: an update that has them is left out, and so is a step that spoils weights.

Checking every weight after every step would be slow. The keeper checks each snapshot instead. If
one is spoilt, the run goes back, and only then checks each step up to there.
"""

from onward.errors import OnwardError, announce
from onward.frameworks.state.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.faults import Diverged, Restart
from onward.loop.guards.skips import Skips
from onward.runs.journal import NONFINITE_UPDATE, POISONOUS_STEP
from onward.store.keeper import Poisoned


class PoisonWatch:
    def __init__(self, attempt: Attempt, tracked: Tracked, skips: Skips) -> None:
        self._attempt, self._tracked, self._skips = attempt, tracked, skips
        self._skipped_updates = attempt.lessons(NONFINITE_UPDATE)

    def was_skipped(self, update: int) -> bool:
        """Whether the journal says to leave this update out. If so, it is counted."""
        for lesson in self._skipped_updates.get(self._attempt.position.step, ()):
            if lesson["work"] == update:
                self._skips.nonfinite(lesson["cause"].capitalize())
                return True
        return False

    def skip(self, update: int, what: str) -> None:
        """A loss or gradient is non-finite on all ranks. Spoilt weights would explain that."""
        attempt = self._attempt
        for weight in attempt.group.exchange(next(self._tracked.nonfinite_weights(), None)):
            if weight:
                raise Poisoned(weight, attempt.position.step + 1)
        attempt.learn(NONFINITE_UPDATE, all_know=True, work=update, cause=what)
        self._skips.nonfinite(what.capitalize())
        attempt.say(f"skipped: an update of step {attempt.position.step}, as {what} is non-finite")

    def at_safe_point(self) -> None:
        attempt = self._attempt
        if self._tracked.hand_written.stepped:
            self._skips.steps_left_out = 0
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
        # What was accumulated for this step may be the very poison, and the step would clear it.
        self._tracked.hand_written.load_state_dict({})
        self._skips.steps_left_out += 1
        self._skips.nonfinite("A weight")
