"""The end of the script: the last save, and the last words."""

from onward.loop.core import Core
from onward.protocol.status import Phase

_INTERRUPTED = (
    "the loop was ended in the middle of a step, by an exception or by sys.exit, so the run is "
    "not finished and its last steps are not saved. To end a loop early, use break."
)


def leave_run(core: Core, is_cut_short: bool) -> bool:
    """Save a run that the script has moved on from, and tell whether it has come to its end.

    One that an exception has ended, or that `is_cut_short` by one, keeps its newest snapshot.
    """
    attempt = core.attempt
    core.abandon_loop()
    if not (is_cut_short or core.interrupted or attempt.ended_by):
        finish_run(core)
        return not attempt.ended_by
    if not attempt.is_resuming:
        core.metrics.finish_row()
        core.metrics.flush()
        core.snapshots.publish_reserve()
        core.skips.report()
    return False


def finish_run(core: Core, exit: SystemExit | None = None) -> None:
    """Make the last save after a script that has ended without an error, or raise.

    `exit` is what has ended the script, if that is known. If the script raised it in a loop, of its
    own accord, it counts as a `break`. Afterwards `attempt.ended_by` tells whether the script has
    caught a stop, a restart or a failure, which then is its true end.
    """
    attempt, snapshots = core.attempt, core.snapshots
    core.abandon_loop()
    core.end_if_signalled(is_leaving=exit is not None)
    if attempt.ended_by and not snapshots.stopped_with:
        return
    if not core.tracked.frozen:  # A script with no loop must not pass off random weights.
        core.starting_weights.require()
        core.unseen_training.end_without_loop(snapshots.save_requested)
    if not snapshots.stopped_with:
        lines = core.interrupted_in
        core.save_early_exit(even_if_interrupted=bool(exit and lines and lines.have_raised(exit)))
    # The other ranks may be anywhere, and would take the wait for the disk for a different way.
    is_alone = core.interrupted and not snapshots.stopped_with and attempt.group.size > 1
    if not (attempt.is_resuming or is_alone):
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
