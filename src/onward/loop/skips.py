"""Counts all that a run has split or skipped, says so, and fails the run when it is too much."""

from collections.abc import Mapping
from typing import Any

from onward import format
from onward.config.units import counted
from onward.data.batch import Batch
from onward.errors import OnwardError, announce
from onward.format import Event
from onward.loop.attempt import Attempt
from onward.loop.errors import Diverged
from onward.protocol.messages import REGROUP

_MOST_LISTED = 8
# Non-finite updates that do not come in a row are fatal at so many times the limit in this window.
_SCATTERED, _WINDOW = 5, 100


class Skips:
    """One rank's counts of split batches, bad samples and non-finite updates."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.split_batches = 0
        # By memory limit, once its loss has been tested: what a split does to it, or "" if nothing.
        self.split_findings: dict[str, str] = {}
        self.steps_left_out = 0  # since an optimizer last made a sound step
        self.failed_updates = 0  # that raised. If the run goes on, the script has caught that.
        self._last_reason = ""
        self._nonfinite_count = 0
        self._nonfinite_steps: list[int] = []  # the recent ones
        self._samples: dict[str, dict[str, int]] = {}  # by loader and index: how often skipped
        self._in_a_row = (-1, 0)  # the step at which samples were last skipped, and how many
        self._unreadable: dict[str, dict[int, list[int]]] = {}  # by pass and batch: the places
        self.recall_decisions()

    def recall_decisions(self) -> None:
        """Take up which samples the journal says to leave out."""
        self._unreadable.clear()
        for decisions in self._attempt.decisions(Event.UNREADABLE_SAMPLE).values():
            for decision in decisions:
                self._places(decision["pass"], decision["batch"]).append(decision["place"])

    def known_unreadable(self, pass_name: str) -> Mapping[int, list[int]]:
        return self._unreadable.get(pass_name, {})

    def _places(self, pass_name: str, batch: int) -> list[int]:
        return self._unreadable.setdefault(pass_name, {}).setdefault(batch, [])

    def unreadable(self, loader: str, total: int | None, pass_name: str, batch: Batch) -> None:
        known = self._places(pass_name, batch.number)
        for place, key, cause in batch.unreadable:
            is_news = place not in known
            if is_news:
                if (stop := self._attempt.status.stop) not in (0, REGROUP):
                    # The signal may have ended a process that the data set reads from.
                    raise self._attempt.end_with(SystemExit(stop))
                where: dict[str, Any] = {"pass": pass_name, "batch": batch.number, "place": place}
                self._attempt.record_decision(
                    Event.UNREADABLE_SAMPLE, loader=loader, index=str(key), cause=cause, **where
                )
                known.append(place)
            self.sample(loader, total, key, f"cannot be read: {cause}", is_news)
        self.batch_done(loader, total, lost=len(batch.unreadable), all_lost=not batch.lanes)

    def sample(self, loader: str, total: int | None, key: object, why: str, is_news: bool) -> None:
        """Count a sample that is left out. It is named the first time, and not on a replay."""
        skipped = self._samples.setdefault(loader, {})
        skipped[str(key)] = skipped.get(str(key), 0) + 1
        self._last_reason = f"sample {key} of {loader} {why.rstrip('.')}"
        allowed = self._attempt.settings.max_bad_samples
        if len(skipped) > allowed.count and len(skipped) > allowed.share * (total or 0):
            error = OnwardError(
                f"Too many bad samples: {len(skipped):,}{f' of {total:,}' if total else ''}, where "
                f"--max-bad-samples allows {allowed.count} or {allowed.share:.3g} of the data. "
                f"The last: {self._last_reason}. Mend the data, or raise the setting."
            )
            raise self._attempt.end_with(error)
        if is_news and skipped[str(key)] == 1:
            announce(f"skipped: {self._last_reason}")

    def batch_done(self, loader: str, total: int | None, lost: int, all_lost: bool) -> None:
        """Fail early if no sample at all can be used: a share of a large data set takes long."""
        step = self._attempt.position.step
        last_step, before = self._in_a_row
        lost += before if step - last_step <= 1 else 0
        self._in_a_row = (step, lost if all_lost else 0)
        enough = max(self._attempt.settings.max_bad_samples.count, 10)
        if all_lost and (lost > enough or len(self._samples[loader]) == total):
            error = OnwardError(
                f"None of the last {counted(lost, 'sample')} could be used: {self._last_reason}. "
                "Check the data's path, or whether the model fits in memory at all."
            )
            raise self._attempt.end_with(error)

    def nonfinite(self, what: str, step: int) -> None:
        """Count an update or a whole step that is left out, and fail if there are too many."""
        limit = self._attempt.settings.max_nonfinite
        self._nonfinite_count += 1
        window = max(_WINDOW, 2 * _SCATTERED * limit)
        recent = self._nonfinite_steps = [
            s for s in self._nonfinite_steps if step - window < s < step
        ]
        recent.append(step)
        in_a_row = len(recent) > limit and recent[-limit - 1] == step - limit
        if in_a_row or len(recent) > _SCATTERED * limit or self.steps_left_out > limit:
            steps = recent[-limit - 1 :] if in_a_row else recent
            error = Diverged(
                f"{what} is non-finite in {counted(len(steps), 'step')} of "
                f"{step - steps[0] + 1}, first at step {steps[0]}; --max-nonfinite is {limit}. "
                "Look at that step, or lower the learning rate.",
                steps[0],
            )
            raise self._attempt.end_with(error)

    def report(self) -> None:
        """Say what this rank has split or skipped in all, if anything."""
        if summary := self._summary():
            group = self._attempt.group
            where = f", on rank {group.rank}" if group.size > 1 else ""
            announce(f"in all{where}: {summary}")
        for purpose, finding in self.split_findings.items():
            if finding:
                self._attempt.say(f"{purpose}: {finding}")

    def _summary(self) -> str | None:
        found = []
        if self.split_batches:
            found.append(
                f"{counted(self.split_batches, 'batch', 'batches')} split to fit in memory"
            )
        if self._nonfinite_count:
            found.append(f"{counted(self._nonfinite_count, 'non-finite update')} skipped")
        if self.failed_updates:
            found.append(f"{counted(self.failed_updates, 'update')} not made, for an exception")
        for loader, skipped in self._samples.items():
            keys = ", ".join([*skipped][:_MOST_LISTED])
            if len(skipped) > _MOST_LISTED:
                keys += ", ..."
            found.append(
                f"{counted(len(skipped), 'sample')} of {loader} skipped "
                f"{counted(sum(skipped.values()), 'time')} (index {keys})"
            )
        return "; ".join(found) or None

    def state_dict(self) -> dict[str, Any]:
        return format.SKIPS.dump(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(format.SKIPS.load(state))
