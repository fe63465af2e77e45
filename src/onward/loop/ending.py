"""The end of the script: the last save, and the last words."""

from onward.loop.core import Core
from onward.protocol.status import Phase

_INTERRUPTED = (
    "the loop was ended in the middle of a step, by an exception or by sys.exit, so the run is "
    "not finished and its last steps are not saved. To end a loop early, use break."
)


def finish_run(core: Core, even_if_interrupted: bool) -> None:
    """Make the last save after a script that has ended without an error, or raise.

    With `even_if_interrupted`, a loop that an exception ended counts as one that `break` ended.
    """
    attempt, snapshots = core.attempt, core.snapshots
    if not core.tracked.frozen:  # A script with no loop must not pass off random weights.
        core.starting_weights.require()
        core.unseen_training.end_without_loop(snapshots.save_requested)
    core.abandon_loop()
    if not snapshots.stopped_with:
        core.save_early_exit(even_if_interrupted)
    if not attempt.is_resuming:
        is_between_loops = core.tracked.frozen and not core.interrupted
        if (late := core.tracked.too_late) and snapshots.save_requested:
            snapshots.save_requested = False
            attempt.say(
                f"run.save() is left out, as {late[0]} was tracked after the last loop. "
                "Give the checkpoint a name to save it: run.save(name)."
            )
        if is_between_loops:
            snapshots.save_if_stale()
        core.metrics.finish_row()
        core.metrics.flush()
        snapshots.retry_final_save(retake=is_between_loops)
        if is_between_loops and attempt.group.is_rank_zero:
            core.metrics.warn_of_missing_goal()
        if core.probe and not snapshots.stopped_with:
            core.probe.at_end()
    core.skips.report()
    if core.interrupted and not snapshots.stopped_with:
        attempt.say(_INTERRUPTED)
    else:
        attempt.status.alive(Phase.DONE)
