"""`fail_safe`: with no supervisor, a crash is retried in the same process."""

import traceback
from collections.abc import Callable

from onward.errors import OnwardError, announce, describe
from onward.loop.run import Run

ATTEMPTS = 10  # in a row that finish no further epoch


def retry(run: Run, train: Callable[[], None]) -> None:
    """Call `train` until it returns. Entering its loop again goes back to the newest snapshot."""
    engine = run._engine
    if engine.attempt.supervised:  # A new process cures more than this can.
        return train()
    engine.loops.snapshot_first = True
    failures, furthest = 0, 0
    while True:
        try:
            return train()
        except Exception as error:
            failures = 1 if engine.attempt.board.epoch > furthest else failures + 1
            furthest = max(furthest, engine.attempt.board.epoch)
            # Ctrl-C also reaches loader workers and other children, and may come back as an error.
            is_stopping = engine.attempt.board.stop or _follows_interrupt(error)
            if is_stopping or isinstance(error, OnwardError) or not engine.loops.torn:
                raise
            if failures == ATTEMPTS:
                announce(f"giving up after {ATTEMPTS} attempts")
                raise
            traceback.print_exc()
            cause = describe(error)
            engine.attempt.keeper.note("failure", {"step": run.step, "cause": cause})
            announce(f"retry at step {run.step}: {cause}; attempt {failures + 1} of {ATTEMPTS}")


def _follows_interrupt(error: BaseException | None) -> bool:
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
