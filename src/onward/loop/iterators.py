"""`run.epochs` and `run.steps`: generators that tell the core what the script's `for` does."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from onward.errors import UsageError
from onward.format import Label
from onward.introspect.unwinding import Caller, Cause
from onward.loop.core import Core, EndReason, Scope

Turns = Generator[int, None, None]

_REASONS = {
    Cause.BREAK: EndReason.BREAK,
    Cause.EXCEPTION: EndReason.ERROR,
    Cause.UNKNOWN: EndReason.UNKNOWN,
}


class Loop:
    """What the script iterates over.

    It is not the generator itself: that must end with the `for` statement, even if a progress bar
    or a variable still refers to this object.
    """

    def __init__(self, turns: Callable[[], Turns], count: int | None) -> None:
        self._turns, self._count = turns, count
        self._held: Turns | None = None

    def __iter__(self) -> Iterator[int]:
        return self._held or self._turns()

    def __len__(self) -> int:
        """Count all turns, finished ones included, for progress bars."""
        if self._count is None:
            raise TypeError("A loop with no number of epochs has no length.")
        return self._count

    def __next__(self) -> int:
        self._held = self._held or self._turns()
        return next(self._held)


def epochs(core: Core, count: int | None, max_steps: int | None) -> Loop:
    """Return a loop over epochs."""
    return Loop(lambda: _loop(core, _epochs(core, count, max_steps), max_steps), count)


def steps(core: Core, count: int) -> Loop:
    """Return a loop over steps or, inside an epoch, a pass of so many steps."""
    if core.scope == Scope.EPOCH:
        return Loop(lambda: _steps_as_pass(core, count), count)
    return Loop(lambda: _loop(core, _steps(core), count), count)


def _loop(core: Core, turns: Turns, max_steps: int | None) -> Turns:
    """Wrap a loop's turns in `begin_loop` and `end_loop`, and find out why it has ended."""
    caller = Caller()
    if not (loop := core.begin_loop(max_steps, caller.site)):
        return
    try:
        with closing(turns):
            for turn in turns:
                yield turn
                if core.loop is not loop:
                    raise UsageError(
                        "run.epochs was called inside another loop of the run. "
                        "Put the loops one after the other."
                    )
    except BaseException as error:
        if core.loop is loop:
            is_closed = isinstance(error, GeneratorExit)
            reason = _REASONS[caller.cause_of_closing()] if is_closed else EndReason.ERROR
            core.end_loop(reason, caller.left)
        raise
    core.end_loop(EndReason.FINISHED)


def _epochs(core: Core, count: int | None, max_steps: int | None) -> Turns:
    position = core.position
    while core.begin_epoch(count):
        is_resumed = core.attempt.is_resuming
        yield position.loop_epoch
        made_no_step = position.step == position.epoch_began_at and core.step_owner is None
        if made_no_step and not is_resumed and count is None and max_steps is not None:
            raise UsageError(
                f"Epoch {position.loop_epoch} made no step, so steps={max_steps} would never "
                "be reached. Iterate over a training loader, or use run.steps."
            )
        core.end_epoch()


def _steps(core: Core) -> Turns:
    core.finish_resume()
    core.expect()
    while not core.is_loop_over():
        core.safe_point()
        if core.begin_step(owner=core.loop):
            yield core.position.loop_step
            core.end_step()


def _steps_as_pass(core: Core, count: int) -> Turns:
    if core.step_owner is not None:
        raise UsageError("run.steps was called inside a step. Use range there.")
    if not (label := core.begin_pass(Label.STEPS)):
        return
    owner, done = object(), core.position.steps_in_epoch.get(label, 0)
    core.expect(count - done, count)
    caller = Caller()
    try:
        while True:
            is_over = done >= count or bool(core.probe and core.probe.ends_pass(done, drives=True))
            if not core.request_step(label, exhausted=is_over) or is_over:
                return
            core.count_inner_step(label)
            done += 1
            if core.begin_step(owner):
                yield done - 1
                core.end_step()
    except GeneratorExit:
        core.leave_pass(caller.is_for_statement and caller.cause_of_closing() == Cause.EXCEPTION)
        raise
    finally:
        if core.step_owner is owner:
            core.end_step()
        core.end_pass(label)
