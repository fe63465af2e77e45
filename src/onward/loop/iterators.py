"""`run.epochs` and `run.steps`: where a run enters its saved state, and where it ends."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress

from onward.errors import UsageError
from onward.introspect.unwinding import Caller, Cause
from onward.loop.attempt import Attempt
from onward.loop.clock import Clock
from onward.loop.snapshots import Saver
from onward.loop.state import State
from onward.protocol.status import Phase

Turns = Generator[int, None, None]


class Loop:
    """What the script iterates over.

    Not the generator itself: that must end with the `for` statement, even if a progress bar or a
    variable still refers to this object.
    """

    def __init__(self, turns: Callable[[], Turns], count: int | None) -> None:
        self._turns, self._count = turns, count
        self._held: Turns | None = None

    def __iter__(self) -> Iterator[int]:
        return self._held or self._turns()

    def __len__(self) -> int:
        """For progress bars: all turns, finished ones included."""
        if self._count is None:
            raise TypeError("A loop with no number of epochs has no length.")
        return self._count

    def __next__(self) -> int:
        self._held = self._held or self._turns()
        return next(self._held)


class Loops:
    def __init__(self, attempt: Attempt, state: State, saver: Saver, clock: Clock) -> None:
        self._attempt, self._state, self._saver, self._clock = attempt, state, saver, clock
        self._position = attempt.position
        self._current: Caller | None = None
        # A loop that an exception tore down. Its state is from the middle of a step.
        self.torn: Caller | None = None
        self._left_unsaved = self._left_in_epoch = False
        # For a script that will enter a torn loop again: even its first step needs a way back.
        self.snapshot_first = False
        # Each is called on entering or leaving a loop, and at the top of each epoch.
        self.on_stretch: list[Callable[[], None]] = []
        # May refuse a loop, before anything of it has happened.
        self.before_loop: Callable[[], None] = lambda: None

    def epochs(self, count: int | None, steps: int | None) -> Loop:
        return Loop(lambda: self._loop(self._epochs(count), steps), count)

    def steps(self, count: int) -> Loop:
        if self._clock.in_epoch:
            return Loop(lambda: self._steps_as_pass(count), count)
        return Loop(lambda: self._loop(self._steps(), count), count)

    def _loop(self, turns: Turns, bound: int | None) -> Turns:
        caller = Caller()
        if not self._enter(caller):
            return
        self._clock.bound = bound
        try:
            with closing(turns):
                for turn in turns:
                    yield turn
                    if self._current is not caller:
                        raise UsageError(
                            "run.epochs was called inside another loop of the run. "
                            "Put the loops one after the other."
                        )
        except BaseException as error:
            if self._current is caller:
                is_closed = isinstance(error, GeneratorExit)
                self._leave(caller.cause_of_closing() if is_closed else Cause.EXCEPTION)
            raise
        self._close()
        self._save_end()

    def _epochs(self, count: int | None) -> Turns:
        position, clock, attempt = self._position, self._clock, self._attempt
        while count is None or position.loop_epoch < count:
            if clock.out_of_steps and not position.within:
                break
            if attempt.catching_up_to and (position.within or position.cut):
                clock.resume_within = position.within or position.cut
            else:
                self._arrive()
                clock.safe_point(None)
            if not clock.out_of_steps:
                position.cut = None
            clock.epochs_left = count and count - position.loop_epoch
            self._new_stretch(in_epoch=True)
            attempt.status.alive(Phase.SCRIPT)
            attempt.generators.seed(attempt.seeds("epoch") + position.epoch)
            is_resumed = attempt.catching_up_to is not None
            yield position.loop_epoch
            idle = position.step == position.epoch_began_at and not is_resumed
            if idle and count is None and clock.bound is not None and clock.leader is None:
                raise UsageError(
                    f"Epoch {position.loop_epoch} made no step, so steps={clock.bound} would never "
                    "be reached. Iterate over a training loader, or use run.steps."
                )
            self._end_epoch()
        self._arrive()

    def _end_epoch(self) -> None:
        position = self._position
        if self._attempt.catching_up_to:
            self._attempt.say(
                f"the run was saved within the pass {self._clock.resume_within}, "
                "which the script did not come to again; going on after that epoch"
            )
            self._clock.restore("loop")
            self._arrive()
        self._new_stretch(in_epoch=False)
        position.within = None
        self._saver.moved = True
        if not position.cut:
            position.epoch += 1
            position.loop_epoch += 1
            position.epoch_began_at = position.step
            position.turns.clear()

    def _steps(self) -> Turns:
        clock, position = self._clock, self._position
        self._arrive()
        clock.epochs_left = None
        clock.expect(None, None)
        while not clock.out_of_steps:
            clock.safe_point(None)
            if clock.begin_step(self, "train"):
                yield position.loop_step
                clock.end_step()

    def _steps_as_pass(self, count: int) -> Turns:
        clock, position, leader = self._clock, self._position, object()
        if clock.leader is not None:
            raise UsageError("run.steps was called inside a step. Use range there.")
        if not (label := clock.lead("steps")):
            return
        turn = position.turns.get(label, 0)
        clock.expect(count - turn, count)
        try:
            while clock.request(label, turn >= count) and turn < count:
                position.turns[label] = turn = turn + 1
                if clock.begin_step(leader, "train"):
                    yield turn - 1
                    clock.end_step()
        finally:
            if clock.leader is leader:
                clock.end_step()
            clock.end_pass(label)

    def _enter(self, caller: Caller) -> bool:
        """Restore the state if there is one. Returns False for a loop that is over for good."""
        attempt, position = self._attempt, self._position
        self.let_go()
        if self.torn and (self._saver.stopped_with or self.torn.site == caller.site):
            self._rewind()
        self.settle(also_torn=True)
        number = self._clock.loops_entered
        self._clock.loops_entered += 1
        if not self._state.tracked.frozen:
            self._state.tracked.freeze(is_new=not attempt.catching_up_to)
        self.before_loop()
        self._state.tracked.hand_written.forget()
        self._state.anchor("loop")
        if attempt.catching_up_to:
            self._clock.restore("loop")
            if position.loop > number or position.loop_left:
                if position.loop == number:
                    self._arrive()
                self._close()
                return False
        elif number == 0:
            self._clock.arrive()
            self._state.warn_of_lost_weights()
        if position.loop != number:
            position.loop, position.loop_step, position.loop_epoch = number, 0, 0
            position.loop_left, position.within, position.cut = False, None, None
            position.epoch_began_at = position.step
            position.turns.clear()
        self._current, self._clock.in_loop = caller, True
        attempt.status.in_loop = True
        self._new_stretch(in_epoch=False)
        if self.snapshot_first and not attempt.catching_up_to:
            self._saver.take_waiting()
        return True

    def _rewind(self) -> None:
        """The script enters a torn loop again, as a notebook or a retry does. Go back and on."""
        self.torn, self._left_unsaved = None, False
        self._clock.loops_entered -= 1
        self._attempt.status.stop = 0
        self._state.forget_image()
        self._attempt.catching_up_to = self._attempt.store.newest()
        if not self._attempt.catching_up_to:
            raise UsageError(
                "The loop was entered again after an exception, but no snapshot had been taken "
                "yet. Begin again from onward.start()."
            )

    def _arrive(self) -> None:
        if self._attempt.catching_up_to:
            self._clock.arrive()

    def _new_stretch(self, in_epoch: bool) -> None:
        self._clock.new_stretch()
        self._clock.in_epoch = in_epoch
        for listener in self.on_stretch:
            listener()

    def _close(self) -> None:
        self._current, self._clock.in_loop = None, False
        self._new_stretch(in_epoch=False)
        self._attempt.status.alive(Phase.SCRIPT)
        self._attempt.generators.seed(self._attempt.seeds("after loop") + self._clock.loops_entered)

    def _leave(self, cause: Cause) -> None:
        """Only a certain `break` is saved at once. In doubt, wait to see the script live on."""
        if cause == Cause.UNKNOWN and (self._saver.stopped_with or self._clock.has_raised):
            cause = Cause.EXCEPTION
        self.torn = self._current if cause == Cause.EXCEPTION else None
        self._left_unsaved, self._left_in_epoch = True, self._clock.in_epoch
        self._close()
        if cause == Cause.BREAK:
            with suppress(Exception):  # Python would discard it. The next `settle` tries again.
                self.settle()

    def let_go(self) -> None:
        """The script has moved on from a loop whose iterator it still holds, if there is one."""
        if self._current:
            self._leave(Cause.UNKNOWN)

    def settle(self, also_torn: bool = False) -> None:
        """Save the end of a loop that the script has left early."""
        if not self._left_unsaved or (self.torn and not also_torn):
            return
        self.torn = None
        if self._left_in_epoch:
            self._end_epoch()
            self._left_in_epoch = False
        self._position.loop_left = self._saver.moved = True
        self._save_end()
        self._left_unsaved = False

    def _save_end(self) -> None:
        self._clock.watch()
        self._saver.take_if_due()
        self._attempt.status.in_loop = self._saver.drain() is not None
