"""Notices what the script changes in a data set while something else holds an older view of it.

Loader workers read a copy, and a stream is read ahead. So a change between passes takes new
workers, and one within a pass would take effect at another batch after a resume.
"""

import sys
import time
from collections.abc import Generator, Mapping
from contextlib import closing

from onward.data.batch import Batch, PassSpec
from onward.data.reach import Reach
from onward.state.changes import Baseline, is_same_value

_CHEAP = 0.01  # seconds; a data set that takes longer to look through is watched ever more rarely


class Changes:
    """Tells what has changed, since this was made, in some roots and the variables they use."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        reach = Reach(roots)
        self.run_attributes = reach.run_attributes()
        self._variables = {path: (place, place.get()) for path, place in reach.variables.items()}
        values = {path: value for path, (_, value) in self._variables.items()}
        # Generators are seeded for each read, so their own state makes no difference.
        ignored = set(map(id, [*reach.generators().values(), *reach.parts_of_run()]))
        # Of a module, only the globals that the code names count, and those are among the roots.
        ignored.update(map(id, list(sys.modules.values())))
        self._baseline = Baseline({**roots, **values}, ignored=ignored)

    def paths(self) -> list[str]:
        bound_anew = [
            path
            for path, (place, value) in self._variables.items()
            if not is_same_value(value, place.get())
        ]
        return bound_anew or self._baseline.changed_paths()


class StepWatch:
    """Says once that the script changes a data set within a pass, where that cannot be exact."""

    def __init__(self, roots: Mapping[str, object], is_stream: bool = False) -> None:
        self._roots, self._is_stream = roots, is_stream
        self._changes: Changes | None = None
        self._seconds = 0.0
        self._has_warned = False

    def over(
        self, batches: Generator[Batch, None, None], pass_spec: PassSpec, reads_here: bool = False
    ) -> Generator[Batch, None, None]:
        """Return the same batches. With `reads_here`, reading them changes the roots too."""
        is_due = (self._seconds < _CHEAP and not reads_here) or _is_milestone(pass_spec.number)
        if self._has_warned or not (is_due and pass_spec.training and pass_spec.resumes_within):
            return batches
        return self._watched(batches, pass_spec, reads_here)

    def excuse(self) -> None:
        """Disregard what has changed so far, as Onward itself has read samples in this process."""
        if self._changes:
            self._begin()

    def _watched(
        self, batches: Generator[Batch, None, None], pass_spec: PassSpec, reads_here: bool
    ) -> Generator[Batch, None, None]:
        try:
            with closing(batches):
                for count, batch in enumerate(batches):
                    is_due = not batch.last and _is_milestone(count) and not self._has_warned
                    if is_due and (reads_here or not count):
                        self._begin()
                    if batch.last and not reads_here:
                        self._check(pass_spec)
                    yield batch  # The script's step runs here.
                    if is_due:
                        self._check(pass_spec)
                    if reads_here:
                        self._changes = None
        finally:
            self._changes = None

    def _begin(self) -> None:
        began = time.monotonic()
        self._changes = Changes(self._roots)
        self._seconds = time.monotonic() - began

    def _check(self, pass_spec: PassSpec) -> None:
        if not self._changes:
            return
        paths = ["run.step"] if "step" in self._changes.run_attributes else self._changes.paths()
        if not paths:
            return
        self._has_warned, self._changes = True, None
        why, remedy = "loader workers read a copy", "num_workers=0 or --resume-at epoch"
        if self._is_stream:
            why, remedy = "a stream is read ahead", "--resume-at epoch"
        pass_spec.warn(
            f"{paths[0]} changes within a pass, but {why}, so a resume will not be exact. "
            f"Use {remedy}."
        )


def _is_milestone(number: int) -> bool:
    """Tell whether this is 0, 1, 2, 4, 8 and so on."""
    return number.bit_count() <= 1
