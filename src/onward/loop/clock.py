"""Moves the position through steps and passes, and announces each safe point."""

from collections import Counter
from collections.abc import Callable

from onward.loop.attempt import Attempt
from onward.loop.snapshots import Saver
from onward.loop.state import State
from onward.protocol.status import Phase
from onward.runs.journal import POISONOUS_STEP


class Clock:
    def __init__(self, attempt: Attempt, state: State, saver: Saver) -> None:
        self._attempt, self._state, self._saver = attempt, state, saver
        self._position, self._status = attempt.position, attempt.status
        self._hand_written = state.tracked.hand_written
        self._step_seeds = attempt.seeds("step")
        self._poisonous = attempt.decisions(POISONOUS_STEP)
        # Each is called at every safe point, before any snapshot.
        self.watchers: list[Callable[[], None]] = []
        self.on_skipped_step: Callable[[], None] = lambda: None
        self.loops_entered = 0
        self.in_loop = False
        self.in_epoch = False
        self.bound: int | None = None  # on this loop's steps
        self.epochs_left: int | None = None  # this one included
        self.leader: object = None  # the pass or loop whose turn the open step is
        self.leader_name = "train"
        # Rises whenever open passes must look their cursors up again.
        self.era = 0
        self._warned_of_no_loop = False
        self.has_raised = False  # whether a pass has raised an exception since the last safe point
        self.resume_within: str | None = None  # the pass at which catching up ends
        self._occurrences: Counter[str] = Counter()

    @property
    def out_of_steps(self) -> bool:
        return self.bound is not None and self._position.loop_step >= self.bound

    def is_only_looking(self) -> bool:
        """A pass has ended. Was it outside any loop, and did it train nothing?"""
        if self.in_loop or self.loops_entered or not self._hand_written.stepped:
            return not self.in_loop
        if not self._warned_of_no_loop:
            self._warned_of_no_loop = True
            self._attempt.say("this training is not saved: write `for epoch in run.epochs(n)`")
        return False

    def restore(self, point: str) -> None:
        assert self._attempt.catching_up_to
        self._status.alive(Phase.STARTUP)
        self._state.restore(self._attempt.catching_up_to, point)
        self.era += 1
        self.show()

    def arrive(self) -> None:
        """The script stands where the state was taken, or at its start. From here all counts."""
        self._state.confirm(self._attempt.catching_up_to)
        self._attempt.catching_up_to, self.resume_within = None, None
        self._saver.begin()
        self._status.alive(Phase.SCRIPT)

    def note_change(self, key: str, old: object, new: object) -> None:
        self._state.changes.append((key, old, new))

    def new_stretch(self) -> None:
        """An epoch or a loop has begun or ended."""
        if self.leader is not None:
            self.end_step()
        self.era += 1
        self._occurrences.clear()

    def label(self, name: str) -> str:
        """Tells this use of a loader from the others in the same epoch, or between two loops."""
        self._occurrences[name] += 1
        return f"{name}#{self._occurrences[name] - 1}"

    def lead(self, name: str) -> str | None:
        """The label of a pass whose turns are to be steps. None if it is a finished one."""
        label = self.label(name)
        self._state.anchor("pass")
        if self._attempt.catching_up_to:
            if label != self.resume_within:
                return None
            self.restore("pass")  # Again, to undo what the top of the epoch has just done twice.
            self.arrive()
        return label

    def request(self, label: str, exhausted: bool) -> bool:
        """A pass is asked for its next turn. Returns whether it may take one."""
        if not self.out_of_steps:
            self._position.cut = None
        elif not exhausted:
            self._position.cut = self._position.cut or label
            return False
        self.safe_point(label, exhausted)
        return True

    def safe_point(self, within: str | None, pass_ended: bool = False) -> None:
        self._position.within, self.has_raised = within, False
        self.watch()
        self._saver.at_safe_point(pass_ended)

    def validating(self, on_all_ranks: bool) -> None:
        self._position.count("validated batch")
        self._status.validated_here += 1
        self.show()
        self._saver.during_validation(on_all_ranks)

    def watch(self) -> None:
        self.show()
        for watcher in self.watchers:
            watcher()

    def show(self) -> None:
        status, position = self._status, self._position
        status.step, status.epoch = position.step, position.epoch
        status.validated = position.tally.get("validated batch", 0)
        status.heartbeat += 1

    def expect(self, turns_left: int | None, turns_per_epoch: int | None) -> None:
        """Tell the progress bar where this loop will end."""
        position, left = self._position, []
        if self.bound is not None:
            left.append(self.bound - position.loop_step)
        if self.epochs_left and turns_left is not None and turns_per_epoch is not None:
            left.append(turns_left + (self.epochs_left - 1) * turns_per_epoch)
        self._status.last_step = position.step + min(left) if left else 0

    def begin_step(self, leader: object, name: str) -> bool:
        """Returns False, the step being over, if it is one that the journal says to skip."""
        self.leader, self.leader_name = leader, name
        self._hand_written.stepped = False
        self._status.phase = Phase.STEP
        if self._position.step in self._poisonous:
            self.on_skipped_step()
            self.end_step()
            return False
        self._attempt.generators.seed(self._step_seeds + self._position.step)
        return True

    def end_step(self) -> None:
        position = self._position
        position.step += 1
        position.loop_step += 1
        position.tally.clear()
        self._status.steps_here += 1
        self.leader = None
        self._saver.moved = True

    def end_pass(self, label: str) -> None:
        self._status.alive(Phase.SCRIPT)
        self._attempt.generators.seed(self._attempt.seeds("after", label) + self._position.epoch)
