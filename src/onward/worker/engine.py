"""Puts the parts of a worker's loop together, and takes them down at the end."""

from collections.abc import Callable

from onward.errors import announce
from onward.loop.attempt import Attempt
from onward.loop.clock import Clock
from onward.loop.iterators import Loops
from onward.loop.loader import Feeds
from onward.loop.metrics import MetricLog
from onward.loop.skips import Skips
from onward.loop.snapshots import Saver
from onward.loop.state import State
from onward.protocol.status import Phase
from onward.runs.paths import BEST
from onward.step.evaluate import Evaluator
from onward.step.guards import LeakWatch, PoisonWatch
from onward.step.lanes import LaneRunner
from onward.step.split import Splitter
from onward.step.strategies import choose_strategy
from onward.step.update import Updater
from onward.tensors.gradients import Precision
from onward.worker.starting_weights import StartingWeights

_TORN = (
    "the loop was ended in the middle of a step, by an exception or by sys.exit, so the run is "
    "not finished and its last steps are not saved. To end a loop early, use break."
)
_NO_LOOP = "nothing was saved, as that takes a loop over run.epochs(n) or run.steps(n)"


class Engine:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.on_crash: list[Callable[[BaseException], None]] = []  # called before it is reported
        self.strategy = strategy = choose_strategy(attempt)
        self.state = State(attempt, strategy.sharder)
        self.tracked = tracked = self.state.tracked
        self.precision = Precision(attempt.settings.precision, attempt.device)
        self.logbook = MetricLog(attempt, on_best=lambda: self.saver.take_named(BEST))
        self.lanes = lanes = LaneRunner(attempt, tracked, strategy)
        self.saver: Saver = Saver(attempt, self.state, self.logbook, lanes)
        self.clock = clock = Clock(attempt, self.state, self.saver)
        self.loops = Loops(attempt, self.state, self.saver, clock)
        self.skips = Skips(attempt)
        self.feeds = Feeds(attempt, clock, self.skips)
        self.starting_weights = StartingWeights(attempt)
        self._leaks = LeakWatch(attempt, self.saver)
        poison = PoisonWatch(attempt, tracked, self.skips)
        splitter = Splitter(attempt, tracked, self.skips, self._leaks)
        self.updater = Updater(attempt, tracked, lanes, splitter, poison, self.precision)
        self.evaluator = Evaluator(
            attempt, tracked, clock, splitter, self.precision, strategy, lanes
        )

        clock.watchers += [poison.at_safe_point, self._leaks.at_safe_point]
        clock.on_skipped_step = poison.count_skipped_step
        if self.precision.needs_scaling:
            clock.watchers.append(self._warn_of_unscaled_steps)
        self.loops.on_stretch += [self.feeds.free_inner_names, lanes.find_buffers]
        self.loops.before_loop = self.starting_weights.loop_begins
        self.state.own_parts = {"skips", "limits"}
        self.state.parts |= {
            "logbook": self.logbook,
            "loaders": self.feeds,
            "skips": self.skips,
            "limits": splitter,
            "loss_scales": self.updater,
            "evaluations": self.evaluator,
        }

    def _warn_of_unscaled_steps(self) -> None:
        if self.tracked.hand_written.ever_by_hand:
            self.clock.watchers.remove(self._warn_of_unscaled_steps)
            self.attempt.say(
                "--precision fp16 scales the loss only in run.update. "
                "For a hand-written backward, use bf16, or track a GradScaler of your own."
            )

    def flush(self) -> None:
        """Wait until every checkpoint that was asked for is on disk."""
        if not self.attempt.catching_up_to:
            self.loops.settle()
            self.attempt.store.flush()

    def finish(self, also_torn: bool) -> None:
        """The script has ended without an error. Make the last save, or raise.

        With `also_torn`, a loop that an exception ended counts as one that `break` ended.
        """
        saver = self.saver
        if not self.tracked.frozen:  # A script with no loop must not pass off random weights.
            self.starting_weights.insist()
            if saver.asked or self.tracked.hand_written.stepped:
                self.attempt.say(_NO_LOOP)
        self.loops.let_go()
        if not saver.stopped_with and (also_torn or not self.loops.torn):
            self.loops.settle(also_torn=True)
        if not self.attempt.catching_up_to:
            is_between_loops = self.tracked.frozen and not self.loops.torn
            if is_between_loops:
                saver.take_if_due()
            self.logbook.finish_row()
            self.logbook.flush()
            saver.insist(saver.take_if_due if is_between_loops else None)
            if is_between_loops and self.attempt.group.is_rank_zero:
                self.logbook.warn_of_missing_goal()
        self.report_skips()
        if self.loops.torn and not saver.stopped_with:
            self.attempt.say(_TORN)
        else:
            self.attempt.status.alive(Phase.DONE)

    def report_skips(self) -> None:
        if summary := self.skips.summary():
            group = self.attempt.group
            announce(f"in all{f', on rank {group.rank}' * (group.size > 1)}: {summary}")

    def close(self) -> None:
        self.feeds.close()
        self.saver.close()
        self._leaks.close()
        self.attempt.group.close()
